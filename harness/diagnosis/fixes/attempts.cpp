#include "harness/diagnosis/fixes/attempts.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <ranges>
#include <set>
#include <utility>

#include "harness/diagnosis/fixes/bf16_modules.h"
#include "harness/diagnosis/fixes/fix_lines.h"
#include "harness/diagnosis/fixes/module_search.h"
#include "harness/diagnosis/fixes/verification.h"

namespace amp_regress {
namespace {

// Fixed scales are tried at the powers of four from 1 to 2^24.
constexpr int highest_rung = 12;

// The reruns that one search may take. Half as many where they are costly.
constexpr int runs_for_lines = 20;
constexpr int runs_to_complete = 6;
constexpr int runs_for_library = 6;
constexpr std::size_t most_patches_for_a_change = 4;

std::string modules_in_words(const ModuleChoice& choice) {
  const std::vector<std::string>& modules = choice.paths;
  if (!choice.kind.empty()) return "every " + choice.kind;
  if (modules.size() <= 3) return fmt::to_string(fmt::join(modules, ", "));
  return fmt::format("{} modules, from {} to {},", modules.size(), modules.front(), modules.back());
}

// A word such as "bf16" may mean something else to the script, or nothing.
bool has_format_of(const Fix& fix, const Trial& trial) {
  if (fix.kind != "bf16" && fix.kind != "fp16") return true;
  return trial.measured.format == fix.kind;
}

}  // namespace

bool Attempts::has_whole_cure() const {
  return std::ranges::any_of(tried_.fixes, [&](const Fix& fix) {
    // A step function's state is made before it is called, where no patch can be run.
    return fix.remaining.empty() && !(fix.is_intercepted && loop_.run_whole);
  });
}

void Attempts::try_dynamic_scaler() {
  const bool was_twice = cause_ == Cause::scaled_twice;
  if (own_.scaler == Scaler::dynamic || (own_.precision != Precision::fp16 && !was_twice)) return;
  if (!loop_.is_training) return;
  attempt(with(own_.precision, Scaler::dynamic),
          {.kind = was_twice ? "single_scaler" : "dynamic_scaler",
           .change = was_twice ? "Scale the loss once, with one dynamic scaler"
                               : "Use a dynamic loss scaler",
           .pytorch = scaler_lines});
}

// Overflow means too high, and any other failure too low, so each end can be bisected for.
void Attempts::try_fixed_scales() {
  if (own_.precision != Precision::fp16) return;
  std::set<double> cured;
  const auto at_scale = [&](double scale) {
    Settings settings = with(own_.precision, Scaler::fixed);
    settings.loss_scale = scale;
    return settings;
  };
  const auto outcome_at = [&](int rung) {
    const Settings settings = at_scale(std::ldexp(1, 2 * rung));
    std::optional<Outcome> outcome = trials_.outcome(settings);
    if (outcome == Outcome::healthy && !trials_.cures(settings)) outcome = Outcome::diverged;
    if (outcome == Outcome::healthy) cured.insert(*settings.loss_scale);
    return outcome.value_or(Outcome::error);
  };
  const auto first_rung = [](int low, int high, auto holds) {
    while (low < high) {
      const int middle = (low + high) / 2;
      holds(middle) ? high = middle : low = middle + 1;
    }
    return low;
  };
  const int too_high = first_rung(0, highest_rung + 1,
                                  [&](int rung) { return outcome_at(rung) < Outcome::stalled; });
  if (too_high > 0 && outcome_at(too_high - 1) == Outcome::healthy) {
    first_rung(0, too_high - 1, [&](int rung) { return outcome_at(rung) == Outcome::healthy; });
  } else if (cause_ == Cause::scale_too_high && outcome_at(0) == Outcome::healthy) {
    // A loop that never divides its scale out may diverge well below the scale that overflows.
    first_rung(1, too_high, [&](int rung) { return outcome_at(rung) != Outcome::healthy; });
  }
  if (cured.empty()) return in_vain("fixed loss scales");

  const std::vector<double> scales(cured.begin(), cured.end());
  const double middle = scales[(scales.size() - 1) / 2];
  const Fix fix{.kind = "fixed_scale",
                .change = scales.size() == 1 ? fmt::format("Use a fixed loss scale of {}", middle)
                                             : fmt::format("Use a fixed loss scale from {} to {}",
                                                           scales.front(), scales.back()),
                .pytorch = fmt::format("(loss * {0}).backward()\n"
                                       "for p in model.parameters(): p.grad /= {0}",
                                       middle),
                .loss_scales = scales};
  Wish wish = wish_for(fix);
  wish.loss_scale = middle;
  if (!try_patches(wish, fix)) add(fix, at_scale(middle));
}

void Attempts::try_remedies() {
  // No setting can supply a call that the loop lacks, but a patch can.
  if (cause_ == Cause::scaler_misused || cause_ == Cause::gradients_not_cleared) {
    const Fix fix{.kind = "remedy", .remedy = std::string(name_of(cause_))};
    try_patches(wish_for(fix), fix);
  }
  for (const Remedy& remedy : loop_.remedies) {
    if (!remedy.only_for.empty() && remedy.only_for != name_of(cause_)) continue;
    Settings settings = own_;
    settings.remedy = remedy.name;
    attempt(settings, {.kind = "remedy",
                       .change = remedy.change,
                       .pytorch = remedy.pytorch,
                       .remedy = remedy.name});
  }
}

void Attempts::try_fp32_lines(const Wish& wish) {
  LineSearchOptions options = line_search(runs_for_lines);
  options.on_failure = [this](const Settings& settings) { note_failure(settings); };
  if (const auto settings = patch_that_cures(wish, options, trials_)) {
    add({.kind = "fp32_lines"}, *settings);
  }
}

void Attempts::try_library_setting() {
  const Fix fix{.kind = "remedy", .remedy = "library_setting"};
  try_patches(wish_for(fix), fix);
}

void Attempts::try_library_lines(const Wish& wish) {
  LineSearchOptions options = line_search(runs_for_library);
  options.in_library = true;
  if (const auto settings = patch_that_cures(wish, options, trials_)) {
    tried_.upstream = verified({.kind = "fp32_lines"}, *settings, evidence_, trials_);
  }
}

void Attempts::try_fp32_modules(const std::optional<Fault>& fault) {
  if (own_.precision == Precision::fp32) return;
  const ModuleChoice choice = modules_that_cure(evidence_, fault, trials_);
  if (choice.paths.empty()) return in_vain("modules in fp32");

  Settings settings = keeping_in_fp32(choice, trials_);
  const auto share = multiply_add_share(choice.paths, settings, evidence_, trials_);
  const bool names_models = loop_.watch_options.names_models;
  const bool is_whole_model = names_models && choice.paths[0].find('.') == std::string::npos;
  if (is_whole_model && share == 1) return;  // That is no mixed precision any more.
  Fix fix{.kind = "fp32_modules",
          .change = fmt::format("Keep {} in fp32", modules_in_words(choice)),
          .pytorch = lines_for_fp32(choice, loop_),
          .modules = choice.paths,
          .multiply_add_share = share};
  if (settings.patch != 0) {
    settings = completed(settings, line_search(runs_to_complete), trials_).value_or(settings);
  }
  add(fix, settings);
}

void Attempts::try_bf16_modules(const std::optional<Fault>& fault) {
  if (own_.precision != Precision::fp8) return;
  const std::optional<Fix> fix = fix_by_bf16_modules(evidence_, fault, trials_);
  if (!fix) return in_vain("some of the fp8 layers in bf16");
  Settings settings = own_;
  settings.bf16_modules = fix->modules;
  add(*fix, settings);
}

void Attempts::try_other_format() {
  if (own_.precision == Precision::fp8) {
    return attempt(
        with(Precision::bf16, Scaler::off),
        {.kind = "bf16",
         .change = "Use bf16 wherever fp8 is used now",
         .pytorch = "F.linear(x, weight, bias)  # under bf16 autocast, for each fp8 layer"});
  }
  const bool converts = loop_.casts_by_hand && loop_.has_16_bit_weights;
  if (own_.precision == Precision::fp16 && own_.gpu.has_bf16()) {
    attempt(with(Precision::bf16, Scaler::off),
            {.kind = "bf16",
             .change = fmt::format("Use bf16{} wherever fp16 is used now",
                                   loop_.is_training ? ", without a loss scaler," : ""),
             .pytorch = lines_for_format("bfloat16", loop_,
                                         converts || !evidence_.fp16_parameter.empty())});
  } else if (own_.precision == Precision::bf16) {
    const bool scales = loop_.is_training;
    attempt(with(Precision::fp16, scales ? Scaler::dynamic : Scaler::off),
            {.kind = "fp16",
             .change = fmt::format("Use fp16, which keeps three more bits{}",
                                   scales ? ", with a dynamic loss scaler" : ""),
             .pytorch = fmt::format("{}\n{}", lines_for_format("float16", loop_, converts),
                                    scales ? scaler_lines : "")});
  }
}

// GPUs differ in how they sum. Among those with Tensor Cores, only in the last bits.
void Attempts::try_other_gpu() {
  if (own_.gpu.has_tensor_cores || own_.precision == Precision::fp32) return;
  Settings settings = own_;
  settings.gpu = emulated_gpu(profiles().front());
  if (!trials_.cures(settings)) return note_failure(settings);
  add({.kind = "other_gpu",
       .change = fmt::format("Use a GPU with Tensor Cores (tried on an emulated {})",
                             settings.gpu.profile->name)},
      settings);
}

void Attempts::try_fp32() {
  if (own_.precision == Precision::fp32) return;
  Fix fix{.kind = "fp32",
          .change = loop_.is_training ? "Train in fp32, weights included, without a loss scaler"
                                      : "Run in fp32, weights included",
          .pytorch = "model.float()  # and switch autocast off"};
  if (own_.precision == Precision::tf32) {
    fix.change = "Turn TF32 off";
    fix.pytorch =
        "torch.backends.cuda.matmul.allow_tf32 = False\ntorch.backends.cudnn.allow_tf32 = False";
  }
  attempt(with(Precision::fp32, Scaler::off), fix);
}

Settings Attempts::with(Precision precision, Scaler scaler) const {
  return {.gpu = own_.gpu, .precision = precision, .scaler = scaler};
}

LineSearchOptions Attempts::line_search(int most_runs) const {
  return {.cause = cause_, .most_runs = are_trials_costly(evidence_) ? most_runs / 2 : most_runs};
}

Wish Attempts::wish_for(const Fix& fix) const {
  return {.kind = fix.kind, .remedy = fix.remedy, .cause = cause_, .site = site_};
}

bool Attempts::try_patches(const Wish& wish, const Fix& fix) {
  const std::vector<Settings> candidates = trials_.patched(wish, own_);
  const auto is_added = [&](const Settings& candidate) {
    const auto settings = completed(candidate, line_search(runs_to_complete), trials_);
    if (!settings) note_failure(candidate);
    if (!settings || !has_format_of(fix, *trials_.whole(*settings))) return false;
    add(fix, *settings);
    return true;
  };
  return std::ranges::any_of(candidates | std::views::take(most_patches_for_a_change), is_added);
}

// An interception shows that a change would help, and not that any text does. So it is the second
// choice, and a command gets none beside a patch.
void Attempts::attempt(const Settings& settings, const Fix& fix) {
  if (try_patches(wish_for(fix), fix)) return;
  if (loop_.run_whole && has_whole_cure()) return;
  trials_.cures(settings) ? add(fix, settings) : note_failure(settings);
}

void Attempts::add(const Fix& fix, const Settings& settings) {
  Fix whole = verified(fix, settings, evidence_, trials_);
  const auto is_same = [&](const Fix& other) {
    return settings.patch != 0 && std::tie(other.patch, other.command, other.pytorch) ==
                                      std::tie(whole.patch, whole.command, whole.pytorch);
  };
  if (std::ranges::any_of(tried_.fixes, is_same)) return;
  if (const auto share = whole.multiply_add_share;
      share && (fix.kind == "fp32_modules" || (fix.kind == "fp32_lines" && *share >= 0.001))) {
    whole.change +=
        fmt::format(" (which moves {:.3g}% of the multiply-adds to fp32)", 100 * *share);
  }
  if (loop_.watch_options.names_models) {
    for (std::string& path : whole.modules) {
      const std::size_t dot = path.find('.');
      path = dot == std::string::npos ? "" : path.substr(dot + 1);
    }
  }
  on_fix_(tried_.fixes.emplace_back(std::move(whole)));
}

void Attempts::note_failure(const Settings& settings) {
  const std::optional<Outcome> outcome = trials_.outcome(settings);
  if (!outcome) return;
  const Trial& trial = *trials_.whole(settings);
  std::string reason(name_of(*outcome));
  if (trial.fault) {
    reason = fmt::format("{} of {}", name_of(trial.fault->kind), op_and_line(trial.fault->site));
  } else if (const auto& error = trial.trace.error) {
    reason = error->substr(0, error->find('\n'));
  } else if (outcome == Outcome::healthy && !trial.findings.empty()) {
    reason = "it leaves " + rule_that_allows(trial.findings[0]);
  }
  in_vain(fmt::format("{} ({})", trials_.describe(settings), reason));
}

}  // namespace amp_regress
