// Tells when a model or a line runs for the first time, as a pipeline's last stage, an evaluation,
// or a loss term after its warm-up does. The shadow's schedule would miss those.
#pragma once

#include <map>
#include <set>
#include <string>
#include <utility>

#include "harness/diagnosis/observed/source_line.h"

namespace amp_regress {

class NewCode {
 public:
  /// For an outermost module. Each of these returns whether the code is new.
  bool note_pass(const std::string& model, bool has_gradients) {
    const auto [entry, is_new] = passes_.try_emplace({model, has_gradients}, passes_.size());
    pass_ = entry->second;
    return is_new;
  }
  bool note_line(const SourceLine& line) {
    return lines_.emplace(line.line, line.file.data()).second;
  }

  /// Tells the latest pass from those of other models, and from the same model's in another mode.
  [[nodiscard]] int pass() const { return pass_; }

 private:
  std::map<std::pair<std::string, bool>, int> passes_;
  std::set<std::pair<int, const char*>> lines_;
  int pass_ = 0;
};

}  // namespace amp_regress
