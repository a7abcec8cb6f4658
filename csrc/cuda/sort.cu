#include "cuda/sort.h"

#include <cub/device/device_radix_sort.cuh>

namespace tbegen::cuda {

template <class Key>
cudaError_t sort_pairs(void* scratch, size_t& scratch_bytes, const Key* keys, Key* sorted_keys,
                       const uint32_t* values, uint32_t* sorted_values, int count, int key_bits,
                       cudaStream_t stream) {
  return cub::DeviceRadixSort::SortPairs(scratch, scratch_bytes, keys, sorted_keys, values,
                                         sorted_values, count, 0, key_bits, stream);
}

template cudaError_t sort_pairs(void*, size_t&, const uint32_t*, uint32_t*, const uint32_t*,
                                uint32_t*, int, int, cudaStream_t);
template cudaError_t sort_pairs(void*, size_t&, const uint64_t*, uint64_t*, const uint32_t*,
                                uint32_t*, int, int, cudaStream_t);

}  // namespace tbegen::cuda
