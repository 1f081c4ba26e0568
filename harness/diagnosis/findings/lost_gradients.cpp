// Gradients that never reach their parameter, or reach it far too small. GradientUnderflow and
// EarlyClipping find those that need more than a sample.
#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "harness/diagnosis/findings/detectors.h"
#include "harness/diagnosis/observed/scaler_tracker.h"

namespace amp_regress {
namespace {

constexpr Rule detached_cast_rule{FindingKind::lost_gradients, Cause::autocast_cache};
constexpr Rule stale_cast_rule{FindingKind::lost_gradients, Cause::autocast_cache};
constexpr Rule unscaling_rule{FindingKind::lost_gradients, Cause::unscaled_twice};

// It casts fp32 weights for a product, and leaves them in place. `model.cuda()` and `model.half()`
// also copy under no_grad, and their weights may be frozen afterwards.
bool is_by_autocast(const TapeOp& cast, const Tape& tape) {
  const TapeValue& parameter = tape.values[cast.inputs[0].value];
  const auto is_product_without_grad = [&](int reader) {
    return tape.ops[reader].role == Role::product && !tape.ops[reader].in_grad_mode;
  };
  return cast.inputs[0].format == Format::fp32 &&
         (parameter.outlives_tape || parameter.is_overwritten) &&
         std::ranges::any_of(tape.values[cast.result.value].readers, is_product_without_grad);
}

Effect all_lost_to_the_cache(EffectOn on, const char* subject) {
  return {
      .on = on, .error = 1, .is_estimate = true, .subject = subject, .cure = "without the cache"};
}

// Autocast keeps each weight's cast until its outermost region ends, however that was made.
void judge_cached_casts(const TapeOp& op, const Tape& tape, Tally& tally) {
  for (const TapeOperand& input : op.inputs) {
    if (input.is_number() || !is_16_bit(input.format)) continue;
    if (tape.values[input.value].is_stale_cast) {
      tally.note_damage(
          stale_cast_rule,
          {.site = op.site,
           .size = 1,
           .text = "the forward pass uses a cast of the weights from before their "
                   "latest update, which autocast has kept in its cache",
           .effect = all_lost_to_the_cache(EffectOn::state, "the updates that the pass sees")});
    }
    const TapeOp* const cast = tape.maker_of(input);
    if (cast == nullptr || cast->name != "_to_copy" || cast->in_grad_mode || !op.in_grad_mode) {
      continue;
    }
    const TapeValue& parameter = tape.values[cast->inputs[0].value];
    if (!parameter.is_trained || !cast->inputs[0].requires_grad || input.requires_grad) continue;
    if (!is_by_autocast(*cast, tape)) continue;
    if (tape.values[parameter.first].got_gradient) {
      tally.note_sound(detached_cast_rule, op.site);
      continue;
    }
    const std::string owner = parameter.owner ? parameter.owner->module : "";
    const std::string text = fmt::format(
        "the weights{} get no gradient: they were cast under no_grad, and autocast has kept that "
        "cast in its cache",
        owner.empty() ? "" : " of " + owner);
    const Effect effect = all_lost_to_the_cache(EffectOn::gradients, "their gradients");
    tally.note_damage(detached_cast_rule,
                      {.site = op.site, .size = 1, .text = text, .effect = effect});
  }
}

// What the op multiplies a whole tensor by, in place; 1 if that is not what it does.
double factor_of(const TapeOp& op) {
  if (op.role == Role::unscale) return op.number("inv_scale", 1);
  if ((op.role != Role::mul && op.role != Role::div) || op.inputs[1].count != 1) return 1;
  return op.role == Role::mul ? op.inputs[1].at(0) : 1 / op.inputs[1].at(0);
}

// Division by hand counts too, if it is by the scaler's own scale.
void judge_unscaling(const Tape& tape, Tally& tally) {
  std::map<int, std::vector<const TapeOp*>> earlier;  // By the value that they left.
  for (const TapeOp& op : tape.ops) {
    if (op.site.phase != Phase::update || op.result.is_number() || op.inputs.empty()) continue;
    if (op.role != Role::unscale && op.role != Role::mul && op.role != Role::div) continue;
    std::vector<const TapeOp*> scalings = earlier[op.inputs[0].value];
    const double factor = factor_of(op);
    const bool repeats =
        factor < 1 &&
        std::ranges::any_of(
            scalings,
            [&](const TapeOp* other) {
              const int by_scaler =
                  (op.role == Role::unscale ? 1 : 0) + (other->role == Role::unscale ? 1 : 0);
              return factor_of(*other) == factor &&
                     (by_scaler == 2 || (by_scaler == 1 && factor * least_telling_scale <= 1));
            });
    if (repeats) {
      const std::string text = fmt::format(
          "the gradients are divided by the loss scale a second time, so they end up {:g} times "
          "too small",
          1 / factor);
      const Effect effect{.error = 1 - factor,
                          .is_estimate = true,
                          .subject = "the gradients",
                          .cure = "without this division"};
      tally.note_damage(unscaling_rule,
                        {.site = op.site, .size = 1 - factor, .text = text, .effect = effect});
    }
    scalings.push_back(&op);
    earlier[op.result.value] = std::move(scalings);
  }
}

}  // namespace

void find_lost_gradients(const ExaminedStep& step, Tally& tally) {
  for (const TapeOp& op : step.tape.ops) {
    if (op.site.phase == Phase::forward && op.role == Role::product) {
      judge_cached_casts(op, step.tape, tally);
    }
  }
  judge_unscaling(step.tape, tally);
}

}  // namespace amp_regress
