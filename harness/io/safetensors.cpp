#include "harness/io/safetensors.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "harness/io/input_error.h"
#include "harness/io/json_reader.h"
#include "harness/io/json_writer.h"

namespace amp_regress {
namespace {

constexpr std::uint64_t header_limit = 100'000'000;  // The format's own.
constexpr std::int64_t size_limit = std::int64_t{1} << 48;
constexpr std::size_t length_bytes = sizeof(std::uint64_t);
constexpr const char* metadata_key = "__metadata__";

const std::map<std::string, int> element_sizes{{"BOOL", 1}, {"U8", 1},  {"I8", 1},   {"I16", 2},
                                               {"I32", 4},  {"I64", 8}, {"BF16", 2}, {"F16", 2},
                                               {"F32", 4},  {"F64", 8}};

StoredTensor read_tensor(const JsonReader& entry, std::string_view data) {
  StoredTensor tensor{.dtype = entry["dtype"].text()};
  const auto element_size = element_sizes.find(tensor.dtype);
  if (element_size == element_sizes.end()) entry["dtype"].fail("not a supported type");
  std::int64_t size = element_size->second;
  for (const JsonReader& axis : entry["shape"].items()) {
    tensor.shape.push_back(axis.count(size_limit / std::max<std::int64_t>(size, 1)));
    size *= tensor.shape.back();
  }
  const std::vector<JsonReader> offsets = entry["data_offsets"].items();
  if (offsets.size() != 2) entry["data_offsets"].fail("expected a start and an end");
  const std::int64_t start = offsets[0].count(size_limit);
  const std::int64_t end = offsets[1].count(size_limit);
  if (end - start != size) entry.fail("its offsets do not fit its shape and type");
  if (std::cmp_greater(end, data.size())) {
    entry.fail(fmt::format("the file is truncated, by {} bytes or more", end - data.size()));
  }
  tensor.bytes = data.substr(start, size);
  return tensor;
}

bool fills_exactly(const Safetensors& content, std::string_view data) {
  std::vector<std::pair<const char*, std::size_t>> spans;
  spans.reserve(content.tensors.size());
  for (const auto& [name, tensor] : content.tensors) {
    spans.emplace_back(tensor.bytes.data(), tensor.bytes.size());
  }
  std::ranges::sort(spans);
  const char* next = data.data();
  for (const auto& [start, size] : spans) {
    if (start != next) return false;
    next += size;
  }
  return next == data.data() + data.size();
}

}  // namespace

std::string serialize(const Safetensors& content) {
  // The widest types go first, so that every tensor is aligned for a reader that maps the file.
  std::vector<const std::pair<const std::string, StoredTensor>*> order;
  order.reserve(content.tensors.size());
  for (const auto& entry : content.tensors) order.push_back(&entry);
  std::ranges::stable_sort(order, std::greater(),
                           [](auto* entry) { return element_sizes.at(entry->second.dtype); });

  std::string header = fmt::format("{{\"{}\":{}", metadata_key, compact_text(content.metadata));
  std::size_t offset = 0;
  for (const auto* entry : order) {
    const auto& [name, tensor] = *entry;
    const std::size_t end = offset + tensor.bytes.size();
    header += ',' + compact_text(name) + ':' +
              compact_text({{"dtype", tensor.dtype},
                            {"shape", tensor.shape},
                            {"data_offsets", {std::exchange(offset, end), end}}});
  }
  header += '}';
  header.resize((header.size() + 7) / 8 * 8, ' ');

  const std::uint64_t header_size = header.size();
  std::string bytes(reinterpret_cast<const char*>(&header_size), length_bytes);
  bytes.reserve(length_bytes + header_size + offset);
  bytes += header;
  for (const auto* entry : order) bytes += entry->second.bytes;
  return bytes;
}

Safetensors parse_safetensors(std::string_view bytes, const std::string& file) {
  const auto fail = [&](std::string_view cause) {
    throw InputError(fmt::format("{}: {}", file, cause));
  };
  if (bytes.size() <= length_bytes) fail("empty or truncated: too short for a safetensors file");
  std::uint64_t header_size = 0;
  std::memcpy(&header_size, bytes.data(), length_bytes);
  if (bytes.starts_with("PK\3\4")) fail("a zip archive, as torch.save writes, not safetensors");
  if (bytes[length_bytes] != '{' || header_size > header_limit) fail("not a safetensors file");
  if (header_size > bytes.size() - length_bytes) fail("truncated inside its header");

  const std::string_view data = bytes.substr(length_bytes + header_size);
  Safetensors content;
  for (const auto& [name, entry] :
       JsonReader::parse(bytes.substr(length_bytes, header_size), file).members()) {
    if (name == metadata_key) {
      content.metadata = entry.text_members();
    } else {
      content.tensors.emplace(name, read_tensor(entry, data));
    }
  }
  if (!fills_exactly(content, data)) fail("altered: its tensors overlap or leave bytes over");
  return content;
}

}  // namespace amp_regress
