// The slots of a device cache, whatever index leads to them.
#pragma once

#include "cuda/launch.h"

namespace tbegen::cache {

using namespace cuda;

// A record is a row's weight and its optimizer state. Each of those is a field.
constexpr int kMaxFields = 1 + kMaxStates;

// Field f of record r starts at fields[f] + r * strides[f], in device or mapped host memory.
struct Records {
  char* fields[kMaxFields];
  int64_t strides[kMaxFields];
};

// Time is counted in turns. A turn gives slots to the ids of one lookup, step or prefetch, and
// stamps them. It lives on the device, so that a replayed graph advances it.
struct Turn {
  uint32_t now;
  uint32_t held;  // the last turn that was no prefetch: slots stamped since then cannot be evicted
  int moves;      // this turn's misses, in all pools
};

constexpr int kAges = 256;

struct PoolState {
  uint32_t filled;  // the slots from here on have never been used
  uint32_t hand;    // where the next sweep starts

  // The rest is about this turn.
  int misses;
  int first_move;   // the misses of earlier pools
  int fresh;        // the misses that get unused slots
  int evictions;    // those that get a victim's; any others get none
  uint32_t used;    // `filled`, before the turn
  uint32_t start;   // of the sweep
  uint32_t length;  // of the sweep; 0 if no victim is wanted
  int ages[kAges];  // how many swept slots are how old, the oldest first
};

// The slots that tables of one width share.
struct Pool {
  uint32_t slots;
  int fields;
  int bytes[kMaxFields];
  Records records;
  Records queue;  // on the device, for victims on their way to the host
  uint32_t queue_length;
  // For each slot:
  uint32_t* stamps;
  uint8_t* dirty;
  int64_t* keys;    // the user's id
  int32_t* owners;  // its table
  PoolState* state;
};

// Counts that stay on the device.
struct Traffic {
  unsigned long long reads;   // the ids of lookups
  unsigned long long misses;  // the distinct ones among them that were not cached
  unsigned long long bytes_to_device;
  unsigned long long bytes_to_host;
};

// Pointers to device memory.
struct Pools {
  const Pool* at;
  Turn* turn;
  Traffic* traffic;
  int count;
  uint32_t most_slots;
};

using Allocate = std::function<void*(size_t bytes)>;

template <class T>
T* take(const Allocate& allocate, size_t count) {
  return static_cast<T*>(allocate(count * sizeof(T)));
}

}  // namespace tbegen::cache
