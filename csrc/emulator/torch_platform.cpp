#include "emulator.h"
#include "internal.h"
#include "torch/cuda_platform.h"

namespace tbegen::cuda::platform {

std::shared_ptr<void> use_device(Device) { return nullptr; }

cudaStream_t current_stream(Device) { return nullptr; }

void mark_uninitialised(void* memory, size_t bytes, cudaStream_t stream) {
  emulator::enqueue(stream, [=] { emulator::poison(memory, bytes); });
}

cudaError_t before_return(cudaStream_t stream) { return emulator::finish(stream); }

}  // namespace tbegen::cuda::platform
