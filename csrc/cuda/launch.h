// Checked launches, and what a call's launches share.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <functional>

#include "common/library.h"
#include "cuda/kernels.h"

namespace tbegen::cuda {

// A set of tables as kernels read it, and what the host needs to know of it to launch them.
struct Descriptors {
  const DeviceTable* tables;
  void* const* states;
  const Segment* segments;
  int table_count;
  uint64_t keys;  // the rows of all tables
  int widest;
  int most_tiles;
  int least_groups;  // in a warp
};

// How much the device runs at once.
struct Capacity {
  int multiprocessors;
  int update_blocks;
};

// One call's surroundings.
struct Context {
  const Library& library;
  const Kernels& kernels;
  Capacity capacity;
  Descriptors descriptors;
  FaultSink sink;
  cudaStream_t stream;
  // Device memory that lasts as long as the call's work.
  std::function<void*(size_t bytes)> allocate;
};

inline void check(cudaError_t status, const char* what) {
  if (status != cudaSuccess) {
    cudaGetLastError();  // or a later, innocent call would report it again
    throw std::runtime_error(message("CUDA failed to ", what, ": ", cudaGetErrorString(status)));
  }
}

struct Grid {
  int64_t blocks;
  int threads = kBlock;
  int layers = 1;  // along y
};

inline Grid grid_of_warps(int64_t warps) { return {ceil_div<int64_t>(warps, kWarpsPerBlock)}; }
inline Grid grid_of_threads(int64_t threads) { return {ceil_div<int64_t>(threads, kBlock)}; }

template <class... Parameters, class... Arguments>
void launch(const char* what, void (*kernel)(Parameters...), Grid grid, cudaStream_t stream,
            const Arguments&... arguments) {
  if (grid.blocks > INT32_MAX) refuse("the batch is too large to ", what, "; split it");
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(unsigned(std::max<int64_t>(grid.blocks, 1)), grid.layers);
  config.blockDim = dim3(grid.threads);
  config.stream = stream;
  check(cudaLaunchKernelEx(&config, kernel, arguments...), what);
}

// Copies host memory to the device through kernel arguments, so that nothing waits, and a captured
// graph does not refer to the host's copy. `to` has room for a multiple of 8 bytes.
void upload(cudaStream_t, void* to, const void* from, size_t bytes);

}  // namespace tbegen::cuda
