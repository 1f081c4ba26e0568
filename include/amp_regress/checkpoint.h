// save_checkpoint and load_checkpoint: a model, its optimiser and its scaler in one file.
#pragma once

#include "harness/io/input_error.h"
#include "harness/training/loop_checkpoint.h"
