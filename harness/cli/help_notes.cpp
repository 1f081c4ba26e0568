// The prose of --help, for each command.
#include <fmt/format.h>

#include <map>

#include "harness/cli/help.h"
#include "harness/io/program_name.h"

namespace amp_regress {
namespace {

// {0} is the program, {1} one of its scenarios, and {2} a cell of that.
constexpr std::string_view general_notes =
    R"(Without a command, it runs the selected cells and judges them. A cell is one training run of a
scenario, named scenario/device/precision/guard/scaler:
  device      emu_a100 for an emulated GPU, or cuda_h100 for a real one
  precision   fp32, tf32, bf16, fp16 or fp8
  guard       a fix that the scenario can switch on, or none
  scaler      off, static, dynamic (GradScaler), or double (two scalers, of which one unscales)

Without --emulate or --device, cells run on this machine's GPU, and a scenario that names emulated
GPUs runs on those too. Without a GPU they run on the GPUs that the scenario names, or else on a100.
A GPU that is present but unusable is an error unless --emulate is given, so that a broken driver
cannot give a green run. An empty CUDA_VISIBLE_DEVICES hides the GPU.

Examples:
  {0} check python train.py
  {0} --all
  {0} --filter '{1}/*' --emulate gtx1660,h100
  {0} run {2} --steps 5
  {0} explain {2}
  {0} accept --filter '{1}/*' --emulate all
  {0} --all --shard 1/4 --out shards/1
  {0} report shards/* --out merged

Exit status:
  0           all passed; run and explain exit with 0 whatever the outcome
  1           a cell or a comparison failed, accept refused a cell, report found a problem, or the
              worker of run or explain crashed, hung or did not save
  2           a bad call, bad input (an unreadable golden too) or an empty selection
  128 + N     signal N stopped the run; the finished results are still printed and written

Environment:
  NO_COLOR                     no colour on a terminal; piped output never has any
  AMP_REGRESS_VECTOR_TARGET    holds the kernels to one of the targets that --version lists
  AMP_REGRESS_WORKER_WRAPPER   a command to start workers under, split at spaces
  AMP_REGRESS_PYTHON           the Python that runs check and python, by default python3

Every file is written under a temporary name and then renamed. A killed process can leave
.amp_regress-*.partial, which is safe to delete. JSON and captures may have 1 GiB, JSON 64 levels, a
run.trace 8 GiB, and a checkpoint 64 GiB with a header of 100 MB.
)";

constexpr std::string_view run_notes =
    R"(A resumed run takes its seed from the checkpoint, and ends with the digest of an uninterrupted run.
It may be another cell of the same scenario. Then:
  - A dynamic scaler starts afresh if the checkpoint has none, and an unused one is ignored. Both
    give a warning, as does --loss-scale under a dynamic scaler, which overrides it.
  - fp16 and bf16 values are widened to fp32. The other way round is an error.
  - Another scenario, seed or measure, a missing or misshapen tensor, and a truncated, altered,
    foreign or newer file are errors.

After an error or a non-finite loss, --save keeps an existing file, and the exit status is 1.

A checkpoint is one safetensors file, with these tensors:
  model.NAME, ema.NAME           weights and buffers, and their moving average
  optimizer.NAME.KEY             state, as in torch.optim
  scaler.KEY, second_scaler.KEY  state, as in GradScaler.state_dict()
  task.NAME                      Task::state
  random.state, data.position, schedule.position
                                 the generator, the micro-batches drawn and the steps taken
The metadata entry amp_regress is JSON, with the format version, the cell, the trace so far and XXH3
checksums. The C++ library's save_checkpoint writes model.*, scaler.*, extra.* and
optimizer.archive.
)";

constexpr std::string_view explain_notes =
    R"(It trains the cell while it watches every op, and names the first that goes wrong. It then reruns
the cell to find the cause and to verify fixes. For a healthy cell, -v lists the ops that are
closest to overflow. --out writes explain.json, and progress goes to standard error.

For your own training command, use {0} check --explain.
)";

constexpr std::string_view accept_notes =
    R"(It shows what changes, and leaves unchanged files untouched. It refuses a cell that has another
outcome than the expected one or does not resume exactly, and never overwrites a newer format.
Nothing else writes a golden. Without --filter it takes every cell.

Each golden has a checksum of its content, so an edit by hand fails its cell. After a merge
conflict, accept again. A golden that belongs to no cell gets a warning.

An emulated cell without a golden fails. A real GPU is judged by outcomes until its goldens are
accepted. There accept also repeats each run, and a cell that does not repeat its own bits is always
compared within tolerance.

To measure the tolerance, it reruns the cell in four equally valid ways. They move the first weights
by one unit in fp32's last place, multiply the loss by a factor near 1 and divide it out again, and
sum in another order. A later run is then held to this at every step:
  - Non-finite values must be of the same kind.
  - The loss, gradient sizes and a task's own measure may differ by 6 times the reruns' largest
    relative distance, from 10 steps before to 3 after, or by 2e-6.
  - The loss scale and the count of skipped steps must be as close as in the reruns.
  - The first bad step must lie in the reruns' range, widened by its own length on each side.
Where a bound would pass 0.5, the run is too chaotic, and is held only to its outcome and events.
That applies to nearly all of EfficientNet, and to the later stages of ECT below fp32. State that
never reaches the trace, such as an EMA, is compared only bit for bit.

A golden of an older numerics revision is compared within tolerance, until accept, or pytest's
--amp-accept, records it anew. An older checkpoint resumes, and an older recording replays and says
if its masks differ. Revision 1 drew all random numbers on the CPU, so its goldens from pytest fail
if the test draws on the GPU. Revision 2 gave tensors on the host the GPU's arithmetic, and had the
kernels of one PyTorch release for all.
)";

constexpr std::string_view diff_notes =
    R"(A and B are folders that `check --trace-ops --out` wrote, or goldens of `check --golden`. The runs
may differ in flags, code, packages, precision, GPU, compilation, micro-batches and ranks. If one
resumed from a checkpoint of the other, that step is found by the weights. The answer is one of:

  identical  no bit differs in the weights, outputs, loss, gradients and updates
  rounding   bits differ, and rounding explains all that was compared
  different  with the first step, module, op and line that rounding does not explain

It exits with 1 if any bit differs, or with --tolerant only for `different`. --out gets diff.json
and diff.html. A folder that is damaged, cut short or foreign gives status 2.

Each run's ops have twins in fp32, and those agree to about five digits while the runs have the same
weights. So a change far below one bf16 rounding is seen there. Less is seen in these cases, and the
answer says how much:
  - After rounding has given the runs other weights, usually from the second step on. Then only other
    batches, draws, settings and updates, and sudden changes are seen.
  - In gradients behind a ReLU or a max pool, and in all behind a router, if the runs chose otherwise.
  - Where one run has its weights in 16 bits, or behind a kernel or collective that has no twin.
A difference in the forward pass that the gradients do not show, as in padding, is only noted. A
loss scale that is divided out again is only listed, unless it was lost in a resume. Micro-batches
and ranks draw other dropout masks, which is a real difference, so switch dropout off to look past it.
An average of the weights, or any other state that no forward pass reads, is not seen. Nor is what
an inference script makes of its model's outputs, unless a module does that. Values below -5,000
count as masks, and as 0; in a model's results, only those around -10,000 or below -30,000.

In diff.json, the kind of a difference is weights, buffer, batch, random, output, loss, gradient,
gradient_factor, applied_gradient (after reducing and clipping), trained (by one run only), skipped,
learning_rate, optimizer (another setting), update, loss_scale, optimizer_state, length, unpaired or
cell. For `rounding` it is bits, with the place where they first differ.

For two folders of the suite, it names each cell's first step, quantity and module that differ, and
with --trace-ops the first op. Cells have no twins, so any other bit counts as `different`.
)";

constexpr std::string_view report_notes =
    R"(These problems fail the report with status 1, and all that could be read is still reported:
  - A shard is missing. Shards complete each other if they split the same cells the same N ways.
  - Two folders give one cell different results, or have different seeds.
  - A device in --require has no judged cell.
  - A run was interrupted, and no other folder has the cells that it did not finish.
A missing or damaged results.json, or a damaged trace, is a problem with status 2. A cell that two
folders give the same result counts once, and a folder without traces has no plots.

A merged folder can be merged again, and keeps its problems unless the new folders supply what was
missing. An unreadable folder stays a problem until the originals are merged without it.
report DIR --out DIR redraws one folder in place. Op traces are not copied. An older shard of the
same selection looks like a new one, so give each night fresh folders.

--baseline reads only results.json, never changes the exit status, and may be the folder of --out.
It marks a cell as newly_failing, fixed, outcome (the same status with another outcome), not_run,
added, or numbers (the same result with another digest).

junit.xml has a suite for each scenario, and a merge's problems as errors in the suite
amp_regress.report. summary.md lists up to 50 failures, and fits a GitHub job summary.
)";

constexpr std::string_view devices_notes =
    R"(Real cards come first. A card is named after its model: NVIDIA H100 80GB HBM3 is cuda_h100. The
safe precision is fp16 with Tensor Cores and bf16 without; from compute capability 8.0 on, bf16 is
quick too. The exit status is 2 where a GPU is present but unusable.

A card's nearest profile is the newest emulated GPU that is not newer than it, or gtx1660 if it has
no Tensor Cores. Those are the cards below compute capability 7.0, and the GTX 16, T400 to T2000 and
MX series at 7.5. A card without goldens of its own is compared with that profile's, as advice only.

With several cards, each model runs every cell, and cards of one model take turns. A card gets one
worker for every 2 GiB of its memory, at most 8, or one in exclusive-process mode. A cell that fails
there runs once more, and is reported as reproducible or flaky; it stays failed either way. A cell
that runs out of memory fails and says so.
)";

constexpr std::string_view calibrate_notes =
    R"(Give one of the two. --save runs 1,332 dot products for each instruction of the card's nearest
profile, with sums of 4, 16, 75 and 4,608 terms: ordinary values, wide ranges, subnormals,
overflows, cancelling halves, infinities and NaNs. It needs a build with nvcc, and uses the mma
instructions, where cuBLAS may use others on Hopper and Blackwell. --against prints how many rows
differ and the first five, and exits with 1 if any does.

A capture is a text file of sections, each a header and its rows:

  # a comment
  profile=a100 input=fp16 accumulate=fp32 terms=8
  a1 ... a8  b1 ... b8  c  d

A row says that the GPU computed d = c + a1*b1 + ... + a8*b8. Each value is an fp32 bit pattern in
eight hex digits. a and b must be values of the input format (fp16, bf16, tf32, fp32, e4m3 or
e5m2), and c one of the accumulate format (fp32 or fp16). A row has at most 1,000,000 terms.
)";

}  // namespace

std::string notes_on_command(std::string_view command) {
  static const std::map<std::string_view, std::string_view> notes{
      {"", general_notes},        {"run", run_notes},
      {"explain", explain_notes}, {"accept", accept_notes},
      {"diff", diff_notes},       {"report", report_notes},
      {"devices", devices_notes}, {"calibrate", calibrate_notes}};
  const auto found = notes.find(command);
  if (found == notes.end()) return "";
  // Another project's program has other scenarios.
  const bool is_ours = program_name() == "amp_regress";
  return fmt::format(fmt::runtime(found->second), program_name(),
                     is_ours ? "conv_overflow" : "SCENARIO",
                     is_ours ? "conv_overflow/emu_gtx1660/fp16/none/dynamic" : "CELL");
}

}  // namespace amp_regress
