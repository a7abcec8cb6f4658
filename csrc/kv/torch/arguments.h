// Tensors as the plain memory that the stores work on.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <cstring>
#include <vector>

#include "cache/torch/ops.h"

namespace tbegen::kv {

using cache::Handles;
using cache::Ops;
using torch::stable::Tensor;
using Numbers = std::vector<int64_t>;

// A tensor's bytes, which must be at least those of `least` items.
template <class T>
struct Items {
  explicit Items(const Tensor& tensor, int64_t least = 0)
      : data(static_cast<T*>(tensor.data_ptr())),
        count(tensor.numel() * tensor.element_size() / sizeof(T)) {
    if (!tensor.is_cpu() || !tensor.is_contiguous() || count < least || least < 0) {
      refuse("a store needs a contiguous CPU tensor of ", least * sizeof(T), " bytes or more");
    }
  }

  T* const data;
  const int64_t count;
};

// A uint8 tensor that does not own its memory.
inline Tensor view_of(void* memory, int64_t bytes) {
  const int64_t stride = 1;
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(
      aoti_torch_create_tensor_from_blob(memory, 1, &bytes, &stride, 0, aoti_torch_dtype_uint8(),
                                         aoti_torch_device_type_cpu(), 0, &handle));
  return Tensor(handle);
}

// A uint8 tensor.
template <class T>
Tensor copy_of(const std::vector<T>& items) {
  const int64_t bytes = items.size() * sizeof(T), stride = 1;
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(1, &bytes, &stride, aoti_torch_dtype_uint8(),
                               aoti_torch_device_type_cpu(), 0, &handle) != AOTI_TORCH_SUCCESS) {
    throw std::bad_alloc();
  }
  const Tensor tensor(handle);
  if (bytes) std::memcpy(tensor.data_ptr(), items.data(), bytes);
  return tensor;
}

}  // namespace tbegen::kv
