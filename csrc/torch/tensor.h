// The little that the binding needs of torch, through its stable ABI.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "common/types.h"

namespace tbegen {

using torch::stable::Tensor;
using Shape = std::vector<int64_t>;

struct Device {
  int32_t type;
  int32_t index;

  bool is_cpu() const { return type == aoti_torch_device_type_cpu(); }
  bool operator==(Device other) const { return type == other.type && index == other.index; }
};

Device device_of(const Tensor&);
Dtype dtype_of(const Tensor&);
bool has_shape(const Tensor&, const Shape&);

// False if the storage was shrunk or freed under the tensor.
bool storage_covers(const Tensor&);
// False for some tensors from torch.frombuffer.
bool is_aligned(const Tensor&);

Tensor allocate(const Shape&, Dtype, Device);
Tensor contiguous_copy(const Tensor&);

// For messages.
const char* name_of(Dtype);
std::string name_of(Device);
std::string name_of(const Shape&);
std::string summary_of(const Tensor&);

}  // namespace tbegen
