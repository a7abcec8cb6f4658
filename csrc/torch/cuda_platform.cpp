#include "torch/cuda_platform.h"

#include <dlfcn.h>
#include <torch/csrc/stable/accelerator.h>

#include "cuda/launch.h"

namespace tbegen::cuda::platform {

std::shared_ptr<void> use_device(Device device) {
  auto guard = std::make_shared<torch::stable::accelerator::DeviceGuard>(device.index);
  // This library has its own copy of the CUDA runtime, and torch may not have made a context
  // current on this thread yet.
  check(cudaSetDevice(device.index), "select the device");
  return guard;
}

// Only CUDA builds of torch have this function, so it is found when needed rather than linked.
cudaStream_t current_stream(Device device) {
  using GetStream = AOTITorchError (*)(int32_t, void**);
  static const auto get_stream = [] {
    void* const torch_cuda = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    return reinterpret_cast<GetStream>(
        dlsym(torch_cuda ? torch_cuda : RTLD_DEFAULT, "aoti_torch_get_current_cuda_stream"));
  }();
  if (!get_stream) throw std::runtime_error("this torch has no CUDA support; install one that has");
  void* stream;
  TORCH_ERROR_CODE_CHECK(get_stream(device.index, &stream));
  return static_cast<cudaStream_t>(stream);
}

void mark_uninitialised(void*, size_t, cudaStream_t) {}

cudaError_t before_return(cudaStream_t) { return cudaSuccess; }

}  // namespace tbegen::cuda::platform
