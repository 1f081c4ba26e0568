// explain.json
#include "harness/diagnosis/explanation.h"
#include "harness/diagnosis/judgement.h"
#include "harness/io/json_writer.h"

namespace amp_regress {
namespace {

constexpr int format_version = 1;

Json text_or_null(std::string_view text) { return text.empty() ? Json() : Json(text); }

Json json_of(const SourceLine& source) {
  if (source.file.empty()) return {{"file", nullptr}, {"line", nullptr}, {"code", nullptr}};
  return {{"file", source.file}, {"line", source.line}, {"code", source_reader().text_of(source)}};
}

Json json_of(const CallSite& code) {
  Json object = json_of(code.source);
  object["called_from"] = code.caller.file.empty() ? Json() : json_of(code.caller);
  return object;
}

Json json_of(const Site& site) {
  Json object{{"step", site.step},
              {"phase", name_of(site.phase)},
              {"module", site.module},
              {"op", text_or_null(site.op)},
              {"node", text_or_null(site.node)},
              {"model", text_or_null(site.model)},
              {"rank", site.rank.value_or(0)}};
  object.update(json_of(site.code));
  return object;
}

Json json_of(const RaisedError& error) {
  Json object{{"type", text_or_null(error.type)}, {"text", error.text}};
  object.update(json_of(error.code));
  return object;
}

Json json_of(const TensorFacts& tensor) {
  return {{"name", tensor.name},
          {"dtype", tensor.dtype},
          {"shape", tensor.shape},
          {"lowest", tensor.range.lowest},
          {"highest", tensor.range.highest},
          {"nans", tensor.range.nans},
          {"infinities", tensor.range.nonfinite() - tensor.range.nans}};
}

Json json_of(const Margin& margin) {
  Json object = json_of(margin.site);
  object.update({{"dtype", margin.dtype},
                 {"largest", json_number(margin.largest)},
                 {"bits", json_number(margin.bits)}});
  return object;
}

Json json_of(const Period& period) {
  const auto bits = [](double value) { return value == ample_bits ? Json() : json_number(value); };
  return {{"first_step", period.first_step},
          {"steps", period.steps},
          {"forward_bits", bits(period.forward_bits)},
          {"backward_bits", bits(period.backward_bits)}};
}

Json json_of(const Effect& effect) {
  return {{"on", name_of(effect.on)},
          {"error", json_number(effect.error)},
          {"without", json_number(effect.without)},
          {"is_estimate", effect.is_estimate}};
}

Json json_of(const Measured& measured) {
  Json modules = Json::object();
  for (const ModuleError& row : measured.modules) modules[row.module] = row.gradient_error;
  return {{"gradient_error", json_or_null(measured.gradient_error)},
          {"output_error", json_or_null(measured.output_error)},
          {"modules", modules}};
}

Json json_of(const Finding& finding) {
  Json object{{"kind", name_of(finding.kind)}};
  object.update(json_of(finding.site));
  object.update({{"text", finding.text},
                 {"size", json_number(finding.size)},
                 {"effect", json_of(finding.effect)},
                 {"modules", finding.modules},
                 {"cause", name_of(finding.cause)},
                 {"advice", advice_on(finding)}});
  return object;
}

Json json_of(const LossComparison& losses) {
  return {{"final", json_number(losses.value)},
          {"control", json_number(losses.reference)},
          {"allowed_gap", json_number(losses.allowed_gap)},
          {"sound_runs", losses.sound_runs}};
}

Json json_of(const Fix& fix);

template <typename T>
Json array_of(const std::vector<T>& values) {
  Json array = Json::array();
  for (const T& value : values) array.push_back(json_of(value));
  return array;
}

Json json_of(const Fix& fix) {
  return {{"change", fix.change},
          {"outcome", name_of(Outcome::healthy)},
          {"kind", fix.kind},
          {"remedy", text_or_null(fix.remedy)},
          {"patch", text_or_null(fix.patch)},
          {"command", text_or_null(fix.command)},
          {"pytorch", fix.pytorch},
          {"is_intercepted", fix.is_intercepted},
          {"verified_steps", fix.verified_steps},
          {"result", text_or_null(fix.result)},
          {"error_before", json_or_null(fix.error_before)},
          {"error_after", json_or_null(fix.error_after)},
          {"remaining", array_of(fix.remaining)},
          {"file", text_or_null(fix.file)},
          {"line", fix.line == 0 ? Json() : Json(fix.line)},
          {"modules", fix.modules},
          {"multiply_add_share", json_or_null(fix.multiply_add_share)},
          {"loss_scales", fix.loss_scales}};
}

Json json_of(const Fault& fault) {
  Json object = json_of(fault.site);
  object.update({{"kind", name_of(fault.kind)},
                 {"inputs", array_of(fault.inputs)},
                 {"result", fault.site.op.empty() ? Json() : json_of(fault.result)},
                 {"limit", fault.site.op.empty() ? Json() : Json(fault.limit)},
                 {"reference", fault.reference ? json_number(*fault.reference) : Json()},
                 {"loss_scale", json_number(fault.loss_scale)},
                 {"share", fault.share == 0 ? Json() : json_number(fault.share)},
                 {"swallowed_by", fault.swallowed_by ? json_of(*fault.swallowed_by) : Json()},
                 {"showed_at", fault.showed_at ? json_of(*fault.showed_at) : Json()}});
  return object;
}

}  // namespace

std::string explanation_json(const Explanation& explanation) {
  const Headroom& headroom = explanation.headroom;
  const bool has_cause = explanation.cause != Cause::none;
  const Judgement judgement = judge(explanation);
  Json document = json_document("explanation", format_version);
  document.update(
      {{"id", explanation.id},
       {"gpu", explanation.gpu},
       {"emulated", explanation.emulated},
       {"ok", judgement.status == ExitStatus::healthy},
       {"status", static_cast<int>(judgement.status)},
       {"headline", judgement.headline},
       {"outcome", judgement.outcome ? Json(name_of(*judgement.outcome)) : Json()},
       {"steps", explanation.steps},
       {"first_fault", explanation.first_fault ? json_of(*explanation.first_fault) : Json()},
       {"allowed", explanation.allowed ? json_of(*explanation.allowed) : Json()},
       {"findings", array_of(explanation.findings)},
       {"allowed_findings", array_of(explanation.allowed_findings)},
       {"measured", json_of(explanation.measured)},
       {"losses", explanation.losses ? json_of(*explanation.losses) : Json()},
       {"error", explanation.error ? json_of(*explanation.error) : Json()},
       {"cause", has_cause ? Json(name_of(explanation.cause)) : Json()},
       {"reason", has_cause ? Json(explanation.reason) : Json()},
       {"fixes", array_of(explanation.fixes)},
       {"upstream", explanation.upstream ? json_of(*explanation.upstream) : Json()},
       {"tried_in_vain", explanation.tried_in_vain},
       {"headroom",
        {{"closest", array_of(headroom.closest)},
         {"underflow_share", json_or_null(headroom.underflow_share)},
         {"periods", array_of(headroom.periods)}}},
       {"unemulated_ops", explanation.unemulated_ops},
       {"unseen", json_or_null(explanation.unseen)},
       {"not_checked", all_not_checked(explanation)},
       {"reproduced", json_or_null(explanation.reproduced)},
       {"interrupted", explanation.interrupted},
       {"notes", explanation.notes},
       {"seconds_to_locate", explanation.seconds_to_locate},
       {"seconds", explanation.seconds}});
  return diffable_text(document);
}

}  // namespace amp_regress
