#pragma once

namespace amp_regress {

/// While it lives, a CPU tensor reuses the memory of a freed one of its size, and large ones get
/// huge pages. What lies unused is given back before it adds much to the peak.
class TensorMemory {
 public:
  TensorMemory();
  ~TensorMemory();
  TensorMemory(const TensorMemory&) = delete;
  TensorMemory& operator=(const TensorMemory&) = delete;
};

}  // namespace amp_regress
