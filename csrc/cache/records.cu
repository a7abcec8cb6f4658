#include "cache/records.cuh"
#include "cache/records.h"

namespace tbegen::cache {
namespace {

// Warps take the moves in turn.
__global__ void __launch_bounds__(kBlock, 1) shift_records(Pools pools, Moves moves, Route route) {
  unsigned long long to_device = 0, to_host = 0;
  const int count = *moves.count;
  for (int64_t m = warp_in_grid(); m < count; m += gridDim.x * kWarpsPerBlock) {
    const Move move = moves.at[m];
    const Pool& pool = pools.at[move.pool];
    const auto record_at = [&](Place place) {
      return Record{place.records == kNowhere ? nullptr : moves.places + place.records, place.row};
    };
    const Record out = record_at(move.out), in = record_at(move.in);
    const Record queued{&pool.queue, move.eviction};
    const bool is_queued =
        route != Route::kDirect && out.records && uint32_t(move.eviction) < pool.queue_length;
    if (route == Route::kDrain) {
      if (is_queued) shift_record(pool, out, queued, {});
      if (is_queued) to_host += record_bytes(pool);
    } else if (in.records || out.records) {
      shift_record(pool, is_queued ? queued : out, {&pool.records, move.slot}, in);
      if (in.records) to_device += record_bytes(pool);
      if (out.records && !is_queued) to_host += record_bytes(pool);
    }
  }
  if (lane_in_warp() != 0) return;
  if (to_device) atomicAdd(&pools.traffic->bytes_to_device, to_device);
  if (to_host) atomicAdd(&pools.traffic->bytes_to_host, to_host);
}

}  // namespace

void move_records(cudaStream_t stream, const Pools& pools, const Moves& moves, Route route,
                  int blocks) {
  launch("move records", shift_records, {blocks}, stream, pools, moves, route);
}

}  // namespace tbegen::cache
