// What the emulator's own files share.
#pragma once

#include <cuda_runtime.h>

#include <string>

namespace tbegen::emulator {

struct Fault {
  cudaError_t code = cudaSuccess;
  std::string message;
};

// Runs every thread of a launch, or stops at the first fault. One call at a time.
Fault run_grid(dim3 grid, dim3 block, uint64_t seed, const std::function<void()>& kernel);

// Defers `work` until a synchronisation depends on it.
cudaError_t enqueue(cudaStream_t stream, std::function<void()> work);

// Runs the stream's work. Unlike cudaStreamSynchronize, it is no wait that a GPU's host would make.
cudaError_t finish(cudaStream_t stream);

// `bytes` are a kernel's arguments, or what is filled or copied.
void trace(cudaStream_t stream, const char* what, size_t bytes);

// Abandons the running kernel, from one of its threads. Nothing on that stack is destroyed.
[[noreturn]] void stop_kernel(const char* what, Site site);

// A launch's stores are visible to the next.
void forget_stores();

// Records an error for cudaGetLastError and cudaGetErrorString, and returns its code.
cudaError_t fail(cudaError_t code, const std::string& message);

inline std::string describe(dim3 d) {
  return "(" + std::to_string(d.x) + ", " + std::to_string(d.y) + ", " + std::to_string(d.z) + ")";
}

}  // namespace tbegen::emulator
