// What an index's kernels need of victims.h.
#pragma once

#include "cache/victims.h"
#include "cuda/warp.cuh"

namespace tbegen::cache {

constexpr int kNoPool = -1;

TBEGEN_INLINE void stamp(const Pools& pools, const Pool& pool, uint32_t slot) {
  // Reading first spares a hot row a store for each occurrence.
  if (pool.stamps[slot] != pools.turn->now) pool.stamps[slot] = pools.turn->now;
}

// Adds the number of lanes for which `counts`. The whole warp calls this.
TBEGEN_INLINE void tally(unsigned long long* total, bool counts) {
  const unsigned lanes = __ballot_sync(kWholeWarp, counts);
  if (lanes && lane_in_warp() == 0) atomicAdd(total, (unsigned long long)__popc(lanes));
}

template <class Wants>
__global__ void __launch_bounds__(kBlock, 1)
    rank_misses(Pools pools, Choice choice, const __grid_constant__ Wants wants) {
  const int64_t tile = warp_in_grid();
  if (tile >= choice.tiles) return;
  const int lane = lane_in_warp();
  const auto count_of = [&](int pool) {
    return choice.tile_counts + int64_t(pool) * choice.tiles + tile;
  };
  for (int pool = 0; lane == 0 && pool < pools.count; ++pool) *count_of(pool) = 0;
  for (int64_t entry = tile * kTile + lane; entry < (tile + 1) * kTile; entry += kWarp) {
    const int wanted = entry < choice.entries ? wants(int(entry)) : kNoPool;
    int rank = -1;
    for (unsigned left = __ballot_sync(kWholeWarp, wanted != kNoPool); left;) {
      const int pool = __shfl_sync(kWholeWarp, wanted, __ffs(left) - 1);
      const unsigned peers = __ballot_sync(kWholeWarp, wanted == pool);
      int before = 0;
      if (lane == 0) *count_of(pool) = (before = *count_of(pool)) + __popc(peers);
      before = __shfl_sync(kWholeWarp, before, 0);
      if (wanted == pool) rank = before + __popc(peers & first_lanes(lane));
      left &= ~peers;
    }
    if (entry < choice.entries) choice.ranks[entry] = rank;
  }
}

// `wants(entry)` runs on the device. It gives a pool for one entry of each missing row, and kNoPool
// for all others.
template <class Wants>
void choose_slots(cudaStream_t stream, const Pools& pools, const Choice& choice, Wants wants) {
  launch("rank misses", rank_misses<Wants>, grid_of_warps(choice.tiles), stream, pools, choice,
         wants);
  find_victims(stream, pools, choice);
}

struct Grant {
  int move;       // the miss's number in the turn
  uint32_t slot;  // kNoRow if there is no room
  int eviction;   // its number among the pool's; negative if the slot was unused
};

// For an entry whose rank is not -1. The caller stamps the slot, and sets its key, owner and dirt.
TBEGEN_INLINE Grant grant_for(const Pools& pools, const Choice& choice, int pool, int entry) {
  const PoolState& state = *pools.at[pool].state;
  const int rank =
      choice.tile_counts[int64_t(pool) * choice.tiles + entry / kTile] + choice.ranks[entry];
  const int move = state.first_move + rank, eviction = rank - state.fresh;
  if (eviction < 0) return {move, state.used + rank, eviction};
  const bool has_room = eviction < state.evictions;
  return {move, has_room ? choice.victims[state.first_move + eviction] : kNoRow, eviction};
}

// The turn's distinct rows, in a pool that had no room for them all and not in a prefetch.
TBEGEN_INLINE uint32_t slots_needed(const PoolState& state) {
  return state.used - state.evictions + state.misses;
}

}  // namespace tbegen::cache
