// This file computes the norms and the activation between the matrix products, one row at a time.
//
// They are not left to XLA for two reasons. XLA sums a norm in an order that depends on the number
// of rows, and it runs a wide activation on its own threads, which then compete with ours.
#pragma once

#include <cmath>

#include "vectors.h"

namespace specjax {

// Returns the sum of (x - mean)^Power, for a Power of 1 or 2.
template <int Power>
float Moment(const float* x, int64_t size, float mean) {
  Floats sums = {};
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) {
    const Floats centred = Load(x + i) - mean;
    sums += Power == 1 ? centred : centred * centred;
  }
  float sum = 0;
  for (; i < size; ++i) sum += Power == 1 ? x[i] - mean : (x[i] - mean) * (x[i] - mean);
  for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
  return sum;
}

// Writes the RMS norm of x to y, or the layer norm if there is a bias.
inline void Normalize(const float* x, const float* scale, const float* bias, int64_t size,
                      float epsilon, float* y) {
  const float mean = bias ? Moment<1>(x, size, 0) / size : 0;
  const float factor = 1 / std::sqrt(Moment<2>(x, size, mean) / size + epsilon);
  for (int64_t i = 0; i < size; ++i) y[i] = (x[i] - mean) * factor * scale[i];
  for (int64_t i = 0; bias && i < size; ++i) y[i] += bias[i];
}

// Returns x * sigmoid(slope * x).
inline Floats Swish(Floats x, float slope = 1) {
  const Floats steep = slope * x, e = Exp(steep < 0 ? steep : -steep);
  return (steep < 0 ? x * e : x) / (1 + e);
}

// A Gating holds the constants of a SwiGLU. The usual one has no limit, slope 1 and no offset.
struct Gating {
  float limit, slope, offset;
};

// Writes Swish(min(gate, limit), slope) * (clamp(up, -limit, limit) + offset) to y.
inline void Swiglu(const float* gate, const float* up, int64_t size, Gating gating, float* y) {
  const Floats limit = Splat(gating.limit);
  for (int64_t i = 0; i < size; i += kLanes) {
    Floats g = LoadSome(gate + i, size - i), u = LoadSome(up + i, size - i);
    g = g > limit ? limit : g;
    u = u > limit ? limit : u < -limit ? -limit : u;
    StoreSome(Swish(g, gating.slope) * (u + gating.offset), size - i, y + i);
  }
}

}  // namespace specjax
