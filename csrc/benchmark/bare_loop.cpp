// The memory traffic of a step with none of its work: it visits a byte in each cache line of rows
// that are already distinct and sorted.
#include <algorithm>
#include <cstdint>

#include "cpu/threads.h"

namespace {

constexpr uintptr_t kLine = 64;
constexpr int64_t kLinesAhead = 128, kBurstLines = 16;

// A table's weights, or one of its states.
struct Array {
  uintptr_t start, row_bytes;
};

struct Task {
  int64_t table, begin, end;
};

// Calls f with the row's first byte in each line that it covers.
template <class F>
inline void each_line(Array array, uint32_t row, F f) {
  uintptr_t at = array.start + row * array.row_bytes;
  const uintptr_t end = at + array.row_bytes;
  for (; at < end; at = (at | (kLine - 1)) + 1) f(reinterpret_cast<volatile char*>(at));
}

template <class F>
void visit(const Array* arrays, int count, const uint32_t* rows, int64_t size, F f) {
  int64_t lines = 0;
  for (int a = 0; a < count; ++a) lines += (arrays[a].row_bytes + kLine - 1) / kLine;
  const int64_t ahead = std::max<int64_t>(1, kLinesAhead / lines);
  const int64_t burst = std::max<int64_t>(1, kBurstLines / lines);
  const auto each = [&](int64_t from, int64_t length, auto g) {
    const int64_t to = std::min(size, from + length);
    for (int a = 0; a < count; ++a) {
      const Array array = arrays[a];
      for (int64_t i = from; i < to; ++i) each_line(array, rows[i], g);
    }
  };
  const auto fetch = [](volatile char* at) {
    __builtin_prefetch(const_cast<char*>(at), 0, 2);
    asm volatile("");  // GCC deletes a call that does nothing but prefetch
  };
  each(0, ahead, fetch);
  for (int64_t i = 0; i < size; i += burst) {
    each(i + ahead, burst, fetch);
    each(i, burst, f);
  }
}

}  // namespace

// `arrays` has `per_table` for each table, its weights first. Reads those rows of the weights, or
// with `rewrite` adds one to a byte in each line of those rows of every array.
extern "C" __attribute__((visibility("default"))) void tbegen_bare_loop(
    const void* arrays, int per_table, const uint32_t* rows, const void* tasks, int64_t count,
    bool rewrite) {
  tbegen::cpu::each_task(tbegen::cpu::available_threads(), count, [&](size_t index, int) {
    const Task task = static_cast<const Task*>(tasks)[index];
    const Array* const own = static_cast<const Array*>(arrays) + task.table * per_table;
    const int64_t size = task.end - task.begin;
    if (rewrite) {
      visit(own, per_table, rows + task.begin, size, [](volatile char* at) { *at = *at + 1; });
    } else {
      visit(own, 1, rows + task.begin, size, [](volatile char* at) { (void)char(*at); });
    }
  });
}
