#include "cache/victims.cuh"

namespace tbegen::cache {
namespace {

// A sweep looks at this many slots for each victim, which brings it close to exact LRU, and at
// enough more that the turn's own hits cannot leave it short.
constexpr int kSweptForVictim = 16;
constexpr int kLeastSweep = 4096;
// Each warp takes a stripe of the sweep.
constexpr int kMostStripes = 1024;
constexpr int kLeastStripe = 1024;

// Of this lane's value and those of the lanes before it.
TBEGEN_INLINE int running_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int earlier = __shfl_up_sync(kWholeWarp, value, distance);
    if (lane_in_warp() >= distance) value += earlier;
  }
  return value;
}

TBEGEN_INLINE int warp_sum(int value) {
  return __shfl_sync(kWholeWarp, running_sum(value), kWarp - 1);
}

__global__ void advance_turn(Turn* turn, bool is_prefetch, float* refused) {
  ++turn->now;
  if (!is_prefetch) turn->held = turn->now;
  if (refused) *refused = 0;
}

// A block for each pool.
__global__ void __launch_bounds__(kBlock, 1) plan_sweeps(Pools pools, Choice choice) {
  __shared__ int of_warps[kWarpsPerBlock];
  const Pool& pool = pools.at[blockIdx.x];
  PoolState& state = *pool.state;
  int* const counts = choice.tile_counts + int64_t(blockIdx.x) * choice.tiles;
  const int share = ceil_div(choice.tiles, int(kBlock));
  const int begin = threadIdx.x * share, end = lesser(begin + share, choice.tiles);
  int own = 0;
  for (int tile = begin; tile < end; ++tile) own += counts[tile];
  int before = running_sum(own);
  if (lane_in_warp() == kWarp - 1) of_warps[warp_in_block()] = before;
  __syncthreads();
  before -= own;
  for (int warp = 0; warp < warp_in_block(); ++warp) before += of_warps[warp];
  for (int tile = begin; tile < end; ++tile) {
    const int count = counts[tile];
    counts[tile] = before;
    before += count;
  }
  for (int age = threadIdx.x; age < kAges; age += kBlock) state.ages[age] = 0;
  if (threadIdx.x != kBlock - 1) return;

  state.misses = before;
  state.used = state.filled;
  state.fresh = lesser(state.misses, int(pool.slots - state.used));
  state.filled += state.fresh;
  state.evictions = 0;
  state.length = 0;
  if (state.misses == state.fresh || state.used == 0) return;
  const int64_t length =
      int64_t(state.misses - state.fresh) * kSweptForVictim + choice.entries + kLeastSweep;
  state.length = length < state.used ? uint32_t(length) : state.used;
  state.start = state.hand % state.used;
  state.hand = (state.start + state.length) % state.used;
}

// One warp's part of a pool's sweep. The whole warp calls its functions.
class Stripe {
 public:
  // Slots before `age` among a state's ages are evicted, and the first `ties` that have it.
  struct Cutoff {
    int age, ties, total;
  };

  TBEGEN_INLINE Stripe(const Pools& pools, const Choice& choice)
      : number(int(warp_in_grid() % choice.stripes)),
        pool(pools.at[warp_in_grid() / choice.stripes]),
        state(*pool.state),
        counts(choice.stripe_counts + 2 * (warp_in_grid() - number)),
        share_(ceil_div(state.length, uint32_t(choice.stripes * kWarp)) * kWarp),
        now_(pools.turn->now),
        held_(pools.turn->held) {}

  // Calls f(slot, age), with the age kAges for a slot that is held, and beyond the stripe's end.
  template <class F>
  TBEGEN_INLINE void each_slot(F f) const {
    const uint32_t start = state.start, length = state.length, used = state.used;
    for (uint32_t at = number * share_; at < (number + 1) * share_ && at < length; at += kWarp) {
      const uint32_t place = start + at + lane_in_warp();
      const uint32_t slot = place < used ? place : place - used;
      f(slot, at + lane_in_warp() < length ? age_of(pool.stamps[slot]) : int(kAges));
    }
  }

  TBEGEN_INLINE Cutoff cutoff() const {
    const int wanted = state.misses - state.fresh;
    int older = 0;
    for (int first = 0; first < kAges; first += kWarp) {
      const int own = state.ages[first + lane_in_warp()], reached = older + running_sum(own);
      if (const unsigned enough = __ballot_sync(kWholeWarp, reached >= wanted)) {
        const int lane = __ffs(enough) - 1;
        return {first + lane, wanted - __shfl_sync(kWholeWarp, reached - own, lane), wanted};
      }
      older = __shfl_sync(kWholeWarp, reached, kWarp - 1);
    }
    return {kAges, 0, older};
  }

  const int number;
  const Pool& pool;
  PoolState& state;
  int* const counts;  // for each of the pool's stripes, its slots before the cutoff and at it

 private:
  // Exact up to 16 turns, and from there on to an eighth.
  TBEGEN_INLINE int age_of(uint32_t stamp) const {
    const uint32_t turns = now_ - stamp;
    if (turns <= now_ - held_) return kAges;
    const int shift = greater(28 - __clz(int(turns)), 0);
    return kAges - 1 - (8 * shift + int(turns >> shift));
  }

  const uint32_t share_, now_, held_;
};

__global__ void __launch_bounds__(kBlock, 1) count_ages(Pools pools, Choice choice) {
  __shared__ int ages[kAges];
  if (thread_in_grid() == 0) {
    int moves = 0;
    for (int p = 0; p < pools.count; moves += pools.at[p++].state->misses) {
      pools.at[p].state->first_move = moves;
    }
    pools.turn->moves = moves;
  }
  const Stripe stripe(pools, choice);
  if (!stripe.state.length) return;
  for (int age = threadIdx.x; age < kAges; age += kBlock) ages[age] = 0;
  __syncthreads();
  stripe.each_slot([&](uint32_t, int age) {
    if (age < kAges) atomicAdd(ages + age, 1);
  });
  __syncthreads();
  for (int age = threadIdx.x; age < kAges; age += kBlock) {
    if (ages[age]) atomicAdd(stripe.state.ages + age, ages[age]);
  }
}

__global__ void __launch_bounds__(kBlock, 1) count_victims(Pools pools, Choice choice) {
  const Stripe stripe(pools, choice);
  if (!stripe.state.length) return;
  const Stripe::Cutoff cutoff = stripe.cutoff();
  int older = 0, ties = 0;
  stripe.each_slot([&](uint32_t, int age) {
    older += age < cutoff.age;
    ties += age == cutoff.age;
  });
  older = warp_sum(older);
  ties = warp_sum(ties);
  if (lane_in_warp() != 0) return;
  stripe.counts[2 * stripe.number] = older;
  stripe.counts[2 * stripe.number + 1] = ties;
  if (stripe.number == 0) stripe.state.evictions = cutoff.total;
}

__global__ void __launch_bounds__(kBlock, 1) list_victims(Pools pools, Choice choice) {
  const Stripe stripe(pools, choice);
  if (!stripe.state.length) return;
  const Stripe::Cutoff cutoff = stripe.cutoff();
  int older = 0, ties = 0;
  for (int earlier = lane_in_warp(); earlier < stripe.number; earlier += kWarp) {
    older += stripe.counts[2 * earlier];
    ties += stripe.counts[2 * earlier + 1];
  }
  older = warp_sum(older);
  ties = warp_sum(ties);
  uint32_t* const victims = choice.victims + stripe.state.first_move;
  stripe.each_slot([&](uint32_t slot, int age) {
    const unsigned are_older = __ballot_sync(kWholeWarp, age < cutoff.age);
    const unsigned are_tied = __ballot_sync(kWholeWarp, age == cutoff.age);
    const unsigned before = first_lanes(lane_in_warp());
    const int tie = ties + __popc(are_tied & before);
    if (age < cutoff.age || (age == cutoff.age && tie < cutoff.ties)) {
      victims[older + __popc(are_older & before) + lesser(tie, cutoff.ties)] = slot;
    }
    older += __popc(are_older);
    ties += __popc(are_tied);
  });
}

}  // namespace

Choice::Choice(const Pools& pools, int entries, const Allocate& allocate)
    : entries(entries), tiles(ceil_div(entries, kTile)) {
  // A block's warps share a pool.
  const int64_t wanted = std::clamp<int64_t>(pools.most_slots / kLeastStripe, 1, kMostStripes);
  stripes = int(grid_of_warps(wanted).blocks) * kWarpsPerBlock;
  ranks = take<int>(allocate, 2 * size_t(entries) + size_t(pools.count) * (tiles + 2 * stripes));
  victims = reinterpret_cast<uint32_t*>(ranks + entries);
  tile_counts = ranks + 2 * size_t(entries);
  stripe_counts = tile_counts + size_t(pools.count) * tiles;
}

void begin_turn(cudaStream_t stream, const Pools& pools, bool is_prefetch, float* refused) {
  launch("begin a cache's turn", advance_turn, {1, 1}, stream, pools.turn, is_prefetch, refused);
}

void find_victims(cudaStream_t stream, const Pools& pools, const Choice& choice) {
  launch("plan a sweep", plan_sweeps, {pools.count}, stream, pools, choice);
  const Grid grid = grid_of_warps(int64_t(pools.count) * choice.stripes);
  launch("count ages", count_ages, grid, stream, pools, choice);
  launch("count victims", count_victims, grid, stream, pools, choice);
  launch("list victims", list_victims, grid, stream, pools, choice);
}

}  // namespace tbegen::cache
