#include "harness/training/checkpoint.h"

#include <ATen/ATen.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <optional>
#include <set>

#include "harness/io/input_error.h"
#include "harness/training/tensor_summary.h"

namespace amp_regress {
namespace {

const std::map<at::ScalarType, std::string> dtype_names{
    {at::kBool, "BOOL"}, {at::kByte, "U8"},   {at::kChar, "I8"},       {at::kShort, "I16"},
    {at::kInt, "I32"},   {at::kLong, "I64"},  {at::kBFloat16, "BF16"}, {at::kHalf, "F16"},
    {at::kFloat, "F32"}, {at::kDouble, "F64"}};

const std::string& dtype_name(const at::Tensor& tensor) {
  const auto found = dtype_names.find(tensor.scalar_type());
  TORCH_CHECK(found != dtype_names.end(), "a checkpoint cannot hold ", tensor.scalar_type());
  return found->second;
}

// "scaler" for "scaler.scale"; empty for a tensor that belongs to no scaler.
std::string scaler_owning(const std::string& name) {
  const std::string owner = name.substr(0, name.find('.'));
  return owner.ends_with("scaler") ? owner : "";
}

template <typename Tensors>
std::set<std::string> scalers_in(const Tensors& tensors) {
  std::set<std::string> scalers;
  for (const auto& [name, tensor] : tensors) scalers.insert(scaler_owning(name));
  scalers.insert("");
  return scalers;
}

// The type to read `stored` in: `tensor`'s own, or one that it holds exactly. Else empty.
std::optional<at::ScalarType> readable_type(const StoredTensor& stored, const at::Tensor& tensor) {
  if (stored.dtype == dtype_name(tensor)) return tensor.scalar_type();
  for (const at::ScalarType narrow : {at::kHalf, at::kBFloat16}) {
    if (tensor.scalar_type() == at::kFloat && stored.dtype == dtype_names.at(narrow)) return narrow;
  }
  return std::nullopt;
}

// Throws unless the checkpoint has values for `tensor`.
at::ScalarType stored_type(const at::Tensor& tensor, const std::string& name,
                           const Checkpoint& checkpoint) {
  const auto found = checkpoint.tensors.find(name);
  if (found == checkpoint.tensors.end()) {
    throw InputError(fmt::format("{}: {} is missing", checkpoint.file, name));
  }
  const StoredTensor& stored = found->second;
  const auto type = readable_type(stored, tensor);
  if (!type || stored.shape != tensor.sizes().vec()) {
    throw InputError(fmt::format("{}: {} is {} [{}], but this run's is {} [{}]", checkpoint.file,
                                 name, stored.dtype, fmt::join(stored.shape, ", "),
                                 dtype_name(tensor), fmt::join(tensor.sizes().vec(), ", ")));
  }
  return *type;
}

void restore(const at::Tensor& tensor, const std::string& name, const Checkpoint& checkpoint) {
  const StoredTensor& stored = checkpoint.tensors.at(name);
  const at::Tensor host = at::empty(stored.shape, stored_type(tensor, name, checkpoint));
  std::ranges::copy(stored.bytes, static_cast<char*>(host.mutable_data_ptr()));
  tensor.copy_(host);
}

}  // namespace

std::string save_checkpoint(State state, const Trace& trace) {
  const PlainOps plain;
  std::map<std::string, StoredTensor> tensors;
  for (auto& [name, tensor] : state) {
    tensor = tensor.cpu().contiguous();
    tensors[name] = {
        .dtype = dtype_name(tensor), .shape = tensor.sizes().vec(), .bytes = bytes_of(tensor)};
  }
  return checkpoint_bytes(trace, std::move(tensors));
}

std::vector<std::string> restore_state(const State& state, const Checkpoint& checkpoint) {
  const PlainOps plain;
  const std::set<std::string> wanted = scalers_in(state);
  const std::set<std::string> stored = scalers_in(checkpoint.tensors);
  for (const auto& [name, tensor] : checkpoint.tensors) {
    if (state.contains(name) || !wanted.contains(scaler_owning(name))) continue;
    throw InputError(
        fmt::format("{}: holds {}, which this run has no place for", checkpoint.file, name));
  }
  for (const auto& [name, tensor] : state) {  // A misfit is found before anything is changed.
    if (!stored.contains(scaler_owning(name))) continue;
    stored_type(tensor, name, checkpoint);
  }
  for (const auto& [name, tensor] : state) {
    if (stored.contains(scaler_owning(name))) restore(tensor, name, checkpoint);
  }

  std::vector<std::string> warnings;
  for (const std::string& scaler : wanted) {
    if (stored.contains(scaler)) continue;
    warnings.push_back(fmt::format("{} has no {} state, so the dynamic scaler starts afresh",
                                   checkpoint.file, scaler));
  }
  for (const std::string& scaler : stored) {
    if (wanted.contains(scaler)) continue;
    warnings.push_back(
        fmt::format("{} has {} state, which this run does not use", checkpoint.file, scaler));
  }
  return warnings;
}

std::vector<std::string> load_checkpoint(Trainer& trainer, const Checkpoint& checkpoint) {
  std::vector<std::string> warnings = restore_state(trainer.state(), checkpoint);
  trainer.adopt_state();
  return warnings;
}

}  // namespace amp_regress
