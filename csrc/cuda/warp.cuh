// A thread's place, and searches.
#pragma once

#include <cuda_runtime.h>

#include "cuda/kernels.h"

namespace tbegen::cuda {

constexpr unsigned kWholeWarp = 0xFFFFFFFFu;

struct Range {
  int begin, end;
};

// By value, because device code cannot refer to the host's constants as std::min would.
constexpr int lesser(int a, int b) { return a < b ? a : b; }
constexpr int greater(int a, int b) { return a < b ? b : a; }

// Read afresh at each use. Otherwise the compiler works out every width's columns and masks ahead
// of a kernel's outer loop, and keeps them all in registers.
TBEGEN_INLINE int lane_in_warp() {
#ifdef __CUDACC__
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(0 <= lane && lane < kWarp);
  return lane;
#else
  return threadIdx.x % kWarp;
#endif
}

TBEGEN_INLINE int warp_in_block() { return threadIdx.x / kWarp; }
TBEGEN_INLINE int64_t thread_in_grid() { return int64_t(blockIdx.x) * kBlock + threadIdx.x; }
TBEGEN_INLINE int64_t warp_in_grid() {
  return int64_t(blockIdx.x) * kWarpsPerBlock + warp_in_block();
}

// A mask of the first `count` lanes, for any count.
TBEGEN_INLINE unsigned first_lanes(int count) {
  return count >= kWarp ? kWholeWarp : (1u << greater(count, 0)) - 1;
}

// The last i in [0, count) for which `reached(i)`, or 0.
template <class F>
TBEGEN_INLINE int last_reached(int count, F reached) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    reached(middle) ? low = middle : high = middle;
  }
  return low;
}

// The first i in [low, high) for which `passed(i)`, or `high`; once true, it must stay true.
// The whole warp calls this with the same arguments, and tries 32 places at a time.
template <class F>
TBEGEN_INLINE int first_passed(int low, int high, F passed) {
  while (low < high) {
    const int step = ceil_div(high - low, kWarp);
    const int place = low + (lane_in_warp() + 1) * step - 1;
    const unsigned votes = __ballot_sync(kWholeWarp, place >= high || passed(place));
    if (votes == 0) return high;
    low = lesser(low + (__ffs(votes) - 1) * step, high);
    high = lesser(low + step - 1, high);
  }
  return low;
}

}  // namespace tbegen::cuda
