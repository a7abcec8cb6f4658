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

  // Reads the hyperparameters and scales and advances the steps, on the context's stream, after
  // `Plan::list`. With `copy_gradient`, `finish` reads none of the caller's tensors.
  void begin(const Context&, const std::vector<Table>&, const Step&, const uint8_t* frozen,
             bool copy_gradient);

  // Changes the rows, after `begin` and `Plan::sort`.
  void finish(cudaStream_t) const;

  // In place of `finish`: writes the norm of each table's gradient, on the context's stream.
  void measure(const Context&, double order, float* result) const;

 private:
  void gather_gradients(const Context&, const Step&, bool copy_gradient);
  void find_alignment(const Context&, const std::vector<Table>&, const Step&);

  const Kernels& kernels_;
  Plan plan_;
  UpdateArgs args_{};
  const int table_count_;
  void* steps_ = nullptr;
  int64_t blocks_;
};

}  // namespace tbegen::cuda
