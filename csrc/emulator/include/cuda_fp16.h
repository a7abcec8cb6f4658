// IEEE half precision conversions, in portable code.
#pragma once

#include <cstdint>
#include <cstring>

struct __half {
  unsigned short bits;
};

inline unsigned short __half_as_ushort(__half value) { return value.bits; }
inline __half __ushort_as_half(unsigned short bits) { return {bits}; }

inline float __half2float(__half value) {
  const uint32_t magnitude = value.bits & 0x7fff;
  float result = static_cast<float>(magnitude) * 0x1p-24f;  // Right for subnormals.
  if (magnitude >= 0x400) {
    const uint32_t rebias = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
    const uint32_t bits = (magnitude << 13) + (rebias << 23);
    std::memcpy(&result, &bits, sizeof result);
  }
  return value.bits & 0x8000 ? -result : result;
}

inline __half __float2half_rn(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  const uint32_t sign = bits >> 16 & 0x8000, magnitude = bits & 0x7fffffff;
  const uint32_t exponent = magnitude >> 23;
  const auto shift_to_even = [](uint32_t x, uint32_t shift) {
    return (x + (1u << (shift - 1)) - 1 + (x >> shift & 1)) >> shift;
  };
  if (magnitude > 0x7f800000) return {0x7fff};
  uint32_t half = 0;
  if (exponent > 127 + 15) {
    half = 0x7c00;
  } else if (exponent > 127 - 15) {
    half = shift_to_even(magnitude - ((127 - 15) << 23), 13);
  } else if (exponent >= 127 - 25) {
    half = shift_to_even((magnitude & 0x7fffff) | 0x800000, 126 - exponent);
  }
  return {static_cast<unsigned short>(sign | half)};
}
