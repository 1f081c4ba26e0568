// The safetensors container: an 8-byte length, a JSON header, and the tensors' bytes end to end.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace amp_regress {

struct StoredTensor {
  std::string dtype;  ///< "F32", "I64" and so on.
  std::vector<std::int64_t> shape;
  std::string_view bytes;  ///< Not owned.
};

struct Safetensors {
  std::map<std::string, std::string> metadata;
  std::map<std::string, StoredTensor> tensors;
};

std::string serialize(const Safetensors& content);

/// The result points into `bytes`. Throws an InputError that names `file`.
Safetensors parse_safetensors(std::string_view bytes, const std::string& file);

}  // namespace amp_regress
