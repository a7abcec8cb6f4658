#include "cache/dense.h"
#include "cache/records.cuh"
#include "cache/victims.cuh"
#include "cuda/batch.cuh"

namespace tbegen::cache {
namespace {

// Until it is resolved, a missing row's entry holds the complement of its id.
TBEGEN_INLINE int64_t missing(int64_t id) { return ~id; }

// Returns whether the id reads a row on the device.
TBEGEN_INLINE bool probe_id(const DenseIndex& index, const DenseBatch& batch, Purpose purpose,
                            const Translation& result, int position, int entry) {
  const auto reached = [&](int f) {
    return batch.offsets[batch.features[f].first_bag * batch.bag_scale] <= position;
  };
  const int number = batch.features[last_reached(batch.feature_count, reached)].table;
  const int64_t id = batch.indices[position];
  result.slots[entry] = id;
  result.tables[entry] = kNoTable;
  if (number == kNoTable) return false;
  const DenseTable& table = index.tables[number];
  const bool is_bad = uint64_t(id) >= table.rows;
  if (table.pool == kNoPool) {
    // The lookup reports such an id itself.
    if (is_bad && !index.skips_bad_ids) *result.refused = 1;
    return table.is_on_device && !is_bad && id != table.padding;
  }
  const Pool& pool = index.pools.at[table.pool];
  if (is_bad || id == table.padding) {
    result.slots[entry] = is_bad && index.skips_bad_ids ? int64_t(-1) : int64_t(pool.slots);
    if (is_bad && !index.skips_bad_ids && purpose != Purpose::kPrefetch) {
      *result.refused = 1;
      if (!index.is_silent)
        report(index.sink, &index.sink.faults->id, number, position, id, table.rows);
    }
    return false;
  }
  const uint32_t word = table.words[id], claim = kClaimed + uint32_t(entry);
  result.tables[entry] = number;
  result.slots[entry] = word < kClaimed ? int64_t(word) : missing(id);
  if (word < kClaimed) stamp(index.pools, pool, word);
  if (word > claim) atomicMin(table.words + id, claim);
  return true;
}

__global__ void __launch_bounds__(kBlock, 1)
    probe(const __grid_constant__ DenseIndex index, const __grid_constant__ DenseBatch batch,
          Purpose purpose, const __grid_constant__ Translation result, int first_entry) {
  const int position = int(thread_in_grid());
  const bool reads = position < batch.ids &&
                     probe_id(index, batch, purpose, result, position, first_entry + position);
  if (purpose == Purpose::kLookup) tally(&index.pools.traffic->reads, reads);
}

struct FirstMiss {
  const DenseTable* tables;
  Translation result;

  TBEGEN_INLINE int operator()(int entry) const {
    if (result.tables[entry] == kNoTable || result.slots[entry] >= 0) return kNoPool;
    const DenseTable& table = tables[result.tables[entry]];
    const uint32_t word = table.words[missing(result.slots[entry])];
    return word == kClaimed + uint32_t(entry) ? table.pool : kNoPool;
  }
};

__global__ void __launch_bounds__(kBlock, 1)
    assign(const __grid_constant__ DenseIndex index, Choice choice, Purpose purpose,
           Translation result, Move* moves, int* move_count) {
  const Pools& pools = index.pools;
  if (thread_in_grid() == 0) {
    *move_count = pools.turn->moves;
    if (purpose == Purpose::kLookup) pools.traffic->misses += pools.turn->moves;
  }
  const int entry = int(thread_in_grid());
  if (entry >= result.entries || choice.ranks[entry] < 0) return;
  const int number = result.tables[entry];
  const DenseTable& table = index.tables[number];
  const Pool& pool = pools.at[table.pool];
  const uint32_t row = uint32_t(missing(result.slots[entry]));
  const Grant grant = grant_for(pools, choice, table.pool, entry);
  Move move{table.pool, grant.slot, grant.eviction, {kNowhere, 0}, {kNowhere, 0}};
  static_assert(kNoRow == kAbsent);
  table.words[row] = grant.slot;
  if (grant.slot != kNoRow) {
    if (grant.eviction >= 0) {
      const int owner = pool.owners[grant.slot];
      const uint32_t evicted = uint32_t(pool.keys[grant.slot] - index.tables[owner].first_id);
      index.tables[owner].words[evicted] = kAbsent;
      if (pool.dirty[grant.slot]) move.out = {owner, evicted};
    }
    move.in = {number, row};
    pool.owners[grant.slot] = number;
    pool.keys[grant.slot] = table.first_id + row;
    pool.dirty[grant.slot] = 0;
    pool.stamps[grant.slot] = pools.turn->now;
  } else if (purpose != Purpose::kPrefetch && grant.eviction == pool.state->evictions) {
    atomicMax(index.needs + table.pool, slots_needed(*pool.state));
    *result.refused = 1;
    *static_cast<volatile int*>(index.sink.host_flag) = 1;
  }
  moves[grant.move] = move;
}

__global__ void __launch_bounds__(kBlock, 1)
    resolve(const __grid_constant__ DenseIndex index, Translation result) {
  const int entry = int(thread_in_grid());
  if (entry >= result.entries || index.pools.turn->moves == 0) return;
  if (result.tables[entry] == kNoTable || result.slots[entry] >= 0) return;
  const DenseTable& table = index.tables[result.tables[entry]];
  const uint32_t word = table.words[missing(result.slots[entry])];
  result.slots[entry] = word == kAbsent ? index.pools.at[table.pool].slots : word;
  if (word == kAbsent) result.tables[entry] = kNoTable;
}

__global__ void __launch_bounds__(kBlock, 1)
    mark(const __grid_constant__ DenseIndex index, Translation result, const float* skip,
         const uint8_t* frozen) {
  const int entry = int(thread_in_grid());
  if (skip && *skip != 0) {
    if (entry == 0) *result.refused = 1;
    return;
  }
  if (entry >= result.entries || *result.refused != 0) return;
  const int table = result.tables[entry];
  if (table == kNoTable || (frozen && frozen[table])) return;
  uint8_t& dirty = index.pools.at[index.tables[table].pool].dirty[result.slots[entry]];
  if (!dirty) dirty = 1;
}

// Warps take 32 slots at a time.
__global__ void __launch_bounds__(kBlock, 1)
    clean(const __grid_constant__ DenseIndex index, bool evicts) {
  unsigned long long bytes = 0;
  for (int p = 0; p < index.pools.count; ++p) {
    const Pool& pool = index.pools.at[p];
    const uint32_t filled = pool.state->filled;
    for (int64_t first = warp_in_grid() * kWarp; first < filled; first += gridDim.x * kBlock) {
      const int64_t slot = first + lane_in_warp();
      const bool is_dirty = slot < filled && pool.dirty[slot];
      int owner = 0;
      uint32_t row = 0;
      if (is_dirty || (evicts && slot < filled)) {
        owner = pool.owners[slot];
        row = uint32_t(pool.keys[slot] - index.tables[owner].first_id);
        pool.dirty[slot] = 0;
        if (evicts) index.tables[owner].words[row] = kAbsent;
      }
      for (unsigned left = __ballot_sync(kWholeWarp, is_dirty); left; left &= left - 1) {
        const int lane = __ffs(left) - 1;
        const Records* const host = index.hosts + __shfl_sync(kWholeWarp, owner, lane);
        const Record out{host, __shfl_sync(kWholeWarp, row, lane)};
        shift_record(pool, out, {&pool.records, first + lane}, {});
        bytes += record_bytes(pool);
      }
    }
  }
  if (bytes && lane_in_warp() == 0) atomicAdd(&index.pools.traffic->bytes_to_host, bytes);
}

__global__ void empty_pools(Pools pools) {
  for (int p = 0; p < pools.count; ++p) pools.at[p].state->filled = 0;
}

}  // namespace

Moves translate(cudaStream_t stream, const DenseIndex& index,
                const std::vector<DenseBatch>& batches, Purpose purpose, const Translation& result,
                const Allocate& allocate) {
  // All memory first: a failure between the kernels would leave rows claimed.
  const Choice choice(index.pools, result.entries, allocate);
  Move* const moves = take<Move>(allocate, size_t(result.entries) + 1);
  int* const move_count = &moves[result.entries].pool;

  begin_turn(stream, index.pools, purpose == Purpose::kPrefetch, result.refused);
  int first_entry = 0;
  for (const DenseBatch& batch : batches) {
    launch("find rows in the cache", probe, grid_of_threads(batch.ids), stream, index, batch,
           purpose, result, first_entry);
    first_entry += batch.ids;
  }
  if (index.pools.count == 0) return {};
  choose_slots(stream, index.pools, choice, FirstMiss{index.tables, result});
  const Grid grid = grid_of_threads(result.entries);
  launch("assign slots", assign, grid, stream, index, choice, purpose, result, moves, move_count);
  if (purpose != Purpose::kPrefetch) launch("resolve misses", resolve, grid, stream, index, result);
  return {moves, move_count, index.hosts};
}

void mark_dirty(cudaStream_t stream, const DenseIndex& index, const Translation& result,
                const float* skip, const uint8_t* frozen) {
  launch("mark changed rows", mark, grid_of_threads(result.entries), stream, index, result, skip,
         frozen);
}

void write_back(cudaStream_t stream, const DenseIndex& index, bool evicts, int blocks) {
  launch("write rows back", clean, {blocks}, stream, index, evicts);
  if (evicts) launch("empty the cache", empty_pools, {1, 1}, stream, index.pools);
}

}  // namespace tbegen::cache
