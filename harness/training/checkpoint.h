#pragma once

#include <string>
#include <vector>

#include "harness/trace/checkpoint_file.h"
#include "harness/training/trainer.h"

namespace amp_regress {

/// The bytes of a checkpoint: a trainer's state, and the trace that led to it.
std::string save_checkpoint(State state, const Trace& trace);

/// Copies the checkpoint's tensors into `state`, and returns any warnings. A scaler whose state is
/// absent starts afresh; any other missing or misshapen tensor is an InputError. An fp32 tensor
/// also takes fp16 or bf16 values, which it holds exactly.
std::vector<std::string> restore_state(const State& state, const Checkpoint& checkpoint);

/// The same for all of a trainer.
std::vector<std::string> load_checkpoint(Trainer& trainer, const Checkpoint& checkpoint);

}  // namespace amp_regress
