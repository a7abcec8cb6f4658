// The CPU lookup and its per-sample weights' gradient. Ids and offsets are checked as they are
// read.
#pragma once

#include <algorithm>

#include "cpu/kernels.h"
#include "cpu/rows.h"

namespace tbegen::cpu {

// Walks a span's ids, keeping later rows in flight across bag boundaries.
template <class Config, int Dim>
class RowReader {
 public:
  using Source = Rows<typename Config::Weight, Dim>;

  TBEGEN_INLINE explicit RowReader(const LookupArgs& args)
      : source_(*args.table),
        indices_(args.indices),
        rows_(args.table->rows),
        padding_(args.table->padding),
        last_(args.span.id_end - 1),
        ahead_(args.span.id_begin, args.span.id_end) {
    ahead_.start([&](int64_t i) TBEGEN_LAMBDA { prefetch_id<true>(i); });
  }

  // Calls f(position, read) for each id that counts, and returns their number. read(v, lanes) gives
  // a vector of the id's row.
  template <class F>
  TBEGEN_INLINE int64_t each_row(int64_t begin, int64_t end, F&& f) {
    int64_t counted = end - begin;
    for (int64_t i = begin; i < end; ++i) {
      ahead_.advance(i, [&](int64_t j) TBEGEN_LAMBDA { prefetch_id<!Ahead::kIsWide>(j); });
      [[maybe_unused]] uintptr_t later = 0;
      if constexpr (Ahead::kIsWide) {
        later = source_.address(indices_[std::min(i + Ahead::kRows, last_)]);
        prefetch_row_end<Source::kBytes, kLevel>(later);
      }
      const uint64_t id = indices_[i];
      if (__builtin_expect(id >= rows_ || id == padding_, 0) && !source_.is_pruned_id(id)) {
        bad_ids_ += id >= rows_;
        --counted;
        continue;
      }
      const auto row = source_[id];
      f(i, [&](int v, auto lanes) TBEGEN_LAMBDA {
        if constexpr (Ahead::kIsWide) prefetch_line_of<Weight, kLevel>(later, v);
        return load<lanes>(row + v * kLanes);
      });
    }
    return counted;
  }

  TBEGEN_INLINE int64_t outcome() const {
    return bad_ids_ && !Config::kSkipBadIds ? kBadInput : bad_ids_;
  }

 private:
  using Weight = typename Config::Weight;
  using Tuning = typename Config::CpuTuning;
  static constexpr int kLevel = Tuning::kLookupPrefetchLevel;
  using Ahead = Lookahead<kLevel, Tuning::kLookupPrefetchLines, kLines<Source::kBytes>,
                          !kIsRowFormat<Weight>>;

  template <bool Whole>
  TBEGEN_INLINE void prefetch_id(int64_t i) const {
    if (source_.are_remapped()) {
      source_.prefetch_remapping(indices_[std::min(i + Ahead::kRows, last_)]);
    }
    if constexpr (Whole) {
      source_.template prefetch<kLevel>(indices_[i]);
    } else {
      prefetch<kLevel>(source_.address(indices_[i]));
    }
  }

  const Source source_;
  const IdArray indices_;
  const uint64_t rows_;
  const uint64_t padding_;
  const int64_t last_;
  Ahead ahead_;
  int64_t bad_ids_ = 0;
};

// Writes the row whose vectors are vector_at(v, lanes).
template <int Dim, class Output, class F>
TBEGEN_INLINE void write_row(Output* out, [[maybe_unused]] bool streamed, F&& vector_at) {
  if constexpr (kCanStream<Dim, Output>) {
    if (streamed) {
      return each_vector<Dim>([&](int v, auto lanes)
                                  TBEGEN_LAMBDA { stream(out + v * kLanes, vector_at(v, lanes)); });
    }
  }
  each_vector<Dim>([&](int v, auto lanes)
                       TBEGEN_LAMBDA { store<lanes>(out + v * kLanes, vector_at(v, lanes)); });
}

// Calls f(begin, end, values) for each bag of the span; false if the offsets are malformed.
template <int Dim, class Value, class F>
TBEGEN_INLINE bool each_bag(const LookupArgs& args, F&& f) {
  const Span span = args.span;
  const IdArray offsets = args.offsets;
  const int64_t stride = args.value_stride;
  Value* values = static_cast<Value*>(args.values);
  const int64_t prefetch_end = kCanStream<Dim, Value> && args.streamed ? 0 : span.bag_end - 8;
  int64_t begin = span.id_begin;
  for (int64_t bag = span.bag_begin; bag < span.bag_end; ++bag, values += stride) {
    const int64_t end = offsets[bag + 1];
    if (end < begin || end > span.id_end) return false;
    // Bags are a whole output row apart, which the processor does not foresee.
    if (bag < prefetch_end)
      prefetch_row<Dim * sizeof(Value), 1, true>(uintptr_t(values + 8 * stride));
    f(begin, end, values);
    begin = end;
  }
  return true;
}

template <class Config, int Dim, bool Weighted>
int64_t pool(const LookupArgs& args) {
  using Output = typename Config::Output;
  RowReader<Config, Dim> reader(args);
  const float* const sample_weights = args.sample_weights;
  const bool streamed = args.streamed;
  const auto pool_bag = [&](int64_t begin, int64_t end, Output* out) TBEGEN_LAMBDA {
    Floats total[kVectors<Dim>];
    each_vector<Dim>([&](int v, auto) TBEGEN_LAMBDA { total[v] = Floats{}; });
    const int64_t count = reader.each_row(begin, end, [&](int64_t i, auto read) TBEGEN_LAMBDA {
      const float scale = Weighted ? sample_weights[i] : 1.f;
      each_vector<Dim>([&](int v, auto lanes) TBEGEN_LAMBDA {
        const Floats x = read(v, lanes);
        total[v] += Weighted ? scale * x : x;
      });
    });
    const float share = Config::kPooling == Pooling::kMean && count ? 1.f / count : 1.f;
    write_row<Dim>(out, streamed, [&](int v, auto) TBEGEN_LAMBDA {
      return Config::kPooling == Pooling::kMean ? total[v] * share : total[v];
    });
  };
  return each_bag<Dim, Output>(args, pool_bag) ? reader.outcome() : kBadInput;
}

// As in torch, a later id wins only if it is greater, so a NaN wins only by coming first.
template <class Config, int Dim, bool WithWinners>
int64_t pool_max(const LookupArgs& args) {
  using Output = typename Config::Output;
  RowReader<Config, Dim> reader(args);
  const Output* const first_value = static_cast<Output*>(args.values);
  float* const first_winner = reinterpret_cast<float*>(args.winners);
  const bool streamed = args.streamed;
  const auto pool_bag = [&](int64_t begin, int64_t end, Output* out) TBEGEN_LAMBDA {
    Floats best[kVectors<Dim>];
    Integers winners[kVectors<Dim>];
    each_vector<Dim>([&](int v, auto) TBEGEN_LAMBDA {
      best[v] = Floats{};
      winners[v] = Integers{} + kNoWinner;
    });
    bool is_first = true;
    reader.each_row(begin, end, [&](int64_t i, auto read) TBEGEN_LAMBDA {
      const Integers position = Integers{} + int32_t(i);
      if (std::exchange(is_first, false)) {
        return each_vector<Dim>([&](int v, auto lanes) TBEGEN_LAMBDA {
          best[v] = read(v, lanes);
          if constexpr (WithWinners) winners[v] = position;
        });
      }
      each_vector<Dim>([&](int v, auto lanes) TBEGEN_LAMBDA {
        const Floats x = read(v, lanes);
        if constexpr (WithWinners) winners[v] = x > best[v] ? position : winners[v];
        best[v] = x > best[v] ? x : best[v];
      });
    });
    write_row<Dim>(out, streamed, [&](int v, auto) TBEGEN_LAMBDA { return best[v]; });
    if constexpr (WithWinners) {
      write_row<Dim>(first_winner + (out - first_value), false,
                     [&](int v, auto) TBEGEN_LAMBDA { return Floats(winners[v]); });
    }
  };
  return each_bag<Dim, Output>(args, pool_bag) ? reader.outcome() : kBadInput;
}

template <class Config, int Dim>
int64_t gather(const LookupArgs& args) {
  RowReader<Config, Dim> reader(args);
  auto* out = static_cast<typename Config::Output*>(args.values);
  for (int64_t i = args.span.id_begin, end = args.span.id_end; i < end; ++i, out += Dim) {
    const bool found = reader.each_row(i, i + 1, [&](int64_t, auto read) TBEGEN_LAMBDA {
      write_row<Dim>(out, args.streamed, read);
    });
    if (!found) memset(static_cast<void*>(out), 0, Dim * sizeof *out);
  }
  return reader.outcome();
}

template <class Config, int Dim>
int64_t forward(const LookupArgs& args) {
  if constexpr (Config::kPooling == Pooling::kNone) {
    return gather<Config, Dim>(args);
  } else if constexpr (Config::kPooling == Pooling::kMax) {
    return args.winners ? pool_max<Config, Dim, true>(args) : pool_max<Config, Dim, false>(args);
  } else {
    return args.sample_weights ? pool<Config, Dim, true>(args) : pool<Config, Dim, false>(args);
  }
}

template <class Config, int Dim>
int64_t sample_weight_gradient(const LookupArgs& args) {
  using Output = typename Config::Output;
  RowReader<Config, Dim> reader(args);
  float* const result = args.sample_weight_gradient;
  const auto dot_bag = [&](int64_t begin, int64_t end, const Output* grad) TBEGEN_LAMBDA {
    for (int64_t i = begin; i < end; ++i) result[i] = 0.f;
    const int64_t count = reader.each_row(begin, end, [&](int64_t i, auto read) TBEGEN_LAMBDA {
      Floats dot{};
      each_vector<Dim>([&](int v, auto lanes) TBEGEN_LAMBDA {
        dot += read(v, lanes) * load<lanes>(grad + v * kLanes);
      });
      result[i] = fold_lanes<Dim>(math::Sum{}, dot);
    });
    if (Config::kPooling == Pooling::kMean && count) {
      for (int64_t i = begin; i < end; ++i) result[i] /= count;
    }
  };
  return each_bag<Dim, Output>(args, dot_bag) ? reader.outcome() : kBadInput;
}

}  // namespace tbegen::cpu
