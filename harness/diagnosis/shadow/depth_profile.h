#pragma once

#include <cstddef>
#include <list>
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
    std::list<std::size_t>::iterator place;  ///< Of its last result, in its first step.
    bool is_new = true;
    double error = 0;
    double size = 0;
  };

  std::map<std::size_t, Entry> by_module_;
  std::list<std::size_t> order_;
  std::list<std::size_t>::iterator next_ = order_.end();
};

}  // namespace amp_regress
