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

// output[0, Vectors * kLanes) = the sum of weights[s] * values[offsets[s] + ...]
template <int Vectors>
void Mix(const std::vector<float>& weights, const std::vector<int64_t>& offsets,
         const float* values, float* output) {
  Floats sums[Vectors] = {};
  for (size_t s = 0; s < offsets.size(); ++s) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      sums[v] = MultiplyAdd(Load(values + offsets[s] + v * kLanes), weights[s], sums[v]);
    }
  }
  for (int v = 0; v < Vectors; ++v) Store(output + v * kLanes, sums[v]);
}

// `offsets` locates each visible slot in `keys` and `values`.
inline void Attend(const float* query, const float* keys, const float* values,
                   const std::vector<int64_t>& offsets, int64_t dim, float* output) {
  std::vector<float> weights(offsets.size());
  float peak = -INFINITY, total = 0;
  for (size_t s = 0; s < offsets.size(); ++s) {
    weights[s] = Dot(query, keys + offsets[s], dim);
    peak = std::max(peak, weights[s]);
  }
  for (float& weight : weights) total += weight = std::exp(weight - peak);
  for (float& weight : weights) weight /= total;

  int64_t d = 0;
  for (; d + 4 * kLanes <= dim; d += 4 * kLanes) Mix<4>(weights, offsets, values + d, output + d);
  for (; d + kLanes <= dim; d += kLanes) Mix<1>(weights, offsets, values + d, output + d);
  for (; d < dim; ++d) {
    output[d] = 0;
    for (size_t s = 0; s < offsets.size(); ++s) output[d] += weights[s] * values[offsets[s] + d];
  }
}

}  // namespace specjax
