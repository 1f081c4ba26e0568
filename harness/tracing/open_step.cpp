#include "harness/tracing/open_step.h"

#include <algorithm>

#include "harness/tracing/tensor_sketch.h"

namespace amp_regress {

int OpenStep::add(Probe probe, const at::Tensor& real, const at::Tensor& twin, double factor) {
  using enum ProbeKind;
  const ProbeKind kind = probe.kind;
  const bool is_flat = kind == loss || kind == gradient || kind == optimizer_state;
  probe.sketch.width = is_flat ? 0 : row_width_of(real);
  if (!is_flat) probe.turn = turns_[identity_of(probe)]++;
  const auto [entry, is_new] = numbers_.try_emplace(identity_of(probe), step_.probes.size());
  if (is_new) step_.probes.push_back(probe);
  Probe& known = step_.probes[entry->second];
  Sketch sketch = sketch_of(real, twin,
                            {.width = probe.sketch.width,
                             .first_row = is_flat ? 0 : known.sketch.count / probe.sketch.width,
                             .has_masks = !is_flat && kind != backward_op,
                             .is_result = kind == output && probe.is_outermost,
                             .in_full = kind != forward_op && kind != backward_op});
  sketch.scale(factor);
  known.sketch.add(sketch);
  known.lapses = std::max(known.lapses, probe.lapses);
  known.mask_error = std::max(known.mask_error, probe.mask_error);
  return entry->second;
}

ProbeSite OpenStep::site_at(const SourceLine& source) {
  if (source.file.empty()) return {};
  const auto [entry, is_new] = lines_.try_emplace({source.file.data(), source.line});
  if (is_new) {
    const std::string place = describe(source);
    entry->second = {.file = lasting_text(place.substr(0, place.rfind(':'))),
                     .line = std::max(0, source.line),
                     .code = lasting_text(source_reader().text_of(source))};
  }
  return entry->second;
}

TracedStep OpenStep::close() {
  numbers_.clear();
  turns_.clear();
  return std::exchange(step_, {});
}

}  // namespace amp_regress
