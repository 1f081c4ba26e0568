#include "harness/diagnosis/shadow/gap_scan.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "harness/diagnosis/observed/masks.h"

namespace amp_regress {
namespace {

struct GapSums {
  double errors = 0;
  double sizes = 0;
  double count = 0;

  void add(double value, double exact) {
    errors += (value - exact) * (value - exact);
    sizes += exact * exact;
    ++count;
  }

  [[nodiscard]] std::array<float, 2> roots() const {
    if (count == 0) return {};
    return {static_cast<float>(std::sqrt(errors / count)),
            static_cast<float>(std::sqrt(sizes / count))};
  }
};

// The sums are kept apart by lane, so that the compiler may vectorise them.
GapSums sums_of_all(std::span<const float> values, std::span<const float> exact) {
  constexpr std::size_t width = 8;
  std::array<double, width> errors{};
  std::array<double, width> sizes{};
  const std::size_t whole = values.size() - values.size() % width;
  for (std::size_t start = 0; start < whole; start += width) {
    for (std::size_t lane = 0; lane < width; ++lane) {
      const double error = values[start + lane] - exact[start + lane];
      const double size = exact[start + lane];
      errors[lane] += error * error;
      sizes[lane] += size * size;
    }
  }
  GapSums sums{std::reduce(errors.begin(), errors.end()), std::reduce(sizes.begin(), sizes.end()),
               static_cast<double>(whole)};
  for (std::size_t i = whole; i < values.size(); ++i) sums.add(values[i], exact[i]);
  return sums;
}

}  // namespace

std::array<float, 2> scan_gap(std::span<const float> values, std::span<const float> exact,
                              Masks masks) {
  const GapSums all = sums_of_all(values, exact);
  const bool has_no_mask =
      all.sizes < least_mask_size * least_mask_size && std::isfinite(all.errors);
  if (masks == Masks::count || has_no_mask) return all.roots();
  GapSums usual;
  GapSums low;
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (!std::isfinite(values[i] - exact[i])) continue;
    (is_masked(exact[i]) ? low : usual).add(values[i], exact[i]);
  }
  return (usual.count > 0 ? usual : low).roots();
}

}  // namespace amp_regress
