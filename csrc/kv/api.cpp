// The functions that tbegen/kv/native.py calls. Every argument is a pointer or an int64_t.
#include "kv/api.h"

#include "kv/store.h"

namespace tbegen::kv {
namespace {

struct Scan {
  Cursor cursor;
  Records page;
  std::vector<Sightings::Entry> sightings;
};

struct Handle {
  Store store;
  Scan scan;
};

void give(int64_t* out, std::initializer_list<int64_t> values) {
  std::copy(values.begin(), values.end(), out);
}

}  // namespace

// Takes over `backing`, which may be null.
TBEGEN_KV_API Handle* kv_open(Outcome* outcome, Backing* backing, int64_t shards, int64_t threads,
                              int64_t queue_bytes, int64_t in_background) {
  return outcome->of([&] {
    const StoreOptions options{int(shards), int(threads), size_t(queue_bytes), in_background != 0};
    return new Handle{{std::unique_ptr<Backing>(backing), options}, {}};
  });
}

TBEGEN_KV_API void kv_close(Outcome* outcome, Handle* handle) {
  outcome->of([&] { delete handle; });
}

// `dtype` counts float32, float16, bfloat16. `policy` has the members of Policy in order.
TBEGEN_KV_API void kv_add_table(Outcome* outcome, Handle* handle, int64_t dim, int64_t dtype,
                                int64_t columns, const int64_t* column_bytes,
                                const char* first_state, int64_t state_bytes, const int64_t* policy,
                                int64_t cache_rows) {
  static constexpr Dtype kDtypes[] = {Dtype::kFloat32, Dtype::kFloat16, Dtype::kBFloat16};
  outcome->of([&] {
    handle->store.add_table(
        {int(dim),
         kDtypes[dtype],
         {column_bytes, column_bytes + columns},
         {first_state, first_state + state_bytes}},
        {policy[0], policy[1], policy[2], policy[3], policy[4], policy[5], policy[6] != 0},
        cache_rows);
  });
}

TBEGEN_KV_API void kv_set_key(Outcome* outcome, Handle* handle, int64_t table, int64_t key) {
  outcome->of([&] { handle->store.exclusive(table).slab().set_key(uint64_t(key)); });
}

TBEGEN_KV_API void kv_resume(Outcome* outcome, Handle* handle, int64_t table, int64_t rows,
                             int64_t generation) {
  outcome->of([&] { handle->store.exclusive(table).resume(rows, uint32_t(generation)); });
}

// Gives the capacity, then the addresses of the ids and of each column.
TBEGEN_KV_API void kv_slab(Outcome* outcome, Handle* handle, int64_t table, int64_t* out) {
  outcome->of([&] {
    const Slab& slab = handle->store.table(table).slab();
    give(out, {slab.capacity(), intptr_t(&slab.id(0))});
    for (int c = 0; c < slab.columns(); ++c) out[2 + c] = intptr_t(slab.at(c, 0));
  });
}

TBEGEN_KV_API int64_t kv_moves(Outcome* outcome, Handle* handle) {
  return outcome->of([&] { return handle->store.moves(); });
}

// `access` has a byte for each table.
TBEGEN_KV_API void kv_acquire(Outcome* outcome, Handle* handle, const Request* request,
                              const Access* access, int64_t step, Slot* slots) {
  outcome->of([&] { handle->store.acquire(*request, access, uint32_t(step), slots); });
}

TBEGEN_KV_API void kv_release(Outcome* outcome, Handle* handle) {
  outcome->of([&] { handle->store.release(); });
}

TBEGEN_KV_API void kv_prefetch(Outcome* outcome, Handle* handle, const Request* request) {
  outcome->of([&] { handle->store.prefetch(*request); });
}

TBEGEN_KV_API void kv_read(Outcome* outcome, Handle* handle, int64_t table, const int64_t* ids,
                           int64_t count, int64_t column, char* out) {
  Store& store = handle->store;
  outcome->of([&] { store.table(table).read(ids, count, int(column), out, store.threads()); });
}

TBEGEN_KV_API void kv_write(Outcome* outcome, Handle* handle, int64_t table, const int64_t* ids,
                            int64_t count, const char* weights, int64_t step) {
  Store& store = handle->store;
  outcome->of([&] {
    store.table(table).write(ids, count, weights, uint32_t(step), store.threads());
    store.check();
  });
}

TBEGEN_KV_API void kv_erase(Outcome* outcome, Handle* handle, int64_t table, const int64_t* ids,
                            int64_t count) {
  outcome->of([&] {
    handle->store.check();
    handle->store.exclusive(table).erase(ids, count);
  });
}

// `expire` has a byte for each table.
TBEGEN_KV_API int64_t kv_evict(Outcome* outcome, Handle* handle, int64_t step, const bool* expire) {
  return outcome->of([&] { return handle->store.evict(uint32_t(step), expire); });
}

TBEGEN_KV_API int64_t kv_flush(Outcome* outcome, Handle* handle) {
  return outcome->of([&] { return handle->store.flush(); });
}

TBEGEN_KV_API void kv_clear(Outcome* outcome, Handle* handle) {
  outcome->of([&] { handle->store.clear(); });
}

// Gives the members of Stats, then the generation.
TBEGEN_KV_API void kv_table_stats(Outcome* outcome, Handle* handle, int64_t table, int64_t* out) {
  outcome->of([&] {
    const Stats s = handle->store.table(table).stats();
    give(out, {s.rows, s.resident_rows, s.bytes, s.hits, s.misses, s.evicted, s.written_back,
               handle->store.table(table).generation()});
  });
}

TBEGEN_KV_API void kv_store_stats(Outcome* outcome, Handle* handle, int64_t* out) {
  outcome->of([&] {
    const WriteQueue::Depth depth = handle->store.queue_depth();
    give(out, {depth.rows, depth.bytes, handle->store.backing_bytes()});
  });
}

// Returns the number of rows, or -1 at the end. Gives the addresses of their ids and records.
TBEGEN_KV_API int64_t kv_next_page(Outcome* outcome, Handle* handle, int64_t table,
                                   int64_t is_first, int64_t changed_only, int64_t* out) {
  return outcome->of([&]() -> int64_t {
    Scan& scan = handle->scan;
    if (is_first) scan = {};
    if (!handle->store.exclusive(table).next_page(scan.cursor, changed_only, scan.page)) {
      scan = {};
      return -1;
    }
    give(out, {intptr_t(scan.page.ids.data()), intptr_t(scan.page.bytes.data())});
    return scan.page.ids.size();
  });
}

// Returns their number, or -1 if they are not known. Gives their address.
TBEGEN_KV_API int64_t kv_deletions(Outcome* outcome, Handle* handle, int64_t table, int64_t* out) {
  return outcome->of([&]() -> int64_t {
    const std::vector<int64_t>* ids = handle->store.exclusive(table).deletions();
    if (ids) *out = intptr_t(ids->data());
    return ids ? int64_t(ids->size()) : -1;
  });
}

// Returns the number of pairs of id and count. Gives their address.
TBEGEN_KV_API int64_t kv_sightings(Outcome* outcome, Handle* handle, int64_t table, int64_t* out) {
  return outcome->of([&]() -> int64_t {
    auto& entries = handle->scan.sightings = handle->store.exclusive(table).sightings().entries();
    *out = intptr_t(entries.data());
    return entries.size();
  });
}

TBEGEN_KV_API void kv_add_sightings(Outcome* outcome, Handle* handle, int64_t table,
                                    const Sightings::Entry* entries, int64_t count) {
  outcome->of([&] {
    Table& target = handle->store.exclusive(table);
    for (int64_t i = 0; target.policy().admit_after > 1 && i < count; ++i) {
      target.sightings().add(entries[i].id, entries[i].count);
    }
  });
}

TBEGEN_KV_API void kv_restore(Outcome* outcome, Handle* handle, int64_t table, const int64_t* ids,
                              int64_t count, const char* saved) {
  Store& store = handle->store;
  outcome->of([&] { store.table(table).restore(ids, count, saved, store.threads()); });
}

TBEGEN_KV_API void kv_mark_saved(Outcome* outcome, Handle* handle, int64_t table) {
  outcome->of([&] { handle->store.exclusive(table).mark_saved(); });
}

}  // namespace tbegen::kv
