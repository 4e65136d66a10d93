// This file routes a token to its experts, and adds up their outputs. `matmul.h` has the products.
//
// Each token is taken by itself, so neither its experts nor its sum depend on the other tokens.
#pragma once

#include <algorithm>
#include <cmath>

#include "vectors.h"

namespace specjax {

// Writes the `count` experts with the greatest logits, best first, and their softmax weights. Of
// equal logits the first wins. The softmax is over all experts, or with `renormalize` the chosen.
inline void Route(const float* logits, int64_t experts, int64_t count, bool renormalize,
                  int32_t* chosen, float* weights) {
  for (int64_t expert = 0; expert < experts; ++expert) {  // an insertion sort of the best so far
    int64_t place = std::min(expert, count);
    for (; place > 0 && logits[expert] > logits[chosen[place - 1]]; --place) {
      if (place < count) chosen[place] = chosen[place - 1];
    }
    if (place < count) chosen[place] = expert;
  }
  const auto weight = [&](int64_t expert) { return std::exp(logits[expert] - logits[chosen[0]]); };
  float total = 0;
  for (int64_t i = 0; i < (renormalize ? count : experts); ++i) {
    total += weight(renormalize ? chosen[i] : i);
  }
  for (int64_t i = 0; i < count; ++i) weights[i] = weight(chosen[i]) / total;
}

// Writes the weighted sum of `count` vectors to y, adding them in order.
inline void Combine(const float* vectors, const float* weights, int64_t count, int64_t size,
                    float* y) {
  for (int64_t i = 0; i < size; i += kLanes) {
    Floats sum = {};
    for (int64_t n = 0; n < count; ++n) {
      sum = MultiplyAdd(LoadSome(vectors + n * size + i, size - i), Splat(weights[n]), sum);
    }
    StoreSome(sum, size - i, y + i);
  }
}

}  // namespace specjax
