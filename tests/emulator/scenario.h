// A scenario works on a buffer that the test owns, and returns the first error that it meets.
#pragma once

#include <cuda_runtime.h>

#define SCENARIO(name) extern "C" __attribute__((visibility("default"))) cudaError_t name(int* data)

#define TRY(...)                                         \
  do {                                                   \
    if (cudaError_t error = (__VA_ARGS__)) return error; \
  } while (false)

constexpr unsigned kAll = 0xffffffff;

template <class Kernel, class... Args>
cudaError_t launch(cudaStream_t stream, dim3 grid, dim3 block, Kernel kernel, Args... args) {
  cudaLaunchConfig_t config{};
  config.gridDim = grid;
  config.blockDim = block;
  config.stream = stream;
  return cudaLaunchKernelEx(&config, kernel, args...);
}

template <class Kernel, class... Args>
cudaError_t run(dim3 grid, dim3 block, Kernel kernel, Args... args) {
  TRY(launch(nullptr, grid, block, kernel, args...));
  return cudaStreamSynchronize(nullptr);
}

__device__ __forceinline__ int thread_id() { return blockIdx.x * blockDim.x + threadIdx.x; }
