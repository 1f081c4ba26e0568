// The page of one check or one diff, and the summary of it that a notebook shows.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace amp_regress {

/// Lines of a source file around the one that matters.
struct Excerpt {
  std::string caption;  ///< Such as "called from train.py:41".
  int first_line = 0;
  int marked_line = 0;
  std::vector<std::string> lines;  ///< Empty where the file could not be read.
};

/// A few of `all_lines` on either side of `line`, which counts from 1.
Excerpt excerpt_of(std::string caption, const std::vector<std::string>& all_lines, int line);

/// A fault, a finding, a difference, a cause or a fix. What is empty is left out.
struct Passage {
  std::string title;
  std::vector<Excerpt> excerpts;
  std::string patch;  ///< A unified diff.
  std::string code;   ///< Lines or a command to type.
  std::vector<std::string> paragraphs;
};

struct PageSection {
  std::string heading;
  std::vector<Passage> passages;
};

/// One run's values by step. A quantity that it lacks is empty.
struct RunCurves {
  /// How it is drawn: as the run in question, as what that is compared with, or as its cure.
  enum class Role : std::uint8_t { run, control, fixed };

  Role role = Role::run;
  std::string label;
  int first_step = 0;
  std::vector<double> loss;
  std::vector<double> gradient_norm;
  std::vector<double> loss_scale;
  std::vector<double> skipped;  ///< 1 for a step that the scaler skipped, and else 0.
};

struct StepMark {
  std::string label;  ///< Such as "first fault".
  int step = 0;
};

/// Errors are relative to the page's `reference`, and headroom is in bits below overflow.
struct ModuleRow {
  std::string module;
  std::optional<double> output_error;
  std::optional<double> gradient_error;
  std::optional<double> forward_bits;
  std::optional<double> backward_bits;
  bool is_marked = false;  ///< It has the fault, a finding or the first difference.
};

struct RunPage {
  enum class Standing : std::uint8_t { good, bad, open };

  Standing standing = Standing::open;
  std::string verdict;
  std::vector<std::string> facts;  ///< A few words each on what was run.
  std::vector<PageSection> sections;
  std::vector<std::string> notes;  ///< They end the summary.
  std::vector<ModuleRow> modules;  ///< In the order of the forward pass.
  std::string reference = "fp32";
  std::string module_mark = "fault or finding";
  std::vector<RunCurves> runs;
  std::optional<StepMark> mark;
};

/// The whole page, which needs no other file.
std::string html_text(const RunPage& page);

/// All but the plots, as an element with its own style and no script.
std::string summary_html(const RunPage& page);

}  // namespace amp_regress
