#include "harness/diagnosis/findings/tape/places.h"

#include <algorithm>

namespace amp_regress {
namespace {

constexpr std::int64_t most_places = 256;
constexpr std::int64_t usual_rows = 8;

// Both ends are among them: positions merge at the far one, and the highest frequency comes first.
std::vector<std::int64_t> columns_in(std::int64_t length, std::int64_t room) {
  constexpr auto run = static_cast<std::int64_t>(run_length);
  const std::int64_t runs = room / run;
  std::vector<std::int64_t> columns(length <= room ? length : runs * run);
  for (std::int64_t i = 0; i < std::ssize(columns); ++i) {
    columns[i] = length <= room ? i : i / run * (length - run) / (runs - 1) + i % run;
  }
  return columns;
}

}  // namespace

Places places_in(std::span<const std::int64_t> sizes, std::span<const std::int64_t> strides) {
  if (sizes.empty()) return {.offsets = {0}};
  std::size_t axis = sizes.size() - 1;
  while (axis > 0 && sizes[axis] == 1) --axis;
  std::int64_t all_rows = 1;
  for (std::size_t i = 0; i < sizes.size(); ++i) all_rows *= i == axis ? 1 : sizes[i];
  const auto columns = columns_in(sizes[axis], most_places / std::min(all_rows, usual_rows));
  const std::int64_t rows = std::min(all_rows, most_places / std::ssize(columns));

  Places places{.row_length = columns.size()};
  places.offsets.reserve(rows * columns.size());
  for (std::int64_t i = 0; i < rows; ++i) {
    // One from each stretch of rows, scattered so that they line up with no axis.
    constexpr std::int64_t large_prime = 2'654'435'761;
    std::int64_t row = i * all_rows / rows + (i + 1) * large_prime % (all_rows / rows);
    std::int64_t start = 0;
    for (std::size_t dim = sizes.size(); dim-- > 0;) {
      if (dim == axis) continue;
      start += row % sizes[dim] * strides[dim];
      row /= sizes[dim];
    }
    for (const std::int64_t column : columns) {
      places.offsets.push_back(start + column * strides[axis]);
    }
  }
  return places;
}

}  // namespace amp_regress
