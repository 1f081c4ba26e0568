#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "harness/diagnosis/shadow/attribution.h"
#include "harness/diagnosis/shadow/ledger.h"
#include "harness/diagnosis/shadow/meter.h"
#include "harness/diagnosis/shadow/wide_op.h"

namespace amp_regress {

/// What an op does with a model's tensors, which only their names tell.
enum class WeightUse : std::uint8_t {
  none,
  cast,     ///< The weight itself serves as the twin.
  without,  ///< A product of data, or a convolution with a fixed window, is no layer.
};

/// Gives each op's results their versions, and measures the op's own error.
class Follower {
 public:
  Follower(CodePlaces& places, const Ledger& ledger, Twins& twins, Meter& meter)
      : places_(places), ledger_(ledger), twins_(twins), meter_(meter) {}

  [[nodiscard]] bool reads_twin(const WideOp& op) const;

  /// Returns its inputs' blames. Throws where the op cannot be run in fp32.
  std::shared_ptr<const std::vector<Source>> follow(WideOp& op, const ObservedOp& observed,
                                                    WeightUse use = WeightUse::none);

  /// For a buffer that was rounded before the watch began. Its digits are gone, so its twin is one
  /// of the tensors that it could have been, and `reader` takes the blame. Returns its place.
  int assume_one_rounding(const at::Tensor& buffer, const ObservedOp& reader, Role role);

 private:
  std::array<std::vector<at::Tensor>, version_count> versions_of(
      WideOp& op, int origin, const std::vector<at::Tensor>& local);
  Versions values_of(const WideOp& op, std::size_t index,
                     const std::array<std::vector<at::Tensor>, version_count>& wide,
                     bool may_borrow);
  /// `exact` is the op's result in fp32 on its real inputs, where that was computed.
  Source measure(const at::Tensor& real, const at::Tensor& exact, Attribution result);

  CodePlaces& places_;
  const Ledger& ledger_;
  Twins& twins_;
  Meter& meter_;
};

}  // namespace amp_regress
