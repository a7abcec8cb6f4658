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

// Records an error for cudaGetLastError and cudaGetErrorString, and returns its code.
cudaError_t fail(cudaError_t code, const std::string& message);

inline std::string describe(dim3 d) {
  return "(" + std::to_string(d.x) + ", " + std::to_string(d.y) + ", " + std::to_string(d.z) + ")";
}

}  // namespace tbegen::emulator
