// Host tensors that kernels can reach.
#pragma once

#include <memory>

#include "torch/tensor.h"

namespace tbegen::cache {

// Keeps a tensor's whole storage pinned and mapped. Views of one storage share the pinning.
class Pinned {
 public:
  // The device must be current.
  explicit Pinned(const Tensor&);

  char* on_device() const { return address_; }

 private:
  Tensor tensor_;
  std::shared_ptr<void> registration_;  // ends before the memory is freed
  char* address_ = nullptr;
};

}  // namespace tbegen::cache
