// Emulation: CPU tensors that compute as on a named GPU. Autocast and Tf32Scope work on a real GPU
// too.
#pragma once

#include "harness/device/autocast.h"
#include "harness/device/device_scope.h"
#include "harness/device/emulation.h"
