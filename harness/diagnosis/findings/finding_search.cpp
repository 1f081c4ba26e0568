#include "harness/diagnosis/findings/finding_search.h"

#include <algorithm>
#include <bit>
#include <iterator>

#include "harness/diagnosis/findings/detectors.h"
#include "harness/dispatch/tensor_elements.h"

namespace amp_regress {
namespace {

// Optimiser state is made in step 0, and first changed in step 1.
bool is_examined(int count) { return count == 1 || count == 4 || count % 16 == 0; }

// That computes the backward pass again, so only steps 0, 4, 16, 64 and then every 256th.
bool is_examined_for_underflow(int count) {
  const auto number = static_cast<unsigned>(count);
  return count % 256 == 0 ||
         (count > 1 && std::has_single_bit(number) && std::countr_zero(number) % 2 == 0);
}

}  // namespace

void FindingSearch::note_start(const ObservedOp& op, const OpCall& call) {
  fp8_.note_start(op);
  shadow_.note_start(op, call);
}

void FindingSearch::note(const ObservedOp& op, const OpCall& call, double loss_scale) {
  // Code that runs only now and then, such as an average of every tenth step, shows by a new op.
  const bool gives_16_bits =
      !op.outputs().empty() && is_low_precision(op.outputs()[0].tensor.scalar_type());
  if (gives_16_bits && known_ops_.emplace(&op.schema(), sites_.phase()).second) writes_ = true;
  if (writes_) writer_.write(op, call);
  if (is_whole_step_) opaque_updates_.note(op, sites_);
  resting_weights_.note(op, sites_, readings_);
  fp8_.note(op, call, is_whole_step_);
  shadow_.note(op, call, loss_scale);
  if (looks_for_underflow_ && sites_.phase() == Phase::backward && !op.inputs().empty()) {
    underflow_.note(op, sites_, loss_scale, readings_);
  }
}

void FindingSearch::examine(Tally& tally) {
  if (!writes_) return;
  const ExaminedStep step(writer_.tape(), warm_up_.growth());
  find_lost_updates(step, tally);
  find_long_sums(step, tally);
  if (!is_whole_step_) return;  // The rest have to know where each value came from.
  find_lost_gradients(step, tally);
  find_merged_values(step, tally);
  find_lost_constants(step, tally);
}

void FindingSearch::end_step() {
  fp8_.end_step();
  shadow_.end_step();
  if (writes_) {
    examine(tally_);
    opaque_updates_.end_step(sites_, warm_up_.growth(), tally_);
    tally_.end_step();
    writer_.clear();
  }
  resting_weights_.end_step(warm_up_.rests());
  warm_up_.end_step();
}

void FindingSearch::begin_step(int count) {
  const std::vector<Finding> findings = tally_.findings();
  // Behind a layer that starts at zero, the first updates are tiny. A short run has to show more.
  const bool has_early_loss =
      count < 4 && std::ranges::count(findings, FindingKind::lost_updates, &Finding::kind) > 0;
  writes_ = is_whole_step_ = is_examined(count) || has_early_loss || resting_weights_.are_awaited();
  looks_for_underflow_ = is_examined_for_underflow(count);
  shadow_.begin_step(count, findings);
}

Measured FindingSearch::measured() const {
  Measured measured = shadow_.measured();
  if (writer_.has_left_out_ops()) {
    measured.gaps.emplace_back(
        "small damage late in a very long step, where only the fp32 shadow looked for large "
        "errors");
  }
  if (std::optional<std::string> gap = resting_weights_.gap()) measured.gaps.push_back(*gap);
  return measured;
}

std::vector<Finding> FindingSearch::findings() {
  Tally so_far = tally_;
  examine(so_far);
  so_far.end_step();
  std::vector<Finding> all;
  std::ranges::merge(so_far.findings(), fp8_.findings(), std::back_inserter(all), {},
                     &Finding::kind, &Finding::kind);
  return shadow_.with_measurements(std::move(all));
}

}  // namespace amp_regress
