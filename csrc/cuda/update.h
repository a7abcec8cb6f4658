// One optimizer step's launches, in parts that may go to different streams and different calls.
#pragma once

#include "cuda/plan.h"

namespace tbegen::cuda {

class UpdateLaunch {
 public:
  // Needs only the batches' ids.
  UpdateLaunch(const Context&, const std::vector<BatchArgs>& batches);

  // Lays out all the scratch memory, the plan's too.
  void place(Carver&);

  const Plan& plan() const { return plan_; }

  // Reads the hyperparameters and advances the step, on the context's stream, after `Plan::list`.
  // With `copy_gradient`, `finish` reads none of the caller's tensors.
  void begin(const Context&, const Step&, const uint8_t* frozen, bool copy_gradient);

  // Changes the rows, after `begin` and `Plan::sort`.
  void finish(cudaStream_t) const;

 private:
  void gather_gradients(const Context&, const Step&, bool copy_gradient);

  const Kernels& kernels_;
  Plan plan_;
  UpdateArgs args_{};
  void* scalars_ = nullptr;
  int64_t blocks_;
};

}  // namespace tbegen::cuda
