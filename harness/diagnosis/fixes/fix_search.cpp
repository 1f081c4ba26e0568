#include "harness/diagnosis/fixes/fix_search.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <iterator>
#include <set>
#include <utility>

#include "harness/diagnosis/fixes/bf16_modules.h"
#include "harness/diagnosis/fixes/fix_lines.h"
#include "harness/diagnosis/fixes/line_search.h"
#include "harness/diagnosis/fixes/module_search.h"

namespace amp_regress {
namespace {

// Fixed scales are tried at the powers of four from 1 to 2^24.
constexpr int highest_rung = 12;

bool is_among(Cause cause, std::initializer_list<Cause> causes) {
  return std::ranges::count(causes, cause) != 0;
}

class FixSearch {
 public:
  FixSearch(Trials& trials, Cause cause, const OnFix& on_fix)
      : trials_(trials), own_(trials.loop().settings), cause_(cause), on_fix_(on_fix) {}

  [[nodiscard]] const FixesTried& tried() const { return tried_; }

  void try_dynamic_scaler() {
    const bool was_twice = cause_ == Cause::scaled_twice;
    if (own_.scaler == Scaler::dynamic || (own_.precision != Precision::fp16 && !was_twice)) return;
    attempt(with(own_.precision, Scaler::dynamic),
            {.kind = was_twice ? "single_scaler" : "dynamic_scaler",
             .change = was_twice ? "Scale the loss once, with one dynamic scaler"
                                 : "Use a dynamic loss scaler",
             .pytorch = scaler_lines});
  }

  // Overflow means too high, and any other failure too low, so each end can be bisected for.
  void try_fixed_scales() {
    if (own_.precision != Precision::fp16) return;
    std::set<double> cured;
    const auto outcome_at = [&](int rung) {
      Settings settings = with(own_.precision, Scaler::fixed);
      settings.loss_scale = std::ldexp(1, 2 * rung);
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
    add({.kind = "fixed_scale",
         .change = scales.size() == 1 ? fmt::format("Use a fixed loss scale of {}", scales[0])
                                      : fmt::format("Use a fixed loss scale from {} to {}",
                                                    scales.front(), scales.back()),
         .pytorch = fmt::format("(loss * {0}).backward()\n"
                                "for p in model.parameters(): p.grad /= {0}",
                                scales[(scales.size() - 1) / 2]),
         .loss_scales = scales});
  }

  void try_remedies() {
    for (const Remedy& remedy : trials_.loop().remedies) {
      if (!remedy.only_for.empty() && remedy.only_for != name_of(cause_)) continue;
      Settings settings = own_;
      settings.remedy = remedy.name;
      attempt(settings, {.kind = "remedy",
                         .change = remedy.change,
                         .pytorch = remedy.pytorch,
                         .remedy = remedy.name});
    }
  }

  void try_fp32_lines(const Finding& finding) {
    const std::string first = mark_of(finding).line;
    if (first.empty()) return;
    const std::vector<std::string> lines = lines_that_cure(first, trials_);
    if (lines.empty()) return in_vain("its line in fp32");

    std::vector<std::string> names;
    names.reserve(lines.size());
    for (const std::string& line : lines) names.push_back(line.substr(line.rfind('/') + 1));
    const std::size_t colon = lines[0].rfind(':');
    add({.kind = "fp32_lines",
         .change = fmt::format("Compute {} in fp32", fmt::join(names, " and ")),
         .pytorch = "with torch.autocast(\"cuda\", enabled=False):\n"
                    "    ...  # that code, with .float() on its inputs, and no 16-bit dtype",
         .file = lines[0].substr(0, colon),
         .line = std::stoi(lines[0].substr(colon + 1))});
  }

  void try_fp32_modules(const Evidence& evidence, const std::optional<Fault>& fault) {
    if (own_.precision == Precision::fp32) return;
    const ModuleChoice choice = modules_that_cure(evidence, fault, trials_);
    const std::vector<std::string>& modules = choice.paths;
    if (modules.empty()) return in_vain("modules in fp32");

    const auto share = multiply_add_share(modules, evidence, trials_);
    const bool is_whole_model =
        trials_.loop().watch_options.names_models && modules[0].find('.') == std::string::npos;
    if (is_whole_model && share == 1) return;  // That is no mixed precision any more.
    std::string names = fmt::to_string(fmt::join(modules, ", "));
    if (!choice.kind.empty()) {
      names = "every " + choice.kind;
    } else if (modules.size() > 3) {
      names = fmt::format("{} modules, from {} to {},", modules.size(), modules.front(),
                          modules.back());
    }
    add({.kind = "fp32_modules",
         .change = fmt::format(
             "Keep {} in fp32{}", names,
             share
                 ? fmt::format(" (which moves {:.3g}% of the multiply-adds to fp32)", 100 * *share)
                 : ""),
         .pytorch = lines_for_fp32(choice, trials_.loop()),
         .modules = modules,
         .multiply_add_share = share});
  }

  void try_bf16_modules(const Evidence& evidence, const std::optional<Fault>& fault) {
    if (own_.precision != Precision::fp8) return;
    std::optional<Fix> fix = fix_by_bf16_modules(evidence, fault, trials_);
    fix ? add(std::move(*fix)) : in_vain("some of the fp8 layers in bf16");
  }

  void try_other_format(const Evidence& evidence) {
    const TrainingLoop& loop = trials_.loop();
    if (own_.precision == Precision::fp8) {
      return attempt(
          with(Precision::bf16, Scaler::off),
          {.kind = "bf16",
           .change = "Use bf16 wherever fp8 is used now",
           .pytorch = "F.linear(x, weight, bias)  # under bf16 autocast, for each fp8 layer"});
    }
    const bool converts = loop.casts_by_hand && loop.has_16_bit_weights;
    if (own_.precision == Precision::fp16) {
      attempt(with(Precision::bf16, Scaler::off),
              {.kind = "bf16",
               .change = "Use bf16, without a loss scaler, wherever fp16 is used now",
               .pytorch = lines_for_format("bfloat16", loop,
                                           converts || !evidence.fp16_parameter.empty())});
    } else if (own_.precision == Precision::bf16) {
      attempt(with(Precision::fp16, Scaler::dynamic),
              {.kind = "fp16",
               .change = "Use fp16, which keeps three more bits, with a dynamic loss scaler",
               .pytorch = lines_for_format("float16", loop, converts) + '\n' + scaler_lines});
    }
  }

  // GPUs differ in how they sum. Among those with Tensor Cores, only in the last bits.
  void try_other_gpu() {
    if (own_.gpu.has_tensor_cores || own_.precision == Precision::fp32) return;
    Settings settings = own_;
    settings.gpu = emulated_gpu(profiles().front());
    attempt(settings,
            {.kind = "other_gpu",
             .change = fmt::format("Use a GPU with Tensor Cores (tried on an emulated {})",
                                   settings.gpu.profile->name)});
  }

  void try_fp32() {
    if (own_.precision == Precision::fp32) return;
    const bool is_tf32 = own_.precision == Precision::tf32;
    attempt(with(Precision::fp32, Scaler::off),
            {.kind = "fp32",
             .change = is_tf32 ? "Turn TF32 off"
                               : "Train in fp32, weights included, without a loss scaler",
             .pytorch = is_tf32 ? "torch.backends.cuda.matmul.allow_tf32 = False\n"
                                  "torch.backends.cudnn.allow_tf32 = False"
                                : "model.float()\nwith torch.autocast(\"cuda\", enabled=False): "
                                  "...\nloss.backward(); optimizer.step()"});
  }

 private:
  [[nodiscard]] Settings with(Precision precision, Scaler scaler) const {
    return {.gpu = own_.gpu, .precision = precision, .scaler = scaler};
  }

  void add(Fix fix) {
    if (!fix.change.empty()) fix.change[0] = static_cast<char>(std::toupper(fix.change[0]));
    fix.verified_steps = trials_.healthy_steps();
    on_fix_(tried_.fixes.emplace_back(std::move(fix)));
  }

  void in_vain(std::string what) { tried_.in_vain.push_back(std::move(what)); }

  void attempt(const Settings& settings, Fix fix) {
    const std::optional<Outcome> outcome = trials_.outcome(settings);
    if (!outcome) return;
    if (trials_.cures(settings)) return add(std::move(fix));
    in_vain(fmt::format("{} ({})", trials_.describe(settings),
                        outcome == Outcome::healthy ? "a finding remains" : name_of(*outcome)));
  }

  Trials& trials_;
  const Settings& own_;
  Cause cause_;
  const OnFix& on_fix_;
  FixesTried tried_;
};

// Where the finding is all that is wrong, the first cure ends the search: each try is a watched
// run.
void cure_finding(const Finding& finding, const Evidence& evidence, FixSearch& search) {
  const auto is_open = [&] { return search.tried().fixes.empty(); };
  const bool is_in_arithmetic = finding.kind != FindingKind::lost_gradients;
  const bool is_in_weights = finding.fault.has_value();
  if (finding.cause == Cause::scale_too_low) search.try_dynamic_scaler();
  if (is_open()) search.try_remedies();
  if (is_open() && is_in_arithmetic && !is_in_weights) search.try_fp32_lines(finding);
  if (is_open() && is_in_arithmetic && !is_in_weights && !finding.site.path().empty()) {
    search.try_fp32_modules(evidence, Fault{.site = finding.site});
  }
  if (is_open()) search.try_other_format(evidence);
  if (is_open()) search.try_fp32();
}

// A cure leaves no finding with this cause: saturating a cast may only turn its NaNs into clipping.
void cure_fp8(const Evidence& evidence, const Diagnosis& diagnosis, Trials& trials,
              FixSearch& search) {
  std::vector<Finding> findings{{.cause = diagnosis.cause}};
  std::ranges::copy_if(evidence.findings, std::back_inserter(findings),
                       [&](const Finding& finding) { return finding.cause != diagnosis.cause; });
  trials.watch_for_findings(findings);
  search.try_remedies();
  search.try_bf16_modules(evidence, diagnosis.fault);
  if (search.tried().fixes.empty()) search.try_other_format(evidence);
  if (search.tried().fixes.empty()) search.try_fp32();
}

}  // namespace

FixesTried search_for_fixes(const Evidence& evidence, const Diagnosis& diagnosis, Trials& trials,
                            const OnFix& on_fix) {
  using enum Cause;
  const Cause cause = diagnosis.cause;
  FixSearch search(trials, cause, on_fix);
  if (evidence.outcome == Outcome::healthy) trials.watch_for_faults();
  if (lies_in_fp8(cause)) {
    cure_fp8(evidence, diagnosis, trials, search);
    return search.tried();
  }
  const Finding* const finding =
      !evidence.nonfinite && !evidence.findings.empty() && evidence.findings[0].cause == cause
          ? evidence.findings.data()
          : nullptr;
  if (finding != nullptr) trials.watch_for_findings(evidence.findings);
  if (finding != nullptr && !diagnosis.fault) {
    cure_finding(*finding, evidence, search);
    return search.tried();
  }
  if (is_among(cause, {nonfinite_input, nonfinite_state, fails_in_fp32_too, compiled_code})) {
    search.try_remedies();
    return search.tried();
  }

  // Mending a mistake in the loop costs nothing, and precision has no part in it.
  const bool is_loop_mistake = is_among(
      cause, {scaled_twice, changed_while_scaled, unscaled_twice, fp16_parameters,
              advanced_on_skipped_step, scaler_state_lost, scaler_misused, gradients_not_cleared});
  const bool remedies_come_first =
      is_loop_mistake || is_among(cause, {overflow_hidden, poisoned_buffers});
  if (remedies_come_first) search.try_remedies();
  search.try_dynamic_scaler();
  if (is_among(cause, {scale_too_high, scale_too_low, overflow_hidden})) search.try_fixed_scales();
  if (finding != nullptr && !finding->fault) search.try_fp32_lines(*finding);
  // No module of the loop's own model can stand in for one of another.
  if (const auto& fault = diagnosis.fault; finding == nullptr && fault &&
                                           !fault->site.model.empty() &&
                                           !trials.loop().watch_options.names_models) {
    search.try_fp32_lines({.site = fault->site});
  }
  if (cause == lost_precision) search.try_bf16_modules(evidence, diagnosis.fault);
  if (!is_loop_mistake && (cause != exception || diagnosis.fault))
    search.try_fp32_modules(evidence, diagnosis.fault);
  if (!remedies_come_first) search.try_remedies();
  search.try_other_format(evidence);
  if (!is_loop_mistake) search.try_other_gpu();
  if (search.tried().fixes.empty() || trials.loop().settings.precision == Precision::tf32) {
    search.try_fp32();
  }
  return search.tried();
}

}  // namespace amp_regress
