// The one vendor primitive. cuda/sort.cu implements it with CUB; the emulator has its own.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

namespace tbegen::cuda {

// A stable sort by the low `key_bits` bits, for uint32_t and uint64_t keys. With a null `scratch`
// it only sets `scratch_bytes`.
template <class Key>
cudaError_t sort_pairs(void* scratch, size_t& scratch_bytes, const Key* keys, Key* sorted_keys,
                       const uint32_t* values, uint32_t* sorted_values, int count, int key_bits,
                       cudaStream_t stream);

}  // namespace tbegen::cuda
