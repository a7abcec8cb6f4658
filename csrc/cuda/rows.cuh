// Where an id's row is, and how a lane reads its numbers: in a float table, or in a row format.
#pragma once

#include "common/row_formats.h"
#include "cuda/batch.cuh"
#include "cuda/pack.cuh"

namespace tbegen::cuda {

// `Count` bytes from an address that is a multiple of `Alignment`.
template <int Count, int Alignment>
struct Bytes {
  uint32_t words[ceil_div(Count, 4)];

  static TBEGEN_INLINE Bytes load(const uint8_t* from) {
    if constexpr (Alignment > 1) {
      using Halves = Pack<Float16, Count / 2>;
      return bit_cast<Bytes>(Halves::template load<Access::kReadOnly, Alignment == Count>(
          reinterpret_cast<const Float16*>(from)));
    } else {
      Bytes bytes{};
#pragma unroll
      for (int i = 0; i < Count; ++i) bytes.words[0] |= uint32_t(__ldg(from + i)) << 8 * i;
      return bytes;
    }
  }

  template <int CodeBits>
  TBEGEN_INLINE uint32_t code(int i) const {
    return words[i * CodeBits / 32] >> (i * CodeBits % 32) & ((1u << CodeBits) - 1);
  }
};

// A lane's `N` numbers. Like a Pack, it stays as stored until it is used.
template <class Format, int N>
struct Encoded;

template <int CodeBits, int N>
struct Encoded<AffineRows<CodeBits>, N> {
  static constexpr int kAccess = ceil_div(N * CodeBits, 8);
  static_assert(kAccess <= 4, "the header leaves codes aligned to four bytes at most");

  Bytes<4, kAccess> header;
  Bytes<kAccess, kAccess> codes;

  static TBEGEN_INLINE Encoded load(const uint8_t* row, int column) {
    Encoded got{Bytes<4, kAccess>::load(row),
                Bytes<kAccess, kAccess>::load(row + 4 + column * CodeBits / 8)};
    if constexpr (N * CodeBits < 8) got.codes.words[0] >>= column * CodeBits % 8;
    return got;
  }

  TBEGEN_INLINE float operator[](int i) const {
    const Pack<Float16, 2> scale_and_bias{{header.words[0]}};
    // Converts without the slow conversion unit: floats from 2^23 on are whole numbers.
    const float code = bit_cast<float>(codes.template code<CodeBits>(i) | 0x4B000000u) - 0x1p23f;
    return fmaf(code, scale_and_bias[0], scale_and_bias[1]);
  }
};

template <int ExponentBits, int Bias, int N>
struct Encoded<Float8Rows<ExponentBits, Bias>, N> {
  Bytes<N, N> codes;

  static TBEGEN_INLINE Encoded load(const uint8_t* row, int column) {
    return {Bytes<N, N>::load(row + column)};
  }

  TBEGEN_INLINE float operator[](int i) const {
    return Float8Rows<ExponentBits, Bias>::template decode<float>(codes.template code<8>(i));
  }
};

template <class T, int N>
struct Encoded<FloatRows<T>, N> : Pack<T, N> {
  static TBEGEN_INLINE Encoded load(const uint8_t* row, int column) {
    return {Pack<T, N>::template load<Access::kReadOnly>(reinterpret_cast<const T*>(row) + column)};
  }
};

// `address_of` is for ids that count: neither padding nor bad.
template <class Config, class W, class Format = typename W::Format>
struct Rows {
  using Row = Encoded<Format, W::kVector>;

  static TBEGEN_INLINE bool counts(const DeviceTable& table, int64_t id) {
    return has_row(table, id) || table.encoding.is_pruned_id(id);
  }

  // Null for a pruned row.
  static TBEGEN_INLINE const void* address_of(const DeviceTable& table, int64_t id) {
    const Encoding& encoding = table.encoding;
    const uint32_t row = encoding.remapping && id >= 0 ? __ldg(encoding.remapping + id) : id;
    if (row >= encoding.stored_rows) return nullptr;
    return static_cast<const uint8_t*>(table.weight) + int64_t(row) * encoding.row_bytes;
  }

  static TBEGEN_INLINE Row load(const void* address, int column) {
    return Row::load(static_cast<const uint8_t*>(address), column);
  }
};

template <class Config, class W>
struct Rows<Config, W, void> {
  using Weight = typename Config::Weight;
  using Row = Pack<Weight, W::kVector>;

  static TBEGEN_INLINE bool counts(const DeviceTable& table, int64_t id) {
    return has_row(table, id);
  }

  static TBEGEN_INLINE const void* address_of(const DeviceTable& table, int64_t id) {
    return static_cast<const Weight*>(table.weight) + int64_t(uint32_t(id)) * W::kDim;
  }

  static TBEGEN_INLINE Row load(const void* address, int column) {
    return Row::template load<Access::kReadOnly>(static_cast<const Weight*>(address) + column);
  }
};

}  // namespace tbegen::cuda
