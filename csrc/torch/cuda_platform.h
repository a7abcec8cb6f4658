// What differs between a GPU under torch and the emulator.
#pragma once

#include <cuda_runtime.h>

#include <memory>

#include "torch/tensor.h"

namespace tbegen::cuda::platform {

// Makes the device current for as long as the result lives.
std::shared_ptr<void> use_device(Device);

cudaStream_t current_stream(Device);

// The emulator poisons fresh memory, in the stream's order.
void mark_uninitialised(void* memory, size_t bytes, cudaStream_t);

// The emulator takes CPU tensors, which torch may read or free as soon as the op returns, so it
// finishes the stream's work here.
cudaError_t before_return(cudaStream_t);

}  // namespace tbegen::cuda::platform
