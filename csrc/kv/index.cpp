#include "kv/index.h"

#include <algorithm>
#include <cmath>

#include "common/rounding.h"

namespace tbegen::kv {
namespace {

constexpr int kWays = 5;
constexpr double kGrowth = 1.5;
constexpr double kMostLoad = 0.75;
constexpr int kFirstBuckets = 40;

// Half the instructions of a full mixer. With only the first product, some strides of ids pile up.
uint64_t hash_of(int64_t id) {
  const auto product = __uint128_t(uint64_t(id)) * rounding::kGolden;
  const uint64_t mixed = (uint64_t(product >> 64) ^ uint64_t(product)) * rounding::kGolden;
  return mixed >> 32 | mixed << 32;  // the better half picks the bucket
}

}  // namespace

struct Index::Bucket {
  int64_t ids[kWays];
  uint32_t places[kWays];  // slot + 1, so that zeroed memory is empty and no id is reserved
  uint32_t passed;         // how many entries found this bucket full and went on

  Slot find(int64_t id) const {
    uint32_t place = 0;
    unrolled<kWays>([&](auto way) TBEGEN_LAMBDA { place |= places[way] & -(ids[way] == id); });
    return Slot(place - 1);
  }

  // Half the work of `find`, but a free way that once held `id` may hide its slot.
  TBEGEN_INLINE Slot guess(int64_t id) const {
    uint32_t place = 0;
    unrolled<kWays>([&](auto way) TBEGEN_LAMBDA {
      uint32_t own = places[way];
      asm("" : "+r"(own));  // a conditional move, where the compiler would branch around a load
      place = __builtin_expect_with_probability(ids[way] == id, 1, 0.5) ? own : place;
    });
    return Slot(place - 1);
  }
};

void Index::Shard::allocate(uint32_t count) {
  static_assert(sizeof(Bucket) == 64);
  memory.grow(count * sizeof(Bucket));
  buckets = count;
}

inline Index::Bucket* Index::Shard::home(uint64_t hash) const {
  return reinterpret_cast<Bucket*>(memory.data()) + (uint64_t(uint32_t(hash)) * buckets >> 32);
}

inline Index::Bucket* Index::Shard::after(Bucket* bucket) const {
  Bucket* const first = reinterpret_cast<Bucket*>(memory.data());
  return bucket + 1 == first + buckets ? first : bucket + 1;
}

void Index::Shard::place(int64_t id, Slot slot) {
  ++entries;
  for (Bucket* bucket = home(hash_of(id));; bucket = after(bucket)) {
    for (int way = 0; way < kWays; ++way) {
      if (bucket->places[way]) continue;
      bucket->ids[way] = id;
      bucket->places[way] = uint32_t(slot) + 1;
      return;
    }
    ++bucket->passed;
  }
}

void Index::Shard::grow() {
  Shard larger;
  larger.allocate(uint32_t(buckets * kGrowth));
  const Bucket* const first = reinterpret_cast<Bucket*>(memory.data());
  for (const Bucket* bucket = first; bucket != first + buckets; ++bucket) {
    for (int way = 0; way < kWays; ++way) {
      if (bucket->places[way]) larger.place(bucket->ids[way], Slot(bucket->places[way] - 1));
    }
  }
  *this = std::move(larger);
}

Index::Index(int shards) : shards_(shards) {
  // Shards fill at one rate. Different first sizes keep them from all growing at once.
  for (int i = 0; i < shards; ++i) {
    shards_[i].allocate(uint32_t(kFirstBuckets * std::pow(kGrowth, double(i) / shards)));
  }
}

inline const Index::Bucket* Index::home_of(int64_t id) const {
  const uint64_t hash = hash_of(id);
  return shards_[shard_of(hash)].home(hash);
}

Slot Index::find(int64_t id) const {
  const uint64_t hash = hash_of(id);
  const Shard& shard = shards_[shard_of(hash)];
  Bucket* bucket = shard.home(hash);
  for (uint32_t left = shard.buckets; left; --left, bucket = shard.after(bucket)) {
    const Slot slot = bucket->find(id);
    if (slot != kNoSlot || !bucket->passed) return slot;
  }
  return kNoSlot;
}

// Blocks of ids pass through three stages, each of which has asked for the next one's memory. A
// prefetch that misses the TLB holds up the instructions behind it, so prefetches have loops to
// themselves, in which many such misses overlap.
int64_t Index::find(const int64_t* ids, int64_t count, Slot* slots) const {
  constexpr int kBlock = 128;
  const Bucket* homes[2][kBlock];
  int64_t elsewhere[kBlock + 1], misses = 0;
  int waiting = 0;
  const auto size_at = [&](int64_t begin) {
    return int(std::clamp<int64_t>(count - begin, 0, kBlock));
  };
  const auto request = [&](int64_t begin, const Bucket** found) TBEGEN_LAMBDA {
    const int size = size_at(begin);
    for (int i = 0; i < size; ++i) found[i] = home_of(ids[begin + i]);
    for (int i = 0; i < size; ++i) prefetch_line(found[i]);
  };
  request(0, homes[0]);
  for (int64_t begin = 0, turn = 0; begin < count || waiting; begin += kBlock, turn ^= 1) {
    request(begin + kBlock, homes[turn ^ 1]);
    const int size = size_at(begin);
    for (int i = 0; i < size; ++i) slots[begin + i] = homes[turn][i]->guess(ids[begin + i]);
    for (int w = 0; w < waiting; ++w) {
      misses += (slots[elsewhere[w]] = find(ids[elsewhere[w]])) == kNoSlot;
    }
    // Ids that are not in their first bucket wait a turn, without a branch that is hard to predict.
    waiting = 0;
    for (int i = 0; i < size; ++i) {
      elsewhere[waiting] = begin + i;
      waiting += slots[begin + i] == kNoSlot;
    }
    for (int w = 0; w < waiting; ++w) {
      const Bucket* const home = homes[turn][elsewhere[w] - begin];
      prefetch_line(home + 1);
      prefetch_line(home + 2);
    }
  }
  return misses;
}

void Index::prefetch(int64_t id) const { prefetch_line(home_of(id)); }

void Index::insert(int64_t id, Slot slot) {
  Shard& shard = shards_[shard_of(hash_of(id))];
  if (shard.entries >= kMostLoad * kWays * shard.buckets) shard.grow();
  shard.place(id, slot);
}

void Index::erase(int64_t id) {
  const uint64_t hash = hash_of(id);
  Shard& shard = shards_[shard_of(hash)];
  --shard.entries;
  for (Bucket* bucket = shard.home(hash);; bucket = shard.after(bucket)) {
    for (int way = 0; way < kWays; ++way) {
      if (!bucket->places[way] || bucket->ids[way] != id) continue;
      bucket->places[way] = 0;
      return;
    }
    --bucket->passed;
  }
}

int64_t Index::bytes() const {
  int64_t total = 0;
  for (const Shard& shard : shards_) total += shard.memory.size();
  return total;
}

}  // namespace tbegen::kv
