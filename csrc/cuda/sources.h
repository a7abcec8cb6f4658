// Where a step's kernels find its gradients. An occurrence's source is a 32-bit offset from one
// pointer.
#pragma once

#include "cuda/launch.h"

namespace tbegen::cuda {

class Sources {
 public:
  // Gradients are read in place if they are all within reach of the lowest. Otherwise, or with
  // `copy`, they are put side by side. A lone one always starts at 0, as its lookup's plan expects.
  Sources(const Library&, const std::vector<Batch>&, bool copy);

  // Of each batch's gradient, counted in numbers.
  const std::vector<uint32_t>& starts() const { return starts_; }

  // These return the pointers, after making any copies on the context's stream.
  const void* gradient(const Context&) const;
  const int32_t* winners(const Context&) const;  // null unless the pooling is max

 private:
  bool find_starts_in_place();
  template <class T>
  const T* side_by_side(const Context&, T* Batch::* array, size_t item) const;

  const std::vector<Batch>& batches_;
  const size_t item_;
  std::vector<uint32_t> starts_;
  int64_t total_ = 0;  // of the copies
  uintptr_t lowest_ = 0;
  bool is_in_place_;
};

}  // namespace tbegen::cuda
