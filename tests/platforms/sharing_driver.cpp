// Prints the largest share of a step's ids that one call of a kernel gets, if there are 64 threads.
//
// Usage: sharing_driver ROWS, with int64 ids of one table in the file `indices`.
#include <fstream>
#include <iostream>
#include <numeric>

#include "cpu/update.h"

namespace tbegen::cpu {

int available_threads() { return 64; }

void run_on_threads(int count, void (*body)(void*, int), void* context) {
  for (int thread = 0; thread < count; ++thread) body(context, thread);
}

uint32_t largest = 0;

uint32_t update(const UpdateArgs&, const RowList& list) {
  largest = std::max(largest, list.repeats ? list.rows[list.count - 1].source() : list.count);
  return kNoRow;
}

void sum_each_slice(const Gradients&, const Entry*, uint32_t count, float* sums) {
  largest = std::max(largest, count);
  std::fill_n(sums, ceil_div(count, kSlice), 0.f);
}

}  // namespace tbegen::cpu

int main(int, char** arguments) {
  using namespace tbegen;
  std::ifstream file("indices", std::ios::binary);
  std::vector<int64_t> ids;
  for (int64_t id; file.read(reinterpret_cast<char*>(&id), sizeof id);) ids.push_back(id);
  const int64_t count = ids.size();
  std::vector<int64_t> offsets(count + 1);
  std::iota(offsets.begin(), offsets.end(), 0);
  std::vector<float> grad(count);
  const Batch batch{{ids.data(), true},
                    {offsets.data(), true},
                    nullptr,
                    count,
                    count,
                    {{0, 0, count, 0, 1}},
                    grad.data(),
                    count};

  std::vector<Table> tables(1);
  tables[0].rows = std::stoul(arguments[1]);
  tables[0].padding = kNoRow;
  tables[0].dim = 1;
  const cpu::WidthKernels width{nullptr, nullptr, cpu::update, cpu::sum_each_slice, nullptr};
  const cpu::Kernels kernels{&width, [](const double*, double, void*) {}, 0, 0};
  cpu::Workspace workspace;
  cpu::run_update({Library{}, kernels, tables, {}}, {{batch}, {}, {false}, {}}, workspace);
  std::cout << double(cpu::largest) / count;
}
