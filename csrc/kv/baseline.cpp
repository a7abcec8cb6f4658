// What `tbegen bench kv` compares the stores with: a std::unordered_map of vectors.
#include <unordered_map>
#include <vector>

#include "kv/api.h"
#include "kv/parallel.h"

using tbegen::kv::Outcome;

namespace {

struct Map {
  int64_t dim;
  std::unordered_map<int64_t, std::vector<float>> rows;
};

}  // namespace

TBEGEN_KV_API Map* map_open(Outcome* outcome, int64_t dim) {
  return outcome->of([&] { return new Map{dim, {}}; });
}

TBEGEN_KV_API void map_close(Outcome* outcome, Map* map) {
  outcome->of([&] { delete map; });
}

TBEGEN_KV_API void map_read(Outcome* outcome, const Map* map, const int64_t* ids, int64_t count,
                            float* out) {
  const auto read = [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      float* const row = out + i * map->dim;
      const auto found = map->rows.find(ids[i]);
      found == map->rows.end() ? std::fill_n(row, map->dim, 0.0f)
                               : std::copy_n(found->second.data(), map->dim, row);
    }
  };
  outcome->of([&] { tbegen::kv::each_piece(tbegen::cpu::available_threads(), count, 2048, read); });
}

TBEGEN_KV_API void map_write(Outcome* outcome, Map* map, const int64_t* ids, int64_t count,
                             const float* rows) {
  outcome->of([&] {
    for (int64_t i = 0; i < count; ++i) {
      map->rows[ids[i]].assign(rows + i * map->dim, rows + (i + 1) * map->dim);
    }
  });
}
