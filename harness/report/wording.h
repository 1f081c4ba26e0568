// What the console, the page, JUnit and Markdown all say, so that they say it alike.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "harness/report/run_report.h"

namespace amp_regress {

/// What a cell shows in a matrix, the most urgent first.
enum class CellState : std::uint8_t {
  regression,            ///< It failed in any way but the next.
  no_longer_reproduces,  ///< A failure was expected, and the run was healthy.
  reproduced,
  not_judged,  ///< An unhealthy run of which nothing was expected, as from `run`.
  healthy,
  skipped,
};

struct StateWords {
  std::string_view name;
  std::string_view mark;  ///< Tells the states apart without colour.
  std::string_view label;
};

/// In the order of CellState.
inline constexpr std::array<StateWords, 6> state_words{{
    {.name = "regression", .mark = "✕", .label = "regression"},
    {.name = "no_longer_reproduces", .mark = "▲", .label = "no longer reproduces"},
    {.name = "reproduced", .mark = "◆", .label = "failure reproduced"},
    {.name = "not_judged", .mark = "?", .label = "not judged"},
    {.name = "healthy", .mark = "✓", .label = "healthy"},
    {.name = "skipped", .mark = "–", .label = "skipped"},
}};

CellState state_of(const Verdict& cell);
const StateWords& words_for(CellState state);
std::string_view label_of(CellChange::Kind kind);

/// A column of the matrix.
struct DeviceColumn {
  std::string name;
  bool emulated = true;
};

/// Real GPUs first. A required device is among them even if it sent nothing.
std::vector<DeviceColumn> devices_of(const RunReport& report);

/// "1 cell", "2 cells"
std::string counted(std::size_t count, std::string_view noun);

/// "3 passed, 0 failed, 1 skipped in 2 s; 0 real, 3 emulated"
std::string counts_text(const RunReport& report);

/// "LibTorch 2.10.0, cuDNN none, driver none"
std::string versions_text(const RunReport& report);

/// How the goldens matched, or that a seed kept them from being compared.
std::string judging_text(const RunReport& report);

/// "shard 1/4 of --all"; empty unless the report is of one shard.
std::string shard_text(const RunReport& report);

/// "flaky: ..., on host node7, GPU-..."; empty where none of that is known.
std::string rerun_text(const Verdict& cell);

/// Why a cell failed and what to type next, a line each, indented.
std::string failure_text(const Verdict& cell);

/// Names the matrix ops that ran without the GPU's arithmetic; empty if there were none.
std::string unemulated_ops_text(const std::vector<std::string>& ops);

/// The cell's notes, and the ops that were not emulated.
std::vector<std::string> remarks_on(const RunReport& report, const Verdict& cell);

/// The changes under a heading for each kind, with at most `most` cells under each.
std::string changes_text(const BaselineChanges& changes, std::size_t most);

}  // namespace amp_regress
