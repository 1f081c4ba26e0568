#include "harness/training/random.h"

#include <ATen/ATen.h>

#include <cmath>
#include <span>

namespace amp_regress {
namespace {

template <typename T, typename Draw>
at::Tensor filled(at::IntArrayRef sizes, Draw draw) {
  at::Tensor tensor = at::empty(sizes, c10::CppTypeToScalarType<T>::value);
  for (T& value : std::span(tensor.mutable_data_ptr<T>(), tensor.numel())) {
    value = static_cast<T>(draw());
  }
  return tensor;
}

}  // namespace

// Scrambled, so that no seed's stream is another's shifted by a few draws.
Random::Random(std::uint64_t seed) : state_(seed) { state_ = next(); }

// SplitMix64 (Steele, Lea and Flood, 2014). Its whole state is one word, which a checkpoint holds.
std::uint64_t Random::next() {
  state_ += 0x9e3779b97f4a7c15U;
  std::uint64_t bits = state_;
  bits = (bits ^ (bits >> 30U)) * 0xbf58476d1ce4e5b9U;
  bits = (bits ^ (bits >> 27U)) * 0x94d049bb133111ebU;
  return bits ^ (bits >> 31U);
}

double Random::next_unit() { return static_cast<double>(next() >> 11U) * 0x1p-53; }

at::Tensor Random::uniform(at::IntArrayRef sizes, double low, double high) {
  return filled<float>(sizes, [&] { return low + (high - low) * next_unit(); });
}

// Marsaglia's polar method, which yields its values in pairs.
at::Tensor Random::normal(at::IntArrayRef sizes, double mean, double deviation) {
  std::optional<double> spare;
  const auto standard = [&] {
    if (spare) return *std::exchange(spare, std::nullopt);
    while (true) {
      const double x = 2 * next_unit() - 1;
      const double y = 2 * next_unit() - 1;
      const double square = x * x + y * y;
      if (square >= 1 || square == 0) continue;
      const double factor = std::sqrt(-2 * std::log(square) / square);
      spare = y * factor;
      return x * factor;
    }
  };
  return filled<float>(sizes, [&] { return mean + deviation * standard(); });
}

at::Tensor Random::bernoulli(at::IntArrayRef sizes, double probability) {
  return filled<float>(sizes, [&] { return next_unit() < probability; });
}

at::Tensor Random::integers(at::IntArrayRef sizes, std::int64_t bound) {
  return filled<std::int64_t>(sizes, [&] { return next_unit() * static_cast<double>(bound); });
}

}  // namespace amp_regress
