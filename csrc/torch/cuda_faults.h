// Carries bad input from the kernels that met it to the caller, with no synchronisation until then.
#pragma once

#include "cuda/launch.h"
#include "torch/tensor.h"

namespace tbegen::cuda {

class FaultLog {
 public:
  FaultLog(Device, cudaStream_t, std::vector<std::string> names);
  FaultLog(const FaultLog&) = delete;
  ~FaultLog();

  FaultSink sink() const { return {static_cast<Faults*>(faults_.data_ptr()), host_flag_, nullptr}; }

  bool has_fault() const { return *static_cast<volatile int*>(host_flag_); }

  // Throws the logged fault, if any, and forgets it. The device must be idle.
  void raise(cudaStream_t);

 private:
  void clear(cudaStream_t);

  const std::vector<std::string> names_;
  const Tensor faults_;
  int* const host_flag_;
};

}  // namespace tbegen::cuda
