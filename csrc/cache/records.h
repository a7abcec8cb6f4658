// Moves records between slots and the host.
#pragma once

#include "cache/pool.h"

namespace tbegen::cache {

constexpr int kNowhere = -1;

// A record outside the pools: a row of one of a list of Records.
struct Place {
  int records;  // or kNowhere
  uint32_t row;
};

// What happens to one slot. No two moves of a turn share a slot or a place.
struct Move {
  int pool;
  uint32_t slot;
  int eviction;  // as in its Grant
  Place out;     // for what the slot holds, if that is dirty
  Place in;
};

// Pointers to device memory. There are `Turn::moves` of them.
struct Moves {
  const Move* at;
  const int* count;  // a copy, since the next turn may begin while these run
  const Records* places;
};

enum class Route {
  kDirect,
  kEnqueue,  // victims go to their pool's queue, while it has room
  kDrain,    // and from there to their places; nothing is loaded
};

// `blocks` bounds how much of the device it takes.
void move_records(cudaStream_t, const Pools&, const Moves&, Route, int blocks);

}  // namespace tbegen::cache
