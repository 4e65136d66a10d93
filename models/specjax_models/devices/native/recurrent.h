// This file computes Gated DeltaNet: the short convolution, the recurrence and the gated norm.
//
// For each token a head's state S, of [key_dim][value_dim], changes as
//     u = strength * (v - decay * S^T k),    S = decay * S + k u^T,    output = S^T q.
// `Read` follows each path of a block token by token on a copy of S, and keeps the factors k, u and
// log(decay). `Advance` later applies those of the accepted tokens to S itself. Both change S only
// through `Updated`, so a token has the same bits alone as in any chain or tree.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "rowwise.h"
#include "threads.h"
#include "vectors.h"

namespace specjax {

// S's columns are independent. A strip of so many vectors' columns stays in the L1 cache.
constexpr int kStrip = 4;
constexpr int kAhead = 1024;  // how many numbers ahead a state is prefetched

inline Floats Updated(Floats state, float decay, float key, Floats update) {
  return MultiplyAdd(Splat(key), update, decay * state);
}

// A Table is a matrix whose rows lie `stride` numbers apart. Most have a row for each token.
template <typename Number>
struct Table {
  Number* data;
  int64_t stride;

  Number* operator[](int64_t row) const { return data + row * stride; }
  Table From(int64_t column) const { return {data + column, stride}; }
};

// Paths say which token each token of a block follows: an earlier one, or -1 for the committed.
struct Paths {
  const int32_t* parents;
  const bool* live;
  int64_t width;
};

// A Convolution has `size` taps for each channel, of which the last is for the token itself.
struct Convolution {
  Table<const float> inputs;
  Table<const float> tail;  // the inputs of the last size - 1 committed tokens
  const float* taps;        // [channel][tap]
  int64_t size;

  // Writes the SiLU of `count` channels from `first` on, for each live token.
  void Apply(const Paths& paths, int64_t first, int64_t count, Table<float> y) const {
    const int64_t padded = (count + kLanes - 1) / kLanes * kLanes;
    float* by_tap = reinterpret_cast<float*>(Scratch<Floats>(size * padded / kLanes));
    for (int64_t tap = 0; tap < size; ++tap) {
      for (int64_t c = 0; c < count; ++c) by_tap[tap * padded + c] = taps[(first + c) * size + tap];
    }
    const float** window = Scratch<const float*>(size);
    for (int64_t token = 0; token < paths.width; ++token) {
      if (!paths.live[token]) continue;
      for (int64_t tap = size - 1, at = token; tap >= 0; --tap) {  // below 0, `at` is in the tail
        window[tap] = (at >= 0 ? inputs[at] : tail[size - 1 + at]) + first;
        at = at >= 0 ? paths.parents[at] : at - 1;
      }
      for (int64_t c = 0; c < count; c += kLanes) {
        Floats sum = {};
        for (int64_t tap = 0; tap < size; ++tap) {
          const Floats x = LoadSome(window[tap] + c, count - c);
          sum = MultiplyAdd(x, Load(by_tap + tap * padded + c), sum);
        }
        StoreSome(Swish(sum), count - c, y[token] + c);
      }
    }
  }
};

// Scales x to the length `length`.
inline void Rescale(float* x, int64_t size, float length) {
  const float factor = length / std::sqrt(Moment<2>(x, size, 0) + 1e-6f);
  for (int64_t i = 0; i < size; ++i) x[i] *= factor;
}

inline float Sigmoid(float x) { return 1 / (1 + std::exp(-x)); }
inline float Softplus(float x) { return std::max(x, 0.0f) + std::log1p(std::exp(-std::abs(x))); }

// Factors are what one head keeps of each token, to apply it to the state later.
struct Factors {
  Table<float> keys, updates, log_decays;
  int64_t key_dim, value_dim;
};

// A Strip is a copy of some columns of a state, from `first` on. Columns past the last are zero.
class Strip {
 public:
  Strip(const Factors& factors, int64_t first)
      : factors_(factors),
        first_(first),
        columns_(factors.value_dim - first),
        rows_(Scratch<Line>(factors.key_dim)) {}

  void Reset(const float* state) {
    const int64_t size = factors_.value_dim;
    for (int64_t i = 0; i < factors_.key_dim; ++i, state += size) {
      // The first strip fetches whole rows, so that memory is read in order.
      for (int64_t j = 0; first_ == 0 && j < size; j += 16) __builtin_prefetch(state + kAhead + j);
      rows_[i] = LoadLine(state);
    }
  }

  // Finds a token's update, and keeps it among the factors.
  void FindUpdate(int64_t token, const float* value, float strength) const {
    const float *key = factors_.keys[token], decay = std::exp(*factors_.log_decays[token]);
    Line sums = {}, update = LoadLine(value);
    for (int64_t i = 0; i < factors_.key_dim; ++i) {
#pragma GCC unroll 4
      for (int n = 0; n < kStrip; ++n) sums[n] = MultiplyAdd(Splat(key[i]), rows_[i][n], sums[n]);
    }
    for (int n = 0; n < kStrip; ++n) update[n] = strength * (update[n] - decay * sums[n]);
    StoreLine(update, factors_.updates[token]);
  }

  // Applies a token's factors, and writes S^T query to `output`.
  void Apply(int64_t token, const float* query, float* output) {
    const float *key = factors_.keys[token], decay = std::exp(*factors_.log_decays[token]);
    const Line update = LoadLine(factors_.updates[token]);
    Line sums = {};
    for (int64_t i = 0; i < factors_.key_dim; ++i) {
      const float k = key[i], q = query[i];
#pragma GCC unroll 4
      for (int n = 0; n < kStrip; ++n) {
        const Floats updated = rows_[i][n] = Updated(rows_[i][n], decay, k, update[n]);
        sums[n] = MultiplyAdd(Splat(q), updated, sums[n]);
      }
    }
    StoreLine(sums, output);
  }

 private:
  struct Line {
    Floats vectors[kStrip];
    Floats& operator[](int n) { return vectors[n]; }
    const Floats& operator[](int n) const { return vectors[n]; }
  };

  Line LoadLine(const float* row) const {
    Line line;
#pragma GCC unroll 4
    for (int n = 0; n < kStrip; ++n) {
      line[n] = LoadSome(row + first_ + n * kLanes, columns_ - n * kLanes);
    }
    return line;
  }

  void StoreLine(Line line, float* row) const {
    for (int n = 0; n < kStrip; ++n) {
      StoreSome(line[n], columns_ - n * kLanes, row + first_ + n * kLanes);
    }
  }

  const Factors factors_;
  const int64_t first_, columns_;
  Line* const rows_;
};

// Runs one head's recurrence along every path, and writes each live token's update and output. The
// factors must already hold the keys and the decays. `state` is only read.
inline void Read(const float* state, const Paths& paths, Table<float> queries, Table<float> values,
                 Table<const float> strengths, const Factors& factors, Table<float> outputs) {
  std::vector<int64_t> ancestors;
  for (int64_t first = 0; first < factors.value_dim; first += kStrip * kLanes) {
    Strip strip(factors, first);
    const auto apply = [&](int64_t token) { strip.Apply(token, queries[token], outputs[token]); };
    for (int64_t token = 0, previous = -2; token < paths.width; ++token) {
      if (!paths.live[token]) continue;
      // The strip holds the state after `previous`. On another branch, replay it from the root.
      int64_t at = paths.parents[token];
      for (; at >= 0 && at != previous; at = paths.parents[at]) ancestors.push_back(at);
      if (at != previous) strip.Reset(state);
      for (; !ancestors.empty(); ancestors.pop_back()) apply(ancestors.back());
      strip.FindUpdate(token, values[token], Sigmoid(*strengths[token]));
      apply(previous = token);
    }
  }
}

// Applies the factors of `count` tokens to one head's state, which is read and written once.
inline void Advance(float* state, const Factors& factors, const int32_t* path, int64_t count) {
  constexpr int kHeld = 8;  // vectors of a row that stay in registers through all tokens
  const int64_t key_dim = factors.key_dim, size = factors.value_dim;
  const int64_t vectors = (size + kHeld * kLanes - 1) / (kHeld * kLanes) * kHeld;
  // The tokens' factors lie a power of two apart, and would evict each other from the cache.
  Floats* updates = Scratch<Floats>(count * vectors);
  float *decays = Scratch<float>(count * (1 + key_dim)), *keys = decays + count;
  for (int64_t t = 0; t < count; ++t) {
    decays[t] = std::exp(*factors.log_decays[path[t]]);
    for (int64_t i = 0; i < key_dim; ++i) keys[i * count + t] = factors.keys[path[t]][i];
    for (int64_t j = 0; j < vectors; ++j) {
      updates[t * vectors + j] = LoadSome(factors.updates[path[t]] + j * kLanes, size - j * kLanes);
    }
  }
  for (int64_t i = 0; i < key_dim; ++i, state += size, keys += count) {
    for (int64_t j = 0; j < vectors; j += kHeld) {
      Floats held[kHeld];
#pragma GCC unroll 8
      for (int64_t n = 0, at = j * kLanes; n < kHeld; ++n, at += kLanes) {
        __builtin_prefetch(state + at + kAhead);
        held[n] = LoadSome(state + at, size - at);
      }
      for (int64_t t = 0; t < count; ++t) {
#pragma GCC unroll 8
        for (int n = 0; n < kHeld; ++n) {
          held[n] = Updated(held[n], decays[t], keys[t], updates[t * vectors + j + n]);
        }
      }
#pragma GCC unroll 8
      for (int64_t n = 0, at = j * kLanes; n < kHeld; ++n, at += kLanes) {
        StoreSome(held[n], size - at, state + at);
      }
    }
  }
}

}  // namespace specjax
