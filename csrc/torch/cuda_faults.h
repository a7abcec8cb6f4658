// Carries faults from the kernels that met them to the caller, with no synchronisation until then.
#pragma once

#include <optional>

#include "cuda/launch.h"
#include "torch/tensor.h"

namespace tbegen::cuda {

class FaultLog {
 public:
  FaultLog(Device, cudaStream_t, std::vector<std::string> names);
  FaultLog(const FaultLog&) = delete;
  ~FaultLog();

  // Makes room to log these tables' refused rows. Later calls do nothing.
  void serve_tables(size_t count, cudaStream_t);

  FaultSink sink() const;

  bool has_fault() const { return *static_cast<volatile int*>(host_flag_); }

  // Throws a logged fault, if any, and forgets those of its kind: a bad batch, or else a refused
  // row. The device must be idle.
  void raise(cudaStream_t);

 private:
  const Device device_;
  const std::vector<std::string> names_;
  const Tensor faults_;
  std::optional<Tensor> refused_;
  int* const host_flag_;
};

}  // namespace tbegen::cuda
