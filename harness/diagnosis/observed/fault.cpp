#include "harness/diagnosis/observed/fault.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

namespace amp_regress {
namespace {

constexpr std::size_t inputs_shown = 4;

std::string line_of(const TensorFacts& tensor) {
  const ValueRange& range = tensor.range;
  if (range.count == 0) return "";  // A finding rests on a sample, and knows no range.
  std::vector<std::string> parts;
  if (range.is_rough) {
    return fmt::format("  {:<12} {} [{}]: holds {}\n", tensor.name, tensor.dtype,
                       fmt::join(tensor.shape, ", "), range.nans > 0 ? "NaN" : "infinities");
  }
  if (range.nonfinite() < range.count) {
    parts.push_back(range.count == 1
                        ? fmt::format("{:.5g}", range.lowest)
                        : fmt::format("{:.5g} to {:.5g}", range.lowest, range.highest));
  }
  if (range.nans > 0) parts.push_back(fmt::format("{} NaN", range.nans));
  if (range.nonfinite() > range.nans) {
    parts.push_back(fmt::format("{} infinite", range.nonfinite() - range.nans));
  }
  return fmt::format("  {:<12} {} [{}]: {}\n", tensor.name, tensor.dtype,
                     fmt::join(tensor.shape, ", "), fmt::join(parts, ", "));
}

std::string verdict_on(const Fault& fault) {
  const std::string& dtype = fault.result.dtype;
  const double reference = fault.reference.value_or(0);
  switch (fault.kind) {
    case FaultKind::came_in:
      return "The value was not finite before this op.";
    case FaultKind::undefined:
      return "On these inputs, the op has no finite result in fp32 either.";
    case FaultKind::out_of_order:
      return fmt::format("It changed gradients that still carried a loss scale of {:g}.",
                         fault.loss_scale);
    case FaultKind::flushed_to_zero:
      return fmt::format(
          "{:.0f}% became zero. In fp32 they reach {:.3g}, and fp16 holds nothing below 6e-08.",
          100 * fault.share, reference);
    case FaultKind::update_lost:
      return fmt::format(
          "{:.0f}% of the updates to {} weights were lost. In fp32 they move by up to {:.3g}.",
          100 * fault.share, dtype, reference);
    case FaultKind::rounding:
      return fmt::format("The gradients are {:.0f}% off, and its rounding is the largest part.",
                         100 * fault.share);
    default:
      break;
  }
  std::string text = fmt::format("The largest {} value is {:.5g}.", dtype, fault.limit);
  if (fault.reference) {
    text += fmt::format(" In {}, the op gives {:.5g}.", dtype.ends_with("16") ? "fp32" : "fp64",
                        std::isnan(reference) ? std::abs(reference) : reference);
  }
  if (fault.site.phase == Phase::backward) {
    text += fmt::format(" The loss scale is {:g}.", fault.loss_scale);
  }
  return text;
}

std::string what_happened(const Fault& fault) {
  const std::string& dtype = fault.result.dtype;
  const bool is_gradient = fault.site.phase == Phase::backward;
  const char* const value = is_gradient ? "a gradient" : "a result";
  const bool is_state =
      !fault.inputs.empty() && fault.inputs[0].name.find('.') != std::string::npos;
  switch (fault.kind) {
    case FaultKind::overflow:
      return fmt::format("{} overflows {}", fault.site.op == "aten::_to_copy" ? "a cast" : value,
                         dtype);
    case FaultKind::running_sum:
      return fmt::format("a running sum overflows {}", dtype);
    case FaultKind::undefined:
      return fmt::format("{} is {}", value, fault.result.range.nans > 0 ? "NaN" : "infinite");
    case FaultKind::mask_overflow:
      return fmt::format("a mask value is too large for {}", dtype);
    case FaultKind::came_in:
      // Only the model's state has a name that the user knows. An argument's is such as "self".
      return fmt::format("{} is not finite to begin with",
                         is_state ? fault.inputs[0].name : "an input");
    case FaultKind::flushed_to_zero:
      return "gradients underflow to zero";
    case FaultKind::update_lost:
      return fmt::format("weight updates are lost to {} rounding", dtype);
    case FaultKind::out_of_order:
      return "gradients are changed while they are still scaled";
    default:
      return fmt::format("{} keeps too few digits", dtype);
  }
}

// A Sequential's modules have bare numbers for names.
std::string module_in_words(const Site& site) {
  const std::string path = site.path();
  return path.find_first_of("0123456789") == 0 ? "module " + path : path;
}

std::string short_name(const SourceLine& source) {
  return fmt::format("{}:{}", source.file.substr(source.file.rfind('/') + 1), source.line);
}

}  // namespace

std::string_view name_of(Phase phase) {
  return std::array{"forward", "backward", "update"}.at(static_cast<std::size_t>(phase));
}

std::string_view name_of(FaultKind kind) {
  return std::array{"overflow",        "running_sum", "undefined", "mask_overflow", "came_in",
                    "flushed_to_zero", "update_lost", "rounding",  "out_of_order"}
      .at(static_cast<std::size_t>(kind));
}

std::string describe(const Site& site) {
  std::string place = site.path();
  if (place.empty()) {
    place = site.code.source.file.empty() ? "outside any submodule" : describe(site.code.source);
  }
  return fmt::format("{}step {}, {}, {}, {}{}",
                     site.rank ? fmt::format("rank {}, ", *site.rank) : "", site.step,
                     name_of(site.phase), place, site.op.empty() ? "before any op" : site.op,
                     site.node.empty() ? "" : " in " + site.node);
}

std::string located(const Site& site, std::string_view what, std::string_view op) {
  const auto& [source, caller] = site.code;
  const std::string path = module_in_words(site);
  const std::string place = source.file.empty() ? path : describe(source);
  std::string text = fmt::format("{}{}{}\n", place, place.empty() ? "" : ": ", what);
  if (const std::string code = source.file.empty() ? "" : source_reader().text_of(source);
      !code.empty()) {
    text += "    " + code + '\n';
  }
  const std::string when = fmt::format("the {}{} of step {}{}", name_of(site.phase),
                                       site.phase == Phase::update ? "" : " pass", site.step,
                                       site.rank ? fmt::format(" on rank {}", *site.rank) : "");
  text += quoted({.caller = caller});
  if (site.op.empty()) return fmt::format("{}  Found ahead of {}.", text, when);
  return fmt::format("{}  The op is {}{}, in {}.", text, op,
                     path.empty() || path == place ? "" : " in " + path, when);
}

std::string summarize(const Fault& fault) {
  const SourceLine& source = fault.site.code.source;
  std::string text = located(fault.site, what_happened(fault), fault.site.op) + '\n';
  if (fault.kind == FaultKind::undefined && !fault.inputs.empty()) {
    text += line_of(fault.inputs.back());
  }
  if (!fault.site.op.empty()) text += fmt::format("  {}\n", verdict_on(fault));
  if (fault.swallowed_by) {
    text += fmt::format("  A later {} hides this from the loss. If it is harmless, allow \"{}\".\n",
                        fault.swallowed_by->op,
                        source.file.empty() ? fault.site.op : short_name(source));
  }
  return text;
}

std::string describe(const Fault& fault) {
  std::string text = describe(fault.site) + '\n' + quoted(fault.site.code);
  const std::span inputs(fault.inputs);
  for (const TensorFacts& input : inputs.first(std::min(inputs_shown, inputs.size()))) {
    text += line_of(input);
  }
  if (inputs.size() > inputs_shown) {
    text += fmt::format("  and {} more inputs\n", inputs.size() - inputs_shown);
  }
  if (fault.result.range.count > 0) text += line_of(fault.result);
  if (!fault.site.op.empty()) text += "  " + verdict_on(fault) + '\n';
  if (fault.showed_at) text += fmt::format("  The harm shows at {}.\n", describe(*fault.showed_at));
  if (fault.swallowed_by) {
    text += fmt::format("  It is made finite again at {}.\n", describe(*fault.swallowed_by));
  }
  return text;
}

}  // namespace amp_regress
