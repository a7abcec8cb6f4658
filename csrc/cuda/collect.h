// The kernels of an update that are the same for every signature.
#pragma once

#include "cuda/launch.h"

namespace tbegen::cuda {

struct CollectTarget {
  Keys keys;
  Occurrence* occurrences;
  int first_entry;       // where the batch's ids go in both
  uint32_t grad_offset;  // where its gradient starts
  uint64_t no_key;
};

// Checks a batch, and writes each id's sort key and occurrence. `first_keys` is by table.
void launch_collect(const Context&, const Batch&, const std::vector<uint64_t>& first_keys,
                    const CollectTarget&);

// Copies host memory to the device through kernel arguments, so that nothing waits, and a captured
// graph does not refer to the host's copy. `bytes` is a multiple of 8.
void upload(cudaStream_t, void* to, const void* from, size_t bytes);

}  // namespace tbegen::cuda
