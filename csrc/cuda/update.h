// Launches one optimizer step, in two parts so that the second can go to a side stream.
#pragma once

#include "cuda/launch.h"

namespace tbegen::cuda {

class UpdateLaunch {
 public:
  // Everything that reads the caller's tensors, on the context's stream. With `copy_gradient`,
  // the second part reads none of them.
  UpdateLaunch(Context, const Step&, bool copy_gradient);

  // The sort and the update.
  void finish(cudaStream_t) const;

 private:
  void gather_gradients(const Context&, const Step&, bool copy_gradient);
  std::vector<uint64_t> describe_tables(const Context&, const Step&);
  void allocate(const Context&);
  cudaError_t sort(void* scratch, size_t& scratch_bytes, cudaStream_t) const;

  const Kernels& kernels_;
  UpdateArgs args_{};
  StepState* state_ = nullptr;
  std::vector<uint32_t> grad_offsets_;  // by batch
  Keys unsorted_keys_{};
  Occurrence* unsorted_ = nullptr;
  Occurrence* sorted_ = nullptr;
  void* sort_scratch_ = nullptr;
  size_t sort_scratch_bytes_ = 0;
  int64_t update_blocks_ = 0;
};

}  // namespace tbegen::cuda
