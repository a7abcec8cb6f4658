// What `tbegen bench kv` compares the stores with: a std::unordered_map of vectors.
#include <unordered_map>
#include <vector>

#include "kv/parallel.h"
#include "kv/torch/arguments.h"

namespace tbegen::kv {
namespace {

struct Map {
  int64_t dim;
  std::unordered_map<int64_t, std::vector<float>> rows;
};

int64_t open_map(int64_t dim) { return Handles<Map>::add(std::make_shared<Map>(Map{dim, {}})); }

void close_map(int64_t handle) { Handles<Map>::close(handle); }

void read_rows(int64_t handle, Tensor wanted, Tensor out) {
  const auto map = Handles<Map>::get(handle);
  const Items<int64_t> ids(wanted);
  const Items<float> rows(out, ids.count * map->dim);
  each_piece(cpu::available_threads(), ids.count, 2048, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      float* const row = rows.data + i * map->dim;
      const auto found = map->rows.find(ids.data[i]);
      found == map->rows.end() ? std::fill_n(row, map->dim, 0.0f)
                               : std::copy_n(found->second.data(), map->dim, row);
    }
  });
}

void write_rows(int64_t handle, Tensor written, Tensor weights) {
  const auto map = Handles<Map>::get(handle);
  const Items<int64_t> ids(written);
  const Items<float> rows(weights, ids.count * map->dim);
  for (int64_t i = 0; i < ids.count; ++i) {
    map->rows[ids.data[i]].assign(rows.data + i * map->dim, rows.data + (i + 1) * map->dim);
  }
}

const Ops ops{
    {"open(int dim) -> int", TORCH_BOX(&open_map)},
    {"close(int handle) -> ()", TORCH_BOX(&close_map)},
    {"read(int handle, Tensor ids, Tensor(a!) out) -> ()", TORCH_BOX(&read_rows)},
    {"write(int handle, Tensor ids, Tensor rows) -> ()", TORCH_BOX(&write_rows)},
};

}  // namespace
}  // namespace tbegen::kv
