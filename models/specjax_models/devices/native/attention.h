// This file computes softmax attention in float32, with one query in each lane of a SIMD vector.
//
// Keys and values are read once for all lanes. Each lane sums the cache slots that it sees in slot
// order, and skips the others. So a query's result is the same, bit for bit, whatever the other
// queries are, and whichever of its slots are committed (final) or provisional (drafts).
#pragma once

#include <algorithm>
#include <cmath>

#include "threads.h"
#include "vectors.h"

namespace specjax {

constexpr int kSums = 8;    // independent sums in flight, enough to keep the multipliers busy
constexpr int kSlots = 16;  // slots whose values are summed together, while in the L1 cache

// A query sees the committed slots from `start` on, and the provisional slots that are `visible`.
struct Query {
  const float *vector, *bias;  // the bias has a number for every slot, or is null
  const bool* visible;
  int64_t start;
  float sink;  // one more score in the softmax, which has no value: -INFINITY for none
  float* output;
};

// A Head is one row's cache for one K/V head. Its slots from `length` to `end` are provisional.
// Slot s lies at s % capacity, which differs from s only in a ring.
struct Head {
  const float *keys, *values;
  int64_t dim, capacity, length, end;

  // Calls visit(first slot, its offset in the buffers, count) for the slots from `begin` on, in
  // order, in runs of at most `most` that lie side by side.
  template <typename Visit>
  [[gnu::always_inline]] void EachRun(int64_t begin, int64_t most, const Visit& visit) const {
    for (int64_t s = begin, place = begin % capacity; s < end;) {
      const int64_t count = std::min({most, end - s, capacity - place});
      visit(s, place * dim, count);
      s += count;
      place = place + count == capacity ? 0 : place + count;
    }
  }
};

// Does sums[n] += vectors[i] * numbers[n * across + i * along], for n < size and i < count in turn.
// With `Skip`, a lane in which vectors[i] is zero keeps its sum, even if the number is NaN.
template <bool Skip, int Sums = kSums>
[[gnu::always_inline]] inline void Accumulate(Floats* sums, int64_t size, const Floats* vectors,
                                              int64_t count, const float* numbers, int64_t across,
                                              int64_t along) {
  const float* ahead = numbers + size * count;  // the next call reads from here
  for (; size >= Sums; size -= Sums, sums += Sums, numbers += Sums * across) {
    Floats held[Sums];
#pragma GCC unroll 8
    for (int n = 0; n < Sums; ++n) held[n] = sums[n];
    for (int64_t i = 0; i < count; ++i, ahead += Sums) {
      __builtin_prefetch(ahead);
#pragma GCC unroll 8
      for (int n = 0; n < Sums; ++n) {
        const Floats sum = MultiplyAdd(vectors[i], Splat(numbers[n * across + i * along]), held[n]);
        held[n] = Skip ? (vectors[i] != 0 ? sum : held[n]) : sum;
      }
    }
#pragma GCC unroll 8
    for (int n = 0; n < Sums; ++n) sums[n] = held[n];
  }
  if constexpr (Sums > 1) {
    Accumulate<Skip, Sums / 2>(sums, size, vectors, count, numbers, across, along);
  }
}

// Replaces scores by their unnormalised softmax weights, and returns their sum with the sinks'.
inline Floats Weigh(Floats* scores, int64_t count, Floats sinks) {
  Floats peak = sinks, total = {};
  for (int64_t s = 0; s < count; ++s) peak = scores[s] > peak ? scores[s] : peak;
  for (int64_t s = 0; s < count; ++s) total += scores[s] = Exp(scores[s] - peak);
  return total + Exp(sinks - peak);
}

// Writes the attention outputs of `count` queries over one head. `count` is at most kLanes.
inline void Attend(const Query* queries, int count, const Head& head) {
  const int64_t dim = head.dim;
  int64_t begin = head.length, shared = 0;  // all lanes see the committed slots from `shared` on
  for (int q = 0; q < count; ++q) {
    begin = std::min(begin, queries[q].start);
    shared = std::max(shared, queries[q].start);
  }
  const int64_t size = 2 * dim + head.end - begin;
  Floats *lanes = Scratch<Floats>(size), *mixed = lanes + dim, *scores = mixed + dim;
  std::fill_n(lanes, size, Floats{});
  for (int q = 0; q < count; ++q) {
    for (int64_t d = 0; d < dim; ++d) lanes[d][q] = queries[q].vector[d];
  }

  head.EachRun(begin, kSums, [&](int64_t s, int64_t at, int64_t slots) {
    Accumulate<false>(scores + (s - begin), slots, lanes, dim, head.keys + at, dim, 1);
  });
  Floats sinks = Splat(-INFINITY);
  for (int q = 0; q < count; ++q) {
    const Query& query = queries[q];
    sinks[q] = query.sink;
    for (int64_t s = begin; query.bias && s < head.end; ++s) scores[s - begin][q] += query.bias[s];
    for (int64_t s = begin; s < query.start; ++s) scores[s - begin][q] = -INFINITY;
    for (int64_t s = head.length; s < head.end; ++s) {
      if (!query.visible[s - head.length]) scores[s - begin][q] = -INFINITY;
    }
  }
  const Floats total = Weigh(scores, head.end - begin, sinks);

  head.EachRun(begin, kSlots, [&](int64_t s, int64_t at, int64_t slots) {
    if (s < shared || s + slots > head.length) {
      Accumulate<true>(mixed, dim, scores + (s - begin), slots, head.values + at, 1, dim);
    } else {
      Accumulate<false>(mixed, dim, scores + (s - begin), slots, head.values + at, 1, dim);
    }
  });
  for (int64_t d = 0; d < dim; ++d) {
    const Floats mean = mixed[d] / total;
    for (int q = 0; q < count; ++q) queries[q].output[d] = mean[q];
  }
}

}  // namespace specjax
