// y = x * W^T * scale + bias, for W in bfloat16, float32 or int8 and the rest in float32.
//
// W is packed as [panel][input][kPanel outputs], so that a thread reads it as forward streams and
// widens it in registers. Each output is one chain of multiply-adds over the inputs in order,
// whatever the number of rows or threads: a token gets the same bits alone as in a block.
#pragma once

#include <algorithm>
#include <vector>

#include "threads.h"
#include "vectors.h"

namespace specjax {

constexpr int kPanel = 2 * kLanes;
constexpr int kMaxRows = kLanes == 16 ? 8 : 6;  // two sums a row must fit in the registers
constexpr int kPrefetchBytes = 2048;

struct Pair {
  Floats low, high;
};

// Word j holds bfloat16 output j in its low half and output kLanes + j in its high half.
inline Pair Unpack(const uint16_t* w) {
  const Words words = Load<Words>(w);
  return {(Floats)(words << 16), (Floats)(words & 0xffff0000u)};
}
inline Pair Unpack(const float* w) { return {Load(w), Load(w + kLanes)}; }
inline Pair Unpack(const int8_t* w) { return {Widen(w), Widen(w + kLanes)}; }

struct Row {
  const float* x;
  float* y;
};

template <typename Weight>
struct Matrix {
  const Weight* weights;
  const float *scale, *bias;  // one for each output, or null
  int64_t inputs, outputs;
};

// The outputs of `Panels` panels from `panel` on, for `Rows` rows.
template <int Rows, int Panels, typename Weight>
void Tile(const Row* rows, const Matrix<Weight>& matrix, int64_t panel) {
  Floats low[Rows][Panels] = {}, high[Rows][Panels] = {};
  const int64_t column = panel * kPanel, inputs = matrix.inputs;
  const Weight* w = matrix.weights + column * inputs;
#pragma GCC unroll 2
  for (int64_t i = 0; i < inputs; ++i) {
#pragma GCC unroll 4
    for (int p = 0; p < Panels; ++p) {
      const Weight* at = w + (p * inputs + i) * kPanel;
      __builtin_prefetch(reinterpret_cast<const char*>(at) + kPrefetchBytes);
      const Pair weights = Unpack(at);
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) {
        low[r][p] = MultiplyAdd(weights.low, rows[r].x[i], low[r][p]);
        high[r][p] = MultiplyAdd(weights.high, rows[r].x[i], high[r][p]);
      }
    }
  }
  float sums[Rows][Panels * kPanel];
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int p = 0; p < Panels; ++p) {
      Store(sums[r] + p * kPanel, low[r][p]);
      Store(sums[r] + p * kPanel + kLanes, high[r][p]);
    }
  }
  const int64_t count = std::min<int64_t>(Panels * kPanel, matrix.outputs - column);
  for (int r = 0; r < Rows; ++r) {
    for (int j = 0; matrix.scale && j < count; ++j) sums[r][j] *= matrix.scale[column + j];
    for (int j = 0; matrix.bias && j < count; ++j) sums[r][j] += matrix.bias[column + j];
    std::copy_n(sums[r], count, rows[r].y + column);
  }
}

// One panel for `count` rows, at most `Rows` of them.
template <int Rows = kMaxRows, typename... Arguments>
void Panel(int64_t count, const Arguments&... arguments) {
  if constexpr (Rows > 1) {
    if (count < Rows) return Panel<Rows - 1>(count, arguments...);
  }
  Tile<Rows, 1>(arguments...);
}

template <typename Weight>
void Matmul(Pool& pool, const std::vector<Row>& rows, const Matrix<Weight>& matrix) {
  const int64_t count = rows.size(), panels = (matrix.outputs + kPanel - 1) / kPanel;
  if (count == 0) return;
  const int64_t tiles = (count + kMaxRows - 1) / kMaxRows;
  const int64_t worthwhile = 1 + count * matrix.inputs * matrix.outputs / 32768;
  const int64_t tasks = std::min({panels, worthwhile, int64_t{4} * tiles * pool.threads()});
  pool.Run(tasks, [&](int64_t task) {
    int64_t panel = panels * task / tasks;
    const int64_t end = panels * (task + 1) / tasks;
    // With few rows, one panel's sums would wait on each other.
    for (; count <= 2 && panel + 2 <= end; panel += 2) {
      const auto tile = count == 1 ? Tile<1, 2, Weight> : Tile<2, 2, Weight>;
      tile(rows.data(), matrix, panel);
    }
    for (; panel < end; ++panel) {
      for (int64_t tile = 0; tile < tiles; ++tile) {
        const int64_t first = count * tile / tiles, last = count * (tile + 1) / tiles;
        Panel(last - first, &rows[first], matrix, panel);
      }
    }
  });
}

}  // namespace specjax
