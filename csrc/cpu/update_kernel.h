// The CPU update: sums each row's gradient and runs the optimizer on it, in one pass.
#pragma once

#include <algorithm>

#include "common/state.h"
#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace tbegen::cpu {

// How far to prefetch: enough lines to cover the memory's latency, and few enough to stay in the
// first cache.
constexpr int rows_ahead(int lines_per_row) {
  return std::clamp(128 / lines_per_row, 2, kLookahead);
}

// One row, as the generated optimizer sees it.
template <class Config, int Dim>
class Row {
 public:
  static constexpr int kDim = Dim;
  using States = typename Config::Optimizer::States;

  Floats grad[kVectors<Dim>];

  TBEGEN_INLINE Row(const Table& table, uint32_t row, uint64_t step_key)
      : table_(table),
        row_(row),
        noise_key_(rounding::row_key(step_key, table.name_hash, table.ids[row])) {}

  template <int Slot = 0>
  static constexpr int lines() {
    if constexpr (Slot == States::kCount) {
      return kLines<Dim, Weight>;
    } else {
      using T = typename SlotOf<Slot, States>::Type;
      return kLines<kSize<Slot>, T> + lines<Slot + 1>();
    }
  }

  static TBEGEN_INLINE void prefetch(const Table& table, uint64_t row) {
    prefetch_row<Dim, Weight, true>(static_cast<Weight*>(table.weight), row * Dim);
    unrolled<States::kCount>([&](auto slot) TBEGEN_LAMBDA {
      using T = typename SlotOf<slot, States>::Type;
      prefetch_row<kSize<slot>, T, true>(static_cast<T*>(table.state[slot]), row * kSize<slot>);
    });
  }

  template <int Slot>
  TBEGEN_INLINE float get() const {
    return load<1>(state<Slot>())[0];
  }

  template <int Slot>
  TBEGEN_INLINE void set(float value) const {
    Writer<1>{*this, 0}.template set<Slot>(value);
  }

  template <class Op, class F>
  TBEGEN_INLINE float reduce(Op op, F&& f) const {
    const Floats identity = math::splat<Floats>(Op::kIdentity);
    Floats total = identity;
    each_vector<Dim>([&](int v, auto lanes) TBEGEN_LAMBDA {
      Floats x = math::splat<Floats>(f(element<lanes>(v)));
      if constexpr (lanes < kLanes) x = lane_numbers() < uint32_t(lanes) ? x : identity;
      total = kVectors<Dim> <= 16 && v == 0 ? x : op(total, x);
    });
    return fold_lanes<Dim>(op, total);
  }

  template <class F>
  TBEGEN_INLINE void rewrite(F&& f) const {
    each_vector<Dim>([&](int v, auto lanes) TBEGEN_LAMBDA {
      const Writer<lanes> writer{*this, v * kLanes};
      f(element<lanes>(v), writer);
    });
  }

 private:
  using Weight = typename Config::Weight;

  template <int Slot>
  static constexpr int kSize = SlotOf<Slot, States>::kPerRow ? 1 : Dim;

  template <int Count>
  struct Writer {
    const Row& row;
    int column;

    template <class X>
    TBEGEN_INLINE void set_weight(X value) const {
      write(row.weight(), 0, math::splat<Floats>(value));
    }

    template <int Slot, class X>
    TBEGEN_INLINE void set(X value) const {
      write(row.template state<Slot>(), Slot + 1, math::splat<Floats>(value));
    }

    template <class T>
    TBEGEN_INLINE void write(T* to, int stream, Floats value) const {
      if constexpr (Config::kStochasticRounding) {
        const Bits columns = lane_numbers() + uint32_t(column);
        store<Count>(to + column, value, rounding::noise(row.noise_key_, stream, columns));
      } else {
        store<Count>(to + column, value);
      }
    }
  };

  TBEGEN_INLINE Weight* weight() const { return static_cast<Weight*>(table_.weight) + row_ * Dim; }

  template <int Slot>
  TBEGEN_INLINE auto* state() const {
    using T = typename SlotOf<Slot, States>::Type;
    return static_cast<T*>(table_.state[Slot]) + row_ * kSize<Slot>;
  }

  // The compiler drops the loads that a pass does not use.
  template <int Count>
  TBEGEN_INLINE Element<Floats, States> element(int v) const {
    Element<Floats, States> e;
    e.weight = load<Count>(weight() + v * kLanes);
    e.grad = grad[v];
    unrolled<States::kCount>([&](auto slot) TBEGEN_LAMBDA {
      if constexpr (!SlotOf<slot, States>::kPerRow) {
        e.state[slot] = load<Count>(this->template state<slot>() + v * kLanes);
      }
    });
    return e;
  }

  const Table& table_;
  const uint64_t row_;
  const uint32_t noise_key_;
};

// Adds up the gradients of a range of entries, in order.
template <int Dim>
struct GradientSum {
  static constexpr int kAhead = rows_ahead(kLines<Dim, float>);

  const Entry* entries;
  const float* grad;
  int64_t stride;
  const WeightedSource* weighted;

  TBEGEN_INLINE void operator()(uint32_t begin, uint32_t end, Floats* total) const {
    each_vector<Dim>([&](int v, auto) TBEGEN_LAMBDA { total[v] = Floats{}; });
    if (weighted) return add<true>(begin, end, total);
    add<false>(begin, end, total);
  }

  TBEGEN_INLINE WeightedSource source(uint32_t i, bool is_weighted) const {
    return is_weighted ? weighted[entries[i].source()] : WeightedSource{entries[i].source(), 1.f};
  }

  TBEGEN_INLINE void prefetch(uint32_t i, bool is_weighted) const {
    prefetch_row<Dim>(grad, source(i, is_weighted).source * stride);
  }

  template <bool Weighted>
  TBEGEN_INLINE void add(uint32_t i, uint32_t end, Floats* total) const {
    do {
      prefetch(i + kAhead, Weighted);
      const WeightedSource from = source(i, Weighted);
      const float* row = grad + from.source * stride;
      each_vector<Dim>([&](int v, auto lanes) TBEGEN_LAMBDA {
        const Floats x = load<lanes>(row + v * kLanes);
        total[v] += Weighted ? from.weight * x : x;
      });
    } while (++i < end);
  }
};

// A hot row is summed in slices of this many occurrences, which keeps its rounding error small.
constexpr uint32_t kSlice = 256;

template <int Dim>
__attribute__((noinline)) void sum_slices(GradientSum<Dim> sum, uint32_t begin, uint32_t end,
                                          Floats* total) {
  each_vector<Dim>([&](int v, auto) TBEGEN_LAMBDA { total[v] = Floats{}; });
  for (; begin < end; begin += kSlice) {
    Floats slice[kVectors<Dim>];
    sum(begin, end - begin < kSlice ? end : begin + kSlice, slice);
    each_vector<Dim>([&](int v, auto) TBEGEN_LAMBDA { total[v] += slice[v]; });
  }
}

template <class Config, int Dim>
void update(const UpdateArgs& args) {
  using Optimizer = typename Config::Optimizer;
  using ThisRow = Row<Config, Dim>;
  constexpr int kAhead = rows_ahead(ThisRow::lines());

  // Copies, so that the stores below cannot be taken to change them.
  const Table table = *args.table;
  const auto scalars = *static_cast<const typename Optimizer::Scalars*>(args.scalars);
  const GradientSum<Dim> sum{args.entries, args.grad, args.grad_stride, args.weighted};
  const uint32_t* const starts = args.run_starts;
  const uint64_t step_key = args.step_key;

  for (int i = 0; i < sum.kAhead; ++i) sum.prefetch(i, sum.weighted);
  for (int run = 0; run < kAhead; ++run) ThisRow::prefetch(table, sum.entries[starts[run]].row());
  for (int64_t run = 0, runs = args.runs; run < runs; ++run) {
    ThisRow::prefetch(table, sum.entries[starts[run + kAhead]].row());
    const uint32_t begin = starts[run], end = starts[run + 1];
    ThisRow row(table, sum.entries[begin].row(), step_key);
    if (__builtin_expect(end - begin <= kSlice, 1)) {
      sum(begin, end, row.grad);
    } else {
      Floats total[kVectors<Dim>];
      sum_slices(sum, begin, end, total);
      each_vector<Dim>([&](int v, auto) TBEGEN_LAMBDA { row.grad[v] = total[v]; });
    }
    Optimizer::update(row, scalars);
  }
}

}  // namespace tbegen::cpu
