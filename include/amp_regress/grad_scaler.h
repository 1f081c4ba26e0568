// GradScaler: PyTorch's dynamic loss scaler, for a LibTorch training loop.
#pragma once

#include "harness/training/grad_scaler.h"
