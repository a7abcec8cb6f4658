// A vector norm in parts. Terms are doubles, so that the powers of floats keep their range.
#pragma once

#include "common/math.h"

namespace tbegen::cuda {

struct Norm {
  double order;  // positive, or infinity

  TBEGEN_INLINE bool is_largest() const { return order == double(INFINITY); }
  TBEGEN_INLINE bool has_powers() const { return order != 1 && !is_largest(); }

  TBEGEN_INLINE double term(float x) const {
    const double size = fabsf(x);
    return order == 2 ? size * size : has_powers() ? pow(size, order) : size;
  }

  // Joins two terms. 0 is neutral, and a NaN stays.
  TBEGEN_INLINE double operator()(double a, double b) const {
    return is_largest() ? math::maximum(a, b) : a + b;
  }

  TBEGEN_INLINE float root(double total) const {
    return float(order == 2 ? sqrt(total) : has_powers() ? pow(total, 1 / order) : total);
  }
};

}  // namespace tbegen::cuda
