// Sums the gradients of a row's occurrences. The order is fixed: it decides the result's bits.
#pragma once

#include "cpu/kernels.h"
#include "cpu/prefetch.h"

namespace tbegen::cpu {

template <class Tuning, int Dim>
class GradientSum {
 public:
  TBEGEN_INLINE GradientSum(const Gradients& gradients, const Entry* entries)
      : gradients_(gradients), entries_(entries) {}

  TBEGEN_INLINE void prefetch_first() const {
    for (int i = 0; i < kAhead; ++i) {
      prefetch_row<kBytes, kLevel>(uintptr_t(row_of(source(i, gradients_.weighted))));
    }
  }

  TBEGEN_INLINE void of_one(size_t i, Floats* total) const {
    gradients_.weighted ? add<true, true>(i, total) : add<false, true>(i, total);
  }

  // Of at most kSlice entries, and at least one.
  TBEGEN_INLINE void of_slice(size_t begin, size_t end, Floats* total) const {
    of_one(begin, total);
    if (gradients_.weighted) {
      while (++begin < end) add<true, false>(begin, total);
    } else {
      while (++begin < end) add<false, false>(begin, total);
    }
  }

  __attribute__((noinline)) static void of_slices(GradientSum sum, uint32_t begin, uint32_t end,
                                                  Floats* total) {
    each_vector<Dim>([&](int v, auto) TBEGEN_LAMBDA { total[v] = Floats{}; });
    for (; begin < end; begin += kSlice) {
      Floats slice[kVectors<Dim>];
      sum.of_slice(begin, std::min(begin + kSlice, end), slice);
      each_vector<Dim>([&](int v, auto) TBEGEN_LAMBDA { total[v] += slice[v]; });
    }
  }

 private:
  static constexpr int kBytes = Dim * sizeof(float);
  using Ahead =
      Lookahead<Tuning::kUpdatePrefetchLevel, Tuning::kUpdatePrefetchLines, kLines<kBytes>>;
  static constexpr int kAhead = Ahead::kRows;
  static_assert(kAhead <= kLookahead);
  // Narrow gradients mostly come from the second cache already.
  static constexpr int kLevel = Ahead::kIsWide ? Tuning::kUpdatePrefetchLevel : 1;

  TBEGEN_INLINE WeightedSource source(size_t i, bool is_weighted) const {
    const uint32_t source = entries_[i].source();
    return is_weighted ? gradients_.weighted[source] : WeightedSource{source, 1.f};
  }

  TBEGEN_INLINE const float* row_of(WeightedSource from) const {
    return gradients_.rows + from.source * gradients_.stride;
  }

  template <bool Weighted, bool First>
  TBEGEN_INLINE void add(size_t i, Floats* total) const {
    const WeightedSource from = source(i, Weighted);
    const float* const row = row_of(from);
    const auto later = uintptr_t(row_of(source(i + kAhead, Weighted)));
    each_vector<Dim>([&](int v, auto lanes) TBEGEN_LAMBDA {
      prefetch_line_of<float, kLevel>(later, v);
      const Floats x = load<lanes>(row + v * kLanes);
      total[v] = (First ? Floats{} : total[v]) + (Weighted ? from.weight * x : x);
    });
    prefetch_row_end<kBytes, kLevel>(later);
  }

  const Gradients gradients_;
  const Entry* const entries_;
};

template <class Config, int Dim>
void sum_each_slice(const Gradients& gradients, const Entry* entries, uint32_t count, float* sums) {
  const GradientSum<typename Config::CpuTuning, Dim> sum(gradients, entries);
  for (uint32_t begin = 0; begin < count; begin += kSlice, sums += Dim) {
    Floats total[kVectors<Dim>];
    sum.of_slices(sum, begin, std::min(begin + kSlice, count), total);
    each_vector<Dim>([&](int v, auto lanes)
                         TBEGEN_LAMBDA { store<lanes>(sums + v * kLanes, total[v]); });
  }
}

}  // namespace tbegen::cpu
