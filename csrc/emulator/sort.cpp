// Stands in for CUB's radix sort, and holds its callers to CUB's rules.
#include "cuda/sort.h"

#include <emulator.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "internal.h"

namespace tbegen::cuda {

template <class Key>
cudaError_t sort_pairs(void* scratch, size_t& scratch_bytes, const Key* keys, Key* sorted_keys,
                       const uint32_t* values, uint32_t* sorted_values, int count, int key_bits,
                       cudaStream_t stream) {
  const auto refuse = [](const std::string& why) {
    return emulator::fail(cudaErrorInvalidValue, "sort_pairs: " + why);
  };
  constexpr int kBits = 8 * sizeof(Key);
  if (count < 0 || key_bits < 0 || key_bits > kBits) {
    return refuse("cannot sort " + std::to_string(count) + " keys by " + std::to_string(key_bits) +
                  " of their " + std::to_string(kBits) + " bits");
  }
  const size_t needed = 256 + size_t(count) * (sizeof(Key) + sizeof(uint32_t));
  if (!scratch) {
    scratch_bytes = needed;
    return cudaSuccess;
  }
  if (scratch_bytes < needed) {
    return refuse("scratch has " + std::to_string(scratch_bytes) + " bytes and needs " +
                  std::to_string(needed));
  }
  if (count > 0 && (keys == sorted_keys || values == sorted_values)) {
    return refuse("cannot sort in place");
  }
  emulator::trace(stream, "sort", 0);
  return emulator::enqueue(stream, [=] {
    emulator::poison(scratch, needed);
    std::vector<std::pair<Key, uint32_t>> pairs(count);
    for (int i = 0; i < count; ++i) pairs[i] = {keys[i], values[i]};
    const Key mask = key_bits == kBits ? ~Key(0) : (Key(1) << key_bits) - 1;
    std::stable_sort(pairs.begin(), pairs.end(), [mask](const auto& a, const auto& b) {
      return (a.first & mask) < (b.first & mask);
    });
    for (int i = 0; i < count; ++i) {
      sorted_keys[i] = pairs[i].first;
      sorted_values[i] = pairs[i].second;
    }
  });
}

template cudaError_t sort_pairs(void*, size_t&, const uint32_t*, uint32_t*, const uint32_t*,
                                uint32_t*, int, int, cudaStream_t);
template cudaError_t sort_pairs(void*, size_t&, const uint64_t*, uint64_t*, const uint32_t*,
                                uint32_t*, int, int, cudaStream_t);

}  // namespace tbegen::cuda
