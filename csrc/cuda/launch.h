// Checked launches, and a batch's features as their arguments.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <functional>

#include "common/library.h"
#include "cuda/kernels.h"

namespace tbegen::cuda {

// One call's surroundings.
struct Context {
  const Library& library;
  const Kernels& kernels;
  const std::vector<Table>& tables;
  FaultSink sink;
  cudaStream_t stream;
  // Device memory that lasts as long as the call's work.
  std::function<void*(size_t bytes)> allocate_bytes;

  template <class T>
  T* allocate(size_t count) const {
    return static_cast<T*>(allocate_bytes(count * sizeof(T)));
  }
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
};

template <class... Parameters, class... Arguments>
void launch(const char* what, void (*kernel)(Parameters...), Grid grid, cudaStream_t stream,
            const Arguments&... arguments) {
  if (grid.blocks > INT32_MAX) refuse("the batch is too large to ", what, "; split it");
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(unsigned(std::max<int64_t>(grid.blocks, 1)));
  config.blockDim = dim3(grid.threads);
  config.stream = stream;
  check(cudaLaunchKernelEx(&config, kernel, arguments...), what);
}

// Calls run(args, grid) for each kFeaturesPerLaunch segments. When pooling, a segment gets
// `threads_for(segment, table)` threads, in blocks of its own; otherwise each id gets one.
template <class ThreadsFor, class Run>
void each_launch(const Context& context, const Batch& batch, ThreadsFor threads_for, Run run) {
  if (context.tables.size() > kMaxTables || context.library.dim_count > kMaxWidths) {
    refuse("CUDA serves at most ", kMaxTables, " tables and ", kMaxWidths, " widths in a module");
  }
  for (size_t first = 0; first < batch.segments.size(); first += kFeaturesPerLaunch) {
    const size_t count = std::min<size_t>(kFeaturesPerLaunch, batch.segments.size() - first);
    BatchArgs args{batch.indices,        batch.offsets,
                   batch.sample_weights, batch.values,
                   int(batch.ids),       int(batch.bags),
                   context.sink,         context.library.skip_bad_ids,
                   first == 0,           first + count == batch.segments.size(),
                   int(count),           {}};
    int64_t blocks = 0;
    for (size_t f = 0; f < count; ++f) {
      const Segment& segment = batch.segments[first + f];
      const Table& table = context.tables[segment.table];
      args.features[f] = {table.weight,
                          {table.encoding.remapping},
                          segment.value_offset,
                          segment.value_stride,
                          table.rows,
                          table.padding,
                          int(segment.first_bag),
                          int(segment.bags),
                          uint32_t(blocks),
                          segment.table,
                          table.width,
                          table.encoding.stored_rows,
                          table.encoding.row_bytes,
                          table.encoding.allows_pruned_ids};
      blocks += ceil_div<int64_t>(threads_for(segment, table), kBlock);
    }
    const bool pooled = context.library.pooling != Pooling::kNone;
    run(args, Grid{pooled ? blocks : ceil_div<int64_t>(batch.ids, kBlock)});
  }
}

}  // namespace tbegen::cuda
