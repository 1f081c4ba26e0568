#include "harness/diagnosis/findings/finding.h"

#include <fmt/format.h>

#include <array>
#include <cctype>
#include <map>

#include "harness/io/program_name.h"

namespace amp_regress {
namespace {

std::string file_and_line(const SourceLine& source) {
  return fmt::format("{}:{}", source.file.substr(source.file.rfind('/') + 1), source.line);
}

std::string effect_in_words(const Effect& effect) {
  const std::string error =
      effect.on == EffectOn::choices
          ? fmt::format("{} of {} differ from fp32's", percent(effect.error), effect.subject)
          : fmt::format("{} are {} off", effect.subject, percent(effect.error));
  std::string text =
      fmt::format("{}; {}, {}{}.", error, effect.cure, effect.is_estimate ? "an estimated " : "",
                  effect.without < 1e-5 ? "0%" : percent(effect.without));
  text[0] = static_cast<char>(std::toupper(text[0]));
  return text;
}

}  // namespace

std::string_view name_of(EffectOn on) {
  return std::array{"gradients", "state", "choices", "outputs"}.at(static_cast<std::size_t>(on));
}

EffectOn made_in(Phase phase) {
  if (phase == Phase::update) return EffectOn::state;
  return phase == Phase::backward ? EffectOn::gradients : EffectOn::outputs;
}

std::string_view name_of(FindingKind kind) {
  return std::array{"lost_gradients", "lost_updates",  "flushed_values", "clipped_values",
                    "merged_values",  "disagreement",  "cancellation",   "long_sums",
                    "lost_constants", "rounding_error"}
      .at(static_cast<std::size_t>(kind));
}

// C++ has no lines, so there the op has to tell.
std::string identity_of(const Finding& finding) {
  const SourceLine& source = finding.site.code.source;
  return fmt::format(
      "{} {} {}", name_of(finding.kind), name_of(finding.cause),
      source.file.empty() ? finding.site.op : fmt::format("{}:{}", source.file, source.line));
}

std::string_view advice_on(const Finding& finding) {
  switch (finding.cause) {
    case Cause::autocast_cache:
      return "Pass cache_enabled=False to autocast, or leave autocast after each forward pass.";
    case Cause::unscaled_twice:
      return "Unscale once, and give scaler.unscale_ and scaler.step the same optimiser.";
    case Cause::changed_while_scaled:
      return "Call scaler.unscale_(optimizer) ahead of the clipping.";
    case Cause::gradients_not_cleared:
      return "Call optimizer.zero_grad() in every step, also after a skipped one.";
    case Cause::fp8_stale_scale:
      return "Take the fp8 scale from the tensor that is being cast, or keep this layer in bf16.";
    case Cause::fp8_fast_accumulation:
      return "Pass use_fast_accum=False to this product.";
    default:
      break;
  }
  return std::array{
      "Scale the loss with a GradScaler, or use bf16.",
      "Keep this state in fp32, or round its updates stochastically or with Kahan summation.",
      "Give each row or block an fp8 scale of its own, or keep this layer in bf16.",
      "Take the fp8 scale from the tensor that is being cast, or keep this layer in bf16.",
      "Keep positions, timesteps and coordinates in fp32, or as integers, until they are embedded.",
      "Compute both sides in the same precision, best in fp32.",
      "Compute this in fp32, with autocast off, up to the op that needs the lost digits.",
      "Keep the running sum in fp32, and cast it once it is complete.",
      "Apply the constant in fp32, or choose one that this format can hold.",
      "Compute this in fp32, with autocast and TF32 off."}
      .at(static_cast<std::size_t>(finding.kind));
}

std::string rule_that_allows(const Finding& finding) {
  const Site& site = finding.site;
  return fmt::format("{} {}", name_of(finding.kind),
                     site.code.source.file.empty() ? site.op : file_and_line(site.code.source));
}

std::string describe(const Finding& finding) {
  // What follows a colon is the reason, which gets a line of its own.
  const std::size_t colon = finding.text.find(": ");
  std::string text =
      located(finding.site, finding.text.substr(0, colon), op_in_words(finding.site));
  if (const std::size_t others = finding.modules.size(); others > 1) {
    text +=
        fmt::format(" The same happens in {} other module{}.", others - 1, others == 2 ? "" : "s");
  }
  if (colon != std::string::npos) {
    std::string reason = finding.text.substr(colon + 2);
    reason[0] = static_cast<char>(std::toupper(reason[0]));
    text += fmt::format("\n  {}.", reason);
  }
  text += "\n  " + effect_in_words(finding.effect);
  return text + fmt::format("\n  {}\n  Read more: {} help {}\n", advice_on(finding), program_name(),
                            name_of(finding.kind));
}

std::string describe(const std::vector<Finding>& findings) {
  constexpr std::size_t findings_shown = 3;
  if (findings.empty()) return "";
  std::string text;
  for (std::size_t i = 0; i < findings.size() && i < findings_shown; ++i) {
    text += describe(findings[i]) + '\n';
  }
  if (findings.size() > findings_shown) {
    text += fmt::format("... and {} more; -v or details() shows them all.\n",
                        findings.size() - findings_shown);
  }
  return text + fmt::format("If a finding is harmless, allow it with a rule such as \"{}\".\n",
                            rule_that_allows(findings[0]));
}

std::string percent(double share) {
  return share >= 0.1 ? fmt::format("{:.0f}%", 100 * share) : fmt::format("{:.2g}%", 100 * share);
}

std::string op_in_words(const Site& site) {
  static const std::map<std::string_view, std::string_view> nouns{
      {"add", "sum"},           {"sub", "subtraction"},
      {"rsub", "subtraction"},  {"mul", "product"},
      {"div", "division"},      {"pow", "power"},
      {"exp", "exponential"},   {"log", "logarithm"},
      {"sqrt", "square root"},  {"sin", "sine"},
      {"cos", "cosine"},        {"to_copy", "cast"},
      {"var", "variance"},      {"eq", "comparison"},
      {"ne", "comparison"},     {"native_layer_norm", "layer norm"},
      {"mm", "matrix product"}, {"grid_sampler_2d", "`grid_sample`"}};
  std::string_view name = std::string_view(site.op).substr(site.op.rfind(':') + 1);
  if (name.starts_with("the ")) return std::string(name);
  if (name.starts_with("_foreach")) name.remove_prefix(std::size("_foreach") - 1);
  if (name.starts_with('_')) name.remove_prefix(1);
  if (name.ends_with('_')) name.remove_suffix(1);
  const auto noun = nouns.find(name);
  return noun == nouns.end() ? fmt::format("the `{}`", name) : fmt::format("the {}", noun->second);
}

std::string op_and_line(const Site& site) {
  const SourceLine& source = site.code.source;
  return op_in_words(site) + (source.file.empty() ? "" : " at " + file_and_line(source));
}

}  // namespace amp_regress
