// Where an id's row is, and how its numbers are read: in a float table, or in a row format.
#pragma once

#include "common/row_formats.h"
#include "cpu/prefetch.h"

namespace tbegen::cpu {

// `Count` codes from `column` on, one in each lane. No byte past the last code is touched.
template <int Count, int CodeBits>
TBEGEN_INLINE Bits load_codes(const uint8_t* codes, int column) {
  constexpr int kBytes = ceil_div(Count * CodeBits, 8);
  const uint8_t* const from = codes + column * CodeBits / 8;
#if defined(__AVX512F__)
  if constexpr (kBytes == 16) return Bits(_mm512_cvtepu8_epi32(_mm_loadu_si128((__m128i_u*)from)));
#elif defined(__AVX2__)
  if constexpr (CodeBits == 8 && kBytes == 8) {
    return Bits(_mm256_cvtepu8_epi32(_mm_loadl_epi64((__m128i_u*)from)));
  }
#endif
  const Bits first_bit = lane_numbers() * CodeBits;
  Bits words{};
  unrolled<ceil_div(kBytes, 4)>([&](auto w) TBEGEN_LAMBDA {
    uint32_t word = 0;
    memcpy(&word, from + 4 * w, kBytes - 4 * w < 4 ? kBytes - 4 * w : 4);
    words = first_bit >= 32u * w ? Bits{} + word : words;
  });
  return words >> (first_bit & 31u) & ((1u << CodeBits) - 1);
}

template <class Format>
struct Decoder;

template <int CodeBits>
struct Decoder<AffineRows<CodeBits>> {
  TBEGEN_INLINE explicit Decoder(const uint8_t* row) : codes(row + 4) {
    uint32_t header;
    memcpy(&header, row, sizeof header);
    using Pairs = uint32_t __attribute__((vector_size(2 * kLanes)));
    const Floats both = widen(Halves(Pairs{header}), Float16{});
    scale = both[0], bias = both[1];
  }

  // A code times the scale is exact, so a fused multiply-add gives the same bits.
  template <int Count>
  TBEGEN_INLINE Floats read(int column) const {
    const Floats x =
        __builtin_convertvector(Integers(load_codes<Count, CodeBits>(codes, column)), Floats);
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(x, _mm512_set1_ps(scale), _mm512_set1_ps(bias));
#elif defined(__AVX2__) && defined(__FMA__)
    return _mm256_fmadd_ps(x, _mm256_set1_ps(scale), _mm256_set1_ps(bias));
#else
    return x * scale + bias;
#endif
  }

  const uint8_t* codes;
  float scale, bias;
};

template <int ExponentBits, int Bias>
struct Decoder<Float8Rows<ExponentBits, Bias>> {
  template <int Count>
  TBEGEN_INLINE Floats read(int column) const {
    return Float8Rows<ExponentBits, Bias>::template decode<Floats>(
        load_codes<Count, 8>(codes, column));
  }

  const uint8_t* codes;
};

template <class T>
struct Decoder<FloatRows<T>> {
  // Through a copy, because a row of bytes may start anywhere.
  template <int Count>
  TBEGEN_INLINE Floats read(int column) const {
    std::conditional_t<sizeof(T) == 2, Halves, Floats> numbers{};
    memcpy(&numbers, bytes + column * sizeof(T), Count * sizeof(T));
    if constexpr (sizeof(T) == 2) {
      return widen(numbers, T{});
    } else {
      return numbers;
    }
  }

  const uint8_t* bytes;
};

// Stands in for a pointer into a row of floats.
template <class Format>
struct EncodedRow {
  TBEGEN_INLINE EncodedRow operator+(int columns) const { return {decoder, column + columns}; }

  Decoder<Format> decoder;
  int column;
};

template <int Count, class Format>
TBEGEN_INLINE Floats load(EncodedRow<Format> from) {
  const Floats x = from.decoder.template read<Count>(from.column);
  return Count == kLanes ? x : lane_numbers() < Count ? x : Floats{};
}

// `Weight` is the type of a float table's numbers, or a row format.
template <class Weight, int Dim, bool = kIsRowFormat<Weight>>
class Rows {
 public:
  static constexpr int kBytes = Dim * sizeof(Weight);

  TBEGEN_INLINE explicit Rows(const Table& table)
      : weight_(static_cast<const Weight*>(table.weight)) {}

  TBEGEN_INLINE bool is_pruned_id(uint64_t) const { return false; }
  TBEGEN_INLINE bool are_remapped() const { return false; }
  TBEGEN_INLINE const Weight* operator[](uint64_t id) const { return weight_ + id * Dim; }
  TBEGEN_INLINE uintptr_t address(uint64_t id) const { return uintptr_t(weight_) + id * kBytes; }
  TBEGEN_INLINE void prefetch_remapping(uint64_t) const {}

  template <int Level>
  TBEGEN_INLINE void prefetch(uint64_t id) const {
    prefetch_row<kBytes, Level>(address(id));
  }

 private:
  const Weight* const weight_;
};

template <class Format, int Dim>
class Rows<Format, Dim, true> {
 public:
  static constexpr int kBytes = Format::kHeaderBytes + ceil_div(Dim * Format::kBits, 8);

  TBEGEN_INLINE explicit Rows(const Table& table)
      : bytes_(static_cast<const uint8_t*>(table.weight)),
        ids_(table.rows),
        encoding_(table.encoding) {}

  TBEGEN_INLINE bool is_pruned_id(uint64_t id) const { return encoding_.is_pruned_id(id); }
  TBEGEN_INLINE bool are_remapped() const { return encoding_.remapping; }

  TBEGEN_INLINE EncodedRow<Format> operator[](uint64_t id) const {
    return {Decoder<Format>{address_of(id)}, 0};
  }

  template <int Level>
  TBEGEN_INLINE void prefetch(uint64_t id) const {
    const uintptr_t address =
        are_remapped() ? uintptr_t(address_of(id)) : uintptr_t(bytes_) + id * encoding_.row_bytes;
    prefetch_lines<kBytes, Level>(address);
    cpu::prefetch<Level>(address + kBytes - 1);  // a row of bytes may start anywhere
  }

  TBEGEN_INLINE void prefetch_remapping(uint64_t id) const {
    cpu::prefetch<1>(uintptr_t(encoding_.remapping) + 4 * id);
  }

 private:
  // What a pruned id reads, which spares the loops a branch that nothing could predict.
  static inline uint8_t zeros_[kBytes];

  TBEGEN_INLINE const uint8_t* address_of(uint64_t id) const {
    const uint64_t row = are_remapped() && id < ids_ ? uint32_t(encoding_.remapping[id]) : id;
    return id < ids_ && row < encoding_.stored_rows ? bytes_ + row * encoding_.row_bytes : zeros_;
  }

  const uint8_t* const bytes_;
  const uint64_t ids_;
  const Encoding encoding_;
};

}  // namespace tbegen::cpu
