// How a quantised row holds its numbers. In every format, a row of zero bytes is a row of zeros.
#pragma once

#include "common/types.h"

namespace tbegen {

// A float16 scale, a float16 bias, then unsigned codes, the first in a byte's lowest bits.
template <int Bits>
struct AffineRows {
  static constexpr int kBits = Bits;
  static constexpr int kHeaderBytes = 4;
};

// A sign, an exponent and a mantissa in a byte, with subnormals and with no infinity or NaN.
template <int ExponentBits, int Bias>
struct Float8Rows {
  static constexpr int kBits = 8;
  static constexpr int kHeaderBytes = 0;

  // For one code or a vector of them. No subnormal float arises, so none is slow or flushed.
  template <class Float, class Word>
  static TBEGEN_INLINE Float decode(Word code) {
    const Word rebiased = ((code & 0x7Fu) << (16 + ExponentBits)) + ((127u - Bias) << 23);
    const Float normal = bit_cast<Float>(rebiased);
    // The smaller of the two exactly when the exponent is 0.
    const Float subnormal = normal + normal - bit_cast<float>((128u - Bias) << 23);
    const Float size = subnormal < normal ? subnormal : normal;
    return bit_cast<Float>(bit_cast<Word>(size) | (code & 0x80u) << 24);
  }
};

template <class T>
struct FloatRows {
  using Number = T;
  static constexpr int kBits = 8 * sizeof(T);
  static constexpr int kHeaderBytes = 0;
};

template <class T, class = void>
constexpr bool kIsRowFormat = false;
template <class T>
constexpr bool kIsRowFormat<T, std::void_t<decltype(T::kHeaderBytes)>> = true;

}  // namespace tbegen
