// Checks messages between the warps of one launch. Blocks run one after another here, so every
// store would be seen. On a GPU, what a warp wrote with __stcg reaches another only by this chain:
//
//   the writer's fence, its warp's atomic, the reading warp's atomic, the reader's fence, __ldcg
#include <algorithm>
#include <unordered_map>
#include <vector>

#include "internal.h"

namespace tbegen::emulator {
namespace {

using Time = uint64_t;
using Times = std::unordered_map<uint64_t, std::vector<Time>>;
constexpr Time kNever = UINT64_MAX;

struct Store {
  uint64_t thread;
  Time time;
};

struct History {
  Time now = 0;
  std::unordered_map<uintptr_t, Store> stores;  // by word
  uintptr_t lowest = UINTPTR_MAX, highest = 0;
  Times fences;   // by thread
  Times atomics;  // by warp
};

History& history = *new History;  // Never freed: a kernel may still run while the process exits.

uint64_t this_thread() {
  const uint64_t block = blockIdx.x + gridDim.x * (blockIdx.y + uint64_t(gridDim.y) * blockIdx.z);
  return block * 1024 + threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
}

Time first_after(const Times& times, uint64_t who, Time time) {
  const auto found = times.find(who);
  if (found == times.end()) return kNever;
  const auto next = std::upper_bound(found->second.begin(), found->second.end(), time);
  return next == found->second.end() ? kNever : *next;
}

}  // namespace

void forget_stores() {
  if (history.now) history = {};
}

void note_store(const void* address, size_t bytes) {
  const uintptr_t first = uintptr_t(address) / 4, last = (uintptr_t(address) + bytes - 1) / 4;
  for (uintptr_t word = first; word <= last; ++word) {
    history.stores[word] = {this_thread(), ++history.now};
  }
  history.lowest = std::min(history.lowest, first);
  history.highest = std::max(history.highest, last);
}

void note_fence() {
  if (history.now) history.fences[this_thread()].push_back(++history.now);
}

void note_atomic() {
  if (history.now) history.atomics[this_thread() / warpSize].push_back(++history.now);
}

void check_load(const void* address, size_t bytes, bool through_l1, Site site) {
  const uintptr_t last = std::min((uintptr_t(address) + bytes - 1) / 4, history.highest);
  for (uintptr_t word = std::max(uintptr_t(address) / 4, history.lowest); word <= last; ++word) {
    const auto found = history.stores.find(word);
    if (found == history.stores.end()) continue;
    const uint64_t writer = found->second.thread, reader = this_thread();
    if (writer / warpSize == reader / warpSize) continue;
    if (through_l1) stop_kernel("a load through L1 of what another warp has just written", site);
    const Time released = first_after(history.atomics, writer / warpSize,
                                      first_after(history.fences, writer, found->second.time));
    if (released == kNever) {
      stop_kernel("the writer made no fence and then atomic after the store that is read", site);
    }
    const Time seen = first_after(history.atomics, reader / warpSize, released);
    if (first_after(history.fences, reader, seen) == kNever) {
      stop_kernel("the reader made no atomic and then fence before the load", site);
    }
  }
}

}  // namespace tbegen::emulator
