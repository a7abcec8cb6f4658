// Gives a turn's misses their slots: unused ones first, then the oldest that a clock's hand sweeps
// over. Ranks come from prefix sums, so the choice is the same in every run.
//
// An index calls begin_turn, stamps its hits, calls choose_slots, and then reads each miss's
// `grant_for`. The last three are in victims.cuh.
#pragma once

#include "cache/pool.h"

namespace tbegen::cache {

// A warp ranks the misses among this many entries.
constexpr int kTile = 256;

// A turn's scratch memory. An entry is one id of its batches.
struct Choice {
  Choice(const Pools&, int entries, const Allocate&);

  int entries, tiles, stripes;
  int* ranks;        // of each entry among its pool's misses in its tile, or -1
  int* tile_counts;  // by pool and tile: its misses, and later those of earlier tiles
  int* stripe_counts;
  uint32_t* victims;
};

// Also clears `*refused`, if given.
void begin_turn(cudaStream_t, const Pools&, bool is_prefetch, float* refused);

// The part of choose_slots that follows the ranking.
void find_victims(cudaStream_t, const Pools&, const Choice&);

}  // namespace tbegen::cache
