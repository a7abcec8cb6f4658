// Streams, events, launch limits, the sort, host threads and fork.
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <thread>
#include <vector>

#include "cuda/sort.h"
#include "scenario.h"

__global__ void store(int* to, int value) { *to = value; }
__global__ void add(int* to, const int* from) { *to += *from; }

// A side stream stores 1 in data[0], records an event, and stores 2 in data[1]. The main stream
// adds data[0] to data[2]. data[3] is data[1] as it was before the side stream was synchronised.
static cudaError_t hand_over(int* data, bool wait) {
  cudaStream_t side;
  cudaEvent_t stored;
  TRY(cudaSetDevice(0));
  TRY(cudaStreamCreateWithPriority(&side, cudaStreamNonBlocking, 0));
  TRY(cudaEventCreateWithFlags(&stored, cudaEventDisableTiming));
  TRY(cudaStreamWaitEvent(nullptr, stored));  // Not yet recorded, so no wait at all.
  TRY(launch(side, 1, 1, store, data, 1));
  TRY(cudaEventRecord(stored, side));
  if (wait) TRY(cudaStreamWaitEvent(nullptr, stored));
  TRY(launch(side, 1, 1, store, data + 1, 2));
  TRY(cudaEventRecord(stored, side));  // Too late to affect the wait.
  TRY(cudaEventDestroy(stored));
  TRY(cudaStreamDestroy(side));
  TRY(run(1, 1, add, data + 2, data));
  data[3] = data[1];
  return cudaDeviceSynchronize();
}
SCENARIO(event_wait) { return hand_over(data, true); }
SCENARIO(missing_event_wait) { return hand_over(data, false); }

SCENARIO(destroyed_stream) {
  cudaStream_t stream;
  TRY(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, 0));
  TRY(cudaStreamDestroy(stream));
  return launch(stream, 1, 1, store, data, 1);
}

SCENARIO(copies) {
  int pageable = 1, *pinned;
  TRY(cudaHostAlloc(&pinned, 2 * sizeof(int), cudaHostAllocMapped | cudaHostAllocPortable));
  pinned[1] = 1;
  TRY(cudaMemcpyAsync(data, &pageable, sizeof(int), cudaMemcpyHostToDevice));
  TRY(cudaMemcpyAsync(data + 1, pinned + 1, sizeof(int), cudaMemcpyHostToDevice));
  TRY(cudaMemsetAsync(data + 2, 0xff, sizeof(int)));
  pageable = pinned[1] = 2;
  data[3] = data[2];
  cudaStreamCaptureStatus status;
  TRY(cudaStreamGetCaptureInfo(nullptr, &status, nullptr));
  data[4] = status == cudaStreamCaptureStatusNone;
  return cudaStreamSynchronize(nullptr);
}

template <int kBytes>
struct Padded {
  int* out;
  char padding[kBytes - sizeof(int*)];
};
template <int kBytes>
__global__ void take_padded(const __grid_constant__ Padded<kBytes> padded) {
  *padded.out = kBytes;
}
SCENARIO(largest_parameters) { return run(1, 1, take_padded<4096>, Padded<4096>{data, {}}); }
SCENARIO(too_many_parameters) { return run(1, 1, take_padded<4104>, Padded<4104>{data, {}}); }

// data holds the grid, the block and the shared bytes. data[7] shows whether the kernel ran, and
// the next two are cudaGetLastError, twice, with another launch in between.
SCENARIO(configured_launch) {
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(data[0], data[1], data[2]);
  config.blockDim = dim3(data[3], data[4], data[5]);
  config.dynamicSmemBytes = data[6];
  const cudaError_t error = cudaLaunchKernelEx(&config, store, data + 7, 1);
  TRY(run(1, 1, store, data, 0));
  data[8] = cudaGetLastError();
  data[9] = cudaGetLastError();
  return error;
}

// data holds the count, the key bits, the bytes of scratch to withhold, a gap, and then 64-bit
// keys. The keys are replaced by their positions, in sorted order.
template <class Key>
static cudaError_t sort(int* data) {
  const int count = data[0];
  auto* wide = reinterpret_cast<uint64_t*>(data + 4);
  std::vector<Key> keys(count), sorted(count);
  std::vector<uint32_t> positions(count), order(count);
  size_t bytes = 0;
  const auto sort_with = [&](void* scratch) {
    return tbegen::cuda::sort_pairs(scratch, bytes, keys.data(), sorted.data(), positions.data(),
                                    order.data(), count, data[1], nullptr);
  };
  TRY(sort_with(nullptr));
  std::vector<char> scratch(bytes -= data[2]);
  TRY(sort_with(scratch.data()));
  for (int i = 0; i < count; ++i) {  // In time, because the sort has not run yet.
    keys[i] = Key(wide[i]);
    positions[i] = i;
  }
  TRY(cudaStreamSynchronize(nullptr));
  std::copy(order.begin(), order.end(), wide);
  data[3] = 0;
  for (int i = 0; i < count; ++i) data[3] += sorted[i] == keys[wide[i]];
  return cudaSuccess;
}
SCENARIO(sort32) { return sort<uint32_t>(data); }
SCENARIO(sort64) { return sort<uint64_t>(data); }

__global__ void count_threads(int* total) {
  __shared__ int count;
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  atomicAdd(&count, 1);
  __syncthreads();
  if (threadIdx.x == 0) atomicAdd(total, count);
}

SCENARIO(host_threads) {
  std::vector<std::thread> threads;
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back([=] {
      for (int round = 0; round < 50; ++round) run(2, 64, count_threads, data + i);
    });
  }
  for (auto& thread : threads) thread.join();
  return cudaSuccess;
}

// Forks, and later exits, while another thread keeps launching. Counts the children that work.
SCENARIO(fork_while_busy) {
  static std::atomic<int> rounds;
  std::thread([] {
    for (int total = 0;; total = 0, ++rounds, usleep(100)) run(64, 64, count_threads, &total);
  }).detach();
  for (int i = 0; i < 10; ++i) {
    for (const int seen = rounds; rounds == seen;) std::this_thread::yield();
    usleep(200);
    const pid_t child = fork();
    if (child == 0) {
      alarm(30);
      _exit(run(2, 64, count_threads, data + 1) != cudaSuccess || data[1] != 128);
    }
    int status = -1;
    waitpid(child, &status, 0);
    data[0] += status == 0;
  }
  return cudaSuccess;
}
