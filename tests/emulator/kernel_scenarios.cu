// Correct kernels, and kernels with a planted fault.
#include <cuda_fp16.h>
#include <emulator.h>

#include <vector>

#include "scenario.h"

extern "C" __attribute__((visibility("default"))) const char* error_string(cudaError_t error) {
  return cudaGetErrorString(error);
}

__global__ void write_indices(int* out) {
  const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  // Warps are made of consecutive threads, x first.
  const int lanes = 4 * 3 * 3 - thread / 32 * 32;
  out[block * 36 + thread] += __shfl_sync(lanes < 32 ? (1u << lanes) - 1 : kAll, thread, 1);
}
SCENARIO(indices) { return run({2, 3, 4}, {4, 3, 3}, write_indices, data); }

__global__ void take_tickets(int* out) { out[1 + atomicAdd(out, 1)] = thread_id(); }
SCENARIO(order) { return run(12, 128, take_tickets, data); }

__global__ void shuffle_and_vote(int* out) {
  const int id = thread_id();
  out += 12 * id;
  out[0] = __shfl_sync(kAll, id, 37);
  out[1] = __shfl_sync(kAll, id, -1, 8);
  out[2] = __shfl_up_sync(kAll, id, 3, 8);
  out[3] = __shfl_down_sync(kAll, id, 3, 16);
  out[4] = __shfl_xor_sync(kAll, id, 5);
  out[5] = __shfl_xor_sync(kAll, id, 8, 8);
  out[6] = int(__shfl_xor_sync(kAll, static_cast<long long>(id) << 40, 1) >> 40);
  out[7] = int(__shfl_xor_sync(kAll, id + 0.5f, 2) * 2);
  out[8] = int(__ballot_sync(kAll, id % 32 < 31 && id % 3 == 0));
  out[9] = __any_sync(kAll, id == 40);
  out[10] = __all_sync(kAll, id != 40);
  out[11] = id % 2 ? __all_sync(0xaaaaaaaa, id % 2) : int(__ballot_sync(0x55555555, 1));
}
SCENARIO(collectives) { return run(2, 64, shuffle_and_vote, data); }

// Group g of eight lanes sums itself g times, while finished groups wait for the whole warp.
__global__ void diverge_in_groups(int* out) {
  const int group = threadIdx.x % 32 / 8;
  int value = thread_id();
  for (int round = 0; round < group; ++round) {
    for (int step = 4; step > 0; step /= 2) {
      value += __shfl_xor_sync(0xffu << 8 * group, value, step, 8);
    }
  }
  __syncwarp();
  out[thread_id()] = __shfl_xor_sync(kAll, value, 31);
}
SCENARIO(partial_masks) { return run(2, 64, diverge_in_groups, data); }

template <bool kBarrier>
__global__ void __launch_bounds__(1024) reverse(int* __restrict__ data) {
  __shared__ int tile[1024];
  tile[threadIdx.x] = data[thread_id()];
  if (kBarrier) __syncthreads();
  data[thread_id()] = tile[1023 - threadIdx.x];
}
SCENARIO(barrier) { return run(3, 1024, reverse<true>, data); }
SCENARIO(missing_barrier) { return run(3, 1024, reverse<false>, data); }

template <bool kBarrier>
__global__ void rotate_warp(int* data) {
  __shared__ int tile[32];
  tile[threadIdx.x] = data[threadIdx.x];
  if (kBarrier) __syncwarp();
  data[threadIdx.x] = tile[(threadIdx.x + 1) % 32];
}
SCENARIO(warp_barrier) { return run(1, 32, rotate_warp<true>, data); }
SCENARIO(missing_warp_barrier) { return run(1, 32, rotate_warp<false>, data); }

__global__ void use_atomics(int* out) {
  const int id = thread_id();
  atomicAdd(reinterpret_cast<unsigned long long*>(out), 1ull << 30);
  atomicOr(reinterpret_cast<unsigned*>(out + 2), 1u << id % 20);
  atomicMin(out + 3, 7 - id);
  atomicMax(reinterpret_cast<unsigned long long*>(out + 8), 1ull << id % 64);
  if (atomicCAS(out + 4, 0, 9) == 0) atomicAdd(out + 5, 1);
  __threadfence();
  atomicAdd(out + 7, atomicExch(out + 6, 2));
  __threadfence_system();
}
SCENARIO(atomics) { return run(2, 50, use_atomics, data); }

__global__ void count_bits(int* data) {
  int* row = data + 4 * thread_id();
  const uint4 in = __ldg(reinterpret_cast<const uint4*>(row));
  const uint4 out = make_uint4(__popc(in.x), __ffs(in.x), __clz(in.x), __fns(in.x, in.y, in.z));
  __stcs(reinterpret_cast<uint4*>(row), out);
}
SCENARIO(bits) { return run(4, 256, count_bits, data); }

// The first element is the number of those that follow.
__global__ void convert_halves(int* data, bool widen) {
  if (thread_id() >= __ldg(data)) return;
  int* bits = data + 1 + thread_id();
  float* number = reinterpret_cast<float*>(bits);
  if (widen) {
    *number = __half2float(__ushort_as_half(__ldcs(bits)));
  } else {
    *bits = __half_as_ushort(__float2half_rn(__ldcs(number)));
  }
}
SCENARIO(half_to_float) { return run(data[0] / 256 + 1, 256, convert_halves, data, true); }
SCENARIO(float_to_half) { return run(data[0] / 256 + 1, 256, convert_halves, data, false); }

__global__ void read_then_write_shared(int* out) {
  __shared__ int left_over;
  out[blockIdx.x] = left_over;
  left_over = 1;
}
SCENARIO(unwritten_shared) { return run(3, 1, read_then_write_shared, data); }

__global__ void copy(int* to, const int* from) { to[thread_id()] = from[thread_id()]; }
SCENARIO(unwritten_global) {
  std::vector<int> fresh(3);
  tbegen::emulator::poison(fresh.data(), 5);
  tbegen::emulator::poison(reinterpret_cast<char*>(fresh.data()) + 5, 7);
  return run(3, 1, copy, data, fresh.data());
}
SCENARIO(out_of_bounds_write) {
  std::vector<int> short_by_one(63);
  return run(2, 32, copy, short_by_one.data(), data);
}

enum Fault {
  kOtherLine,
  kOtherMask,
  kExitedLane,
  kOwnLaneMissing,
  kReadOutsideMask,
  kBadWidth,
  kExitBeforeBarrier,
  kTwoBarriers,
  kShuffleAgainstBarrier,
  kMisalignedLdg,
  kMisalignedStcs,
  kMisalignedDereference,
  kSharedOverrun,
};

// Thread 37 of block 1 goes astray.
__global__ void misbehave(int* data, Fault fault) {
  __shared__ int tile[64];
  const bool astray = blockIdx.x == 1 && threadIdx.x == 37;
  const auto is = [&](Fault planted) { return astray && fault == planted; };
  int value = 0;
  if (is(kExitedLane)) return;
  if (is(kShuffleAgainstBarrier)) __syncthreads();
  if (is(kOwnLaneMissing)) value = __shfl_sync(1, value, 0);
  if (is(kReadOutsideMask)) value = __shfl_sync(1 << 5, value, 6);
  if (is(kBadWidth)) value = __shfl_sync(kAll, value, 0, 12);
  if (is(kOtherLine)) {
    value = __shfl_xor_sync(kAll, value, 1);
  } else {
    value = __shfl_xor_sync(is(kOtherMask) ? 0xffff : kAll, value, 1);
  }
  if (is(kExitBeforeBarrier)) return;
  if (is(kTwoBarriers)) {
    __syncthreads();
  } else {
    __syncthreads();
  }
  if (is(kMisalignedLdg)) value = __ldg(reinterpret_cast<const uint4*>(data + 2)).x;
  if (is(kMisalignedStcs)) __stcs(reinterpret_cast<uint2*>(data + 1), make_uint2(0, 0));
  if (is(kMisalignedDereference)) value = int(reinterpret_cast<const float4*>(data + 1)->x);
  tile[threadIdx.x + (is(kSharedOverrun) ? 32 : 0)] = value;
  data[thread_id()] = tile[threadIdx.x];
}
SCENARIO(shuffle_at_other_line) { return run(2, 64, misbehave, data, kOtherLine); }
SCENARIO(shuffle_with_other_mask) { return run(2, 64, misbehave, data, kOtherMask); }
SCENARIO(exited_lane) { return run(2, 64, misbehave, data, kExitedLane); }
SCENARIO(lane_beyond_block) { return run(1, 48, misbehave, data, kExitedLane); }
SCENARIO(own_lane_missing) { return run(2, 64, misbehave, data, kOwnLaneMissing); }
SCENARIO(read_outside_mask) { return run(2, 64, misbehave, data, kReadOutsideMask); }
SCENARIO(bad_width) { return run(2, 64, misbehave, data, kBadWidth); }
SCENARIO(exit_before_barrier) { return run(2, 64, misbehave, data, kExitBeforeBarrier); }
SCENARIO(two_barriers) { return run(2, 64, misbehave, data, kTwoBarriers); }
SCENARIO(shuffle_against_barrier) { return run(2, 64, misbehave, data, kShuffleAgainstBarrier); }
SCENARIO(misaligned_ldg) { return run(2, 64, misbehave, data, kMisalignedLdg); }
SCENARIO(misaligned_stcs) { return run(2, 64, misbehave, data, kMisalignedStcs); }
SCENARIO(misaligned_dereference) { return run(2, 64, misbehave, data, kMisalignedDereference); }
SCENARIO(shared_overrun) { return run(2, 64, misbehave, data, kSharedOverrun); }

SCENARIO(work_after_fault) {
  TRY(launch(nullptr, 2, 64, misbehave, data + 4, kExitedLane));
  TRY(cudaMemsetAsync(data, 1, sizeof(int)));
  return cudaDeviceSynchronize();
}

enum Slip { kNoSlip, kNoWriterFence, kLateWriterFence, kNoReaderFence, kReadThroughL1 };

// Each warp leaves a row, and the last to arrive adds them up. data holds the count, and then the
// sums and the rows.
__global__ void last_block_sums(int* data, Slip slip) {
  int* const rows = data + 64 + threadIdx.x;
  __stcg(rows + 32 * blockIdx.x, thread_id());
  if (slip != kNoWriterFence && slip != kLateWriterFence) __threadfence();
  __syncwarp();
  const int before = threadIdx.x == 0 ? atomicAdd(data, 1) : 0;
  if (slip == kLateWriterFence) __threadfence();
  if (__shfl_sync(kAll, before, 0) != int(gridDim.x) - 1) return;
  if (slip != kNoReaderFence) __threadfence();
  for (unsigned block = 0; block < gridDim.x; ++block) {
    const int* const row = rows + 32 * block;
    data[32 + threadIdx.x] += slip == kReadThroughL1 ? __ldg(row) : __ldcg(row);
  }
}
SCENARIO(last_block) { return run(6, 32, last_block_sums, data, kNoSlip); }
SCENARIO(no_writer_fence) { return run(6, 32, last_block_sums, data, kNoWriterFence); }
SCENARIO(late_writer_fence) { return run(6, 32, last_block_sums, data, kLateWriterFence); }
SCENARIO(no_reader_fence) { return run(6, 32, last_block_sums, data, kNoReaderFence); }
SCENARIO(read_through_l1) { return run(6, 32, last_block_sums, data, kReadThroughL1); }
