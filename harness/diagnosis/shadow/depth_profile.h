#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <vector>

#include "harness/diagnosis/observed/site_tracker.h"
#include "harness/diagnosis/shadow/blame.h"
#include "harness/diagnosis/shadow/measured.h"

namespace amp_regress {

/// The error of the last value that each module's own code computes in a forward pass. The shadow
/// has measured it already, so this costs no pass over any tensor.
class DepthProfile {
 public:
  /// `module` is a place in SiteTracker::modules.
  void note(std::size_t module, std::shared_ptr<const Blame> result);

  /// Call once the step's measurements have been read.
  void end_step();

  /// In the order in which those values were computed.
  [[nodiscard]] std::vector<ModuleOutput> outputs(const SiteTracker& sites) const;

 private:
  struct Entry {
    std::shared_ptr<const Blame> latest;
    std::size_t turn = 0;  ///< Of its last result, in the first step that measured one.
    double error = 0;
    double size = 0;
  };

  std::map<std::size_t, Entry> by_module_;
  std::size_t turns_ = 0;
};

}  // namespace amp_regress
