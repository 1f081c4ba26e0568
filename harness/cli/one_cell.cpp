#include "harness/cli/one_cell.h"

#include <fmt/format.h>

#include "harness/cli/commands.h"
#include "harness/io/input_error.h"
#include "harness/report/output_folder.h"
#include "harness/suite/cells.h"

namespace amp_regress {

Cell named_cell(const Options& options) {
  Cell cell = find_cell(options.cell, options.selection.device);
  if (const std::string reason = skip_reason(cell); !reason.empty()) {
    throw InputError(fmt::format("{} is not run: {}", options.cell, reason));
  }
  if (!options.selection.emulate.empty()) {
    // The name already gives the GPU; this throws unless --emulate includes it.
    select_cells({.globs = {options.cell}, .emulate = options.selection.emulate});
  }
  return cell;
}

Job job_from(const Options& options, const Cell& cell) {
  Job job = job_for(cell);
  job.seed = options.seed;
  job.steps = options.steps;
  job.rounding_variant = options.rounding_variant;
  job.resume_file = options.resume;
  job.save_file = options.save;
  if (options.trace_ops && options.out) job.op_trace_file = op_trace_file(*options.out, job.cell);
  if (options.loss_scale && cell.scaler == Scaler::off) {
    throw InputError("--loss-scale needs a cell whose scaler is static, and this one's is off");
  }
  if (options.loss_scale && is_dynamic(cell.scaler)) {
    warn(fmt::format("the dynamic scaler overrides --loss-scale {}", *options.loss_scale));
  } else {
    job.loss_scale = options.loss_scale;
  }
  return job;
}

}  // namespace amp_regress
