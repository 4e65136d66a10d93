// Softmax attention of one query over the slots that it sees, in float32.
//
// Slots are summed in order and hidden ones are never read, so the result depends neither on the
// cache's capacity nor on which of the slots are committed and which are provisional.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "vectors.h"

namespace specjax {

inline float Dot(const float* a, const float* b, int64_t size) {
  Floats sums = {};
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) sums += Load(a + i) * Load(b + i);
  using Four = float __attribute__((vector_size(16)));
  Four four = {};
  for (int lane = 0; lane < kLanes; lane += 4) {
    four += Load<Four>(reinterpret_cast<const float*>(&sums) + lane);
  }
  float sum = (four[0] + four[2]) + (four[1] + four[3]);
  for (; i < size; ++i) sum += a[i] * b[i];
  return sum;
}

// output[0, Vectors * kLanes) = the sum of weights[s] * values[slots[s] * dim + ...]
template <int Vectors>
void Mix(const std::vector<float>& weights, const int64_t* slots, int64_t dim, const float* values,
         float* output) {
  Floats sums[Vectors] = {};
  for (size_t s = 0; s < weights.size(); ++s) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      sums[v] = MultiplyAdd(Load(values + slots[s] * dim + v * kLanes), weights[s], sums[v]);
    }
  }
  for (int v = 0; v < Vectors; ++v) Store(output + v * kLanes, sums[v]);
}

// `slots` lists the `count` visible ones. `bias` has a number for every slot, or is null.
inline void Attend(const float* query, const float* keys, const float* values, const float* bias,
                   const int64_t* slots, int64_t count, int64_t dim, float* output) {
  std::vector<float> weights(count);
  float peak = -INFINITY, total = 0;
  for (int64_t s = 0; s < count; ++s) {
    weights[s] = Dot(query, keys + slots[s] * dim, dim);
    if (bias) weights[s] += bias[slots[s]];
    peak = std::max(peak, weights[s]);
  }
  for (float& weight : weights) total += weight = std::exp(weight - peak);
  for (float& weight : weights) weight /= total;

  int64_t d = 0;
  for (; d + 4 * kLanes <= dim; d += 4 * kLanes) {
    Mix<4>(weights, slots, dim, values + d, output + d);
  }
  for (; d + kLanes <= dim; d += kLanes) Mix<1>(weights, slots, dim, values + d, output + d);
  for (; d < dim; ++d) {
    output[d] = 0;
    for (int64_t s = 0; s < count; ++s) output[d] += weights[s] * values[slots[s] * dim + d];
  }
}

}  // namespace specjax
