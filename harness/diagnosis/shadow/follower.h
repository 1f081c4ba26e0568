#pragma once

#include <array>
#include <memory>
#include <vector>

#include "harness/diagnosis/shadow/ledger.h"
#include "harness/diagnosis/shadow/meter.h"
#include "harness/diagnosis/shadow/wide_op.h"

namespace amp_regress {

/// Gives each op's results their versions, and measures the op's own error.
class Follower {
 public:
  Follower(CodePlaces& places, const Ledger& ledger, Twins& twins, Meter& meter)
      : places_(places), ledger_(ledger), twins_(twins), meter_(meter) {}

  [[nodiscard]] bool reads_twin(const WideOp& op) const;

  /// Throws where the op cannot be run in fp32. A cast that `may_borrow` takes its input for a
  /// twin.
  void follow(WideOp& op, const ObservedOp& observed, bool may_borrow);

 private:
  using Source = std::shared_ptr<const Blame>;
  /// Of one result, once its gaps are known.
  struct Attribution {
    std::shared_ptr<const std::vector<Source>> sources;
    std::shared_ptr<const Blame> rest;  ///< Of the part of the storage that was not written.
    double written = 1;                 ///< The share that was.
    const Gap* whole = nullptr;
    const Gap* own = nullptr;
    int place = 0;
    bool adds = false;
  };

  std::array<std::vector<at::Tensor>, version_count> versions_of(
      WideOp& op, int origin, const std::vector<at::Tensor>& local);
  Versions values_of(const WideOp& op, std::size_t index,
                     const std::array<std::vector<at::Tensor>, version_count>& wide,
                     bool may_borrow);
  /// `exact` is the op's result in fp32 on its real inputs, if it rounds.
  Source measure(const at::Tensor& real, const at::Tensor& exact, Attribution result);
  Blame blame_for(const Attribution& result);

  CodePlaces& places_;
  const Ledger& ledger_;
  Twins& twins_;
  Meter& meter_;
};

}  // namespace amp_regress
