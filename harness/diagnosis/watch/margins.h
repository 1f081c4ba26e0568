#pragma once

#include <map>
#include <utility>
#include <vector>

#include "harness/diagnosis/observed/allow_list.h"
#include "harness/diagnosis/observed/observed_op.h"
#include "harness/diagnosis/observed/scaler_tracker.h"
#include "harness/diagnosis/observed/site_tracker.h"
#include "harness/diagnosis/watch/headroom.h"
#include "harness/diagnosis/watch/mask_values.h"

namespace amp_regress {

/// How close the results come to their format's limit: by module, and over time.
class Margins {
 public:
  /// Where the run's length is known, its periods can be tenths of it.
  void set_period_length(int steps) { period_length_ = steps; }

  void note(const ObservedOp& op, const SiteTracker& sites, const ScalerTracker& scaler,
            const AllowList& allow);

  [[nodiscard]] std::vector<Margin> closest() const;
  [[nodiscard]] std::vector<ModuleMargin> by_module() const;
  [[nodiscard]] const std::vector<Period>& periods() const { return periods_; }

 private:
  Period& period_of(int step);

  std::map<std::pair<std::size_t, Phase>, Margin> by_module_;
  std::vector<Period> periods_;
  int period_length_ = 1;
  MaskValues masks_;
};

}  // namespace amp_regress
