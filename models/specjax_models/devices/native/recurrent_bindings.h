// This file holds the XLA FFI handlers of Gated DeltaNet. `recurrent.py` documents their arguments.
#pragma once

#include "bindings.h"
#include "recurrent.h"

namespace specjax {

// The counts that tell `DeltaAdvanceHandler` to overwrite a row's state.
constexpr int32_t kEmptied = -1, kSpoiled = -2;

inline ffi::Error DeltaReadHandler(
    ffi::BufferR3<ffi::F32> inputs, ffi::BufferR3<ffi::F32> gates,
    ffi::BufferR3<ffi::F32> strengths, ffi::BufferR3<ffi::F32> decays, ffi::BufferR2<ffi::F32> taps,
    ffi::BufferR1<ffi::F32> log_rates, ffi::BufferR1<ffi::F32> biases,
    ffi::BufferR1<ffi::F32> scale, ffi::BufferR2<ffi::S32> parents, ffi::BufferR2<ffi::PRED> live,
    CacheBuffer state, ffi::BufferR4<ffi::F32> tail, ffi::BufferR0<ffi::S32> layer,
    ffi::BufferR0<ffi::F32> epsilon, ffi::ResultBufferR3<ffi::F32> outputs,
    ffi::ResultBufferR4<ffi::F32> keys, ffi::ResultBufferR4<ffi::F32> updates,
    ffi::ResultBufferR3<ffi::F32> log_decays) {
  const auto shape = state.dimensions();
  const int64_t batch = shape[0], layers = shape[1], heads = shape[2];
  const int64_t key_dim = shape[3], value_dim = shape[4], width = live.dimensions()[1];
  const int64_t key_heads = keys->dimensions()[2], size = taps.dimensions()[1];
  const int64_t all_keys = key_heads * key_dim, all_values = heads * value_dim;
  const int64_t channels = 2 * all_keys + all_values;
  if (key_heads < 1 || heads % key_heads || !HasShape(inputs, {batch, width, channels}) ||
      !HasShape(gates, {batch, width, all_values}) || !HasShape(strengths, {batch, width, heads}) ||
      !HasShape(decays, {batch, width, heads}) || !HasShape(taps, {channels, size}) ||
      !HasShape(log_rates, {heads}) || !HasShape(biases, {heads}) ||
      !HasShape(scale, {value_dim}) || !HasShape(parents, {batch, width}) ||
      !HasShape(live, {batch, width}) || !HasShape(tail, {batch, layers, size - 1, channels})) {
    return Misfit("the tokens, the weights and the recurrent state");
  }
  if (auto error = CheckLayer(*layer.typed_data(), layers); error.failure()) return error;

  // Returns one row's part of an array of [batch, width, ...].
  const auto table = [&](auto* data, int64_t row, int64_t stride) {
    return Table<std::remove_pointer_t<decltype(data)>>{data + row * width * stride, stride};
  };
  const auto input = [&](const float* data, int64_t row, int64_t stride) {
    return table(data, row, stride);
  };
  for (int64_t i = 0; i < batch * width; ++i) {
    const int64_t parent = parents.typed_data()[i], token = i % width;
    if (!live.typed_data()[i]) {
      std::fill_n(outputs->typed_data() + i * all_values, all_values, 0.0f);
      std::fill_n(keys->typed_data() + i * all_keys, all_keys, 0.0f);
      std::fill_n(updates->typed_data() + i * all_values, all_values, 0.0f);
      std::fill_n(log_decays->typed_data() + i * heads, heads, 0.0f);
    } else if (parent < -1 || parent >= token ||
               (parent >= 0 && !live.typed_data()[i - token + parent])) {
      return ffi::Error::InvalidArgument("a token must follow an earlier one that is not padding");
    }
  }

  // A task takes one key head of one row, with the value heads that share it.
  pool->Run(batch * key_heads, [&](int64_t task) {
    const int64_t row = task / key_heads, key_head = task % key_heads, group = heads / key_heads;
    const int64_t place = row * layers + *layer.typed_data();
    const int64_t first = row * width;
    const Paths paths = {parents.typed_data() + first, live.typed_data() + first, width};
    if (std::count(paths.live, paths.live + width, true) == 0) return;
    const auto each_token = [&](const auto& visit) {
      for (int64_t token = 0; token < width; ++token) {
        if (paths.live[token]) visit(token);
      }
    };
    const Table<const float> last = {tail.typed_data() + place * (size - 1) * channels, channels};
    const Convolution convolution = {input(inputs.typed_data(), row, channels), last,
                                     taps.typed_data(), size};
    const int64_t stride = key_dim + value_dim;
    const Table<float> q = {Scratch<float>(width * stride), stride}, v = q.From(key_dim);
    const Table<float> k = table(keys->typed_data(), row, all_keys).From(key_head * key_dim);
    convolution.Apply(paths, key_head * key_dim, key_dim, q);
    convolution.Apply(paths, all_keys + key_head * key_dim, key_dim, k);
    each_token([&](int64_t token) {
      Rescale(q[token], key_dim, 1 / std::sqrt(float(key_dim)));
      Rescale(k[token], key_dim, 1);
    });

    for (int64_t head = key_head * group; head < (key_head + 1) * group; ++head) {
      const int64_t column = head * value_dim;
      const Factors factors = {k, table(updates->typed_data(), row, all_values).From(column),
                               table(log_decays->typed_data(), row, heads).From(head), key_dim,
                               value_dim};
      convolution.Apply(paths, 2 * all_keys + column, value_dim, v);
      const float rate = std::exp(log_rates.typed_data()[head]), bias = biases.typed_data()[head];
      each_token([&](int64_t token) {
        const float step = input(decays.typed_data(), row, heads)[token][head] + bias;
        *factors.log_decays[token] = -rate * Softplus(step);
      });
      const Table<float> y = table(outputs->typed_data(), row, all_values).From(column);
      Read(state.typed_data() + (place * heads + head) * key_dim * value_dim, paths, q, v,
           input(strengths.typed_data(), row, heads).From(head), factors, y);
      each_token([&](int64_t token) {
        const float* gate = input(gates.typed_data(), row, all_values)[token] + column;
        float* own = y[token];
        Normalize(own, scale.typed_data(), nullptr, value_dim, *epsilon.typed_data(), own);
        Swiglu(gate, own, value_dim, {INFINITY, 1, 0}, own);
      });
    }
  });
  return ffi::Error::Success();
}

// The first argument and the result are one buffer.
inline ffi::Error DeltaAdvanceHandler(CacheBuffer, CacheBuffer keys, CacheBuffer updates,
                                      ffi::BufferR4<ffi::F32> log_decays,
                                      ffi::BufferR2<ffi::S32> path, ffi::BufferR1<ffi::S32> counts,
                                      ffi::Result<CacheBuffer> state) {
  const auto shape = state->dimensions();
  const int64_t batch = shape[0], layers = shape[1], heads = shape[2];
  const int64_t key_dim = shape[3], value_dim = shape[4], depth = path.dimensions()[1];
  const int64_t room = keys.dimensions()[2], key_heads = keys.dimensions()[3];
  if (key_heads < 1 || heads % key_heads ||
      !HasShape(keys, {batch, layers, room, key_heads, key_dim}) ||
      !HasShape(updates, {batch, layers, room, heads, value_dim}) ||
      !HasShape(log_decays, {batch, layers, room, heads}) || !HasShape(path, {batch, depth}) ||
      !HasShape(counts, {batch})) {
    return Misfit("the factors, the path and the recurrent state");
  }
  for (int64_t row = 0; row < batch; ++row) {
    const int32_t count = counts.typed_data()[row], *own = path.typed_data() + row * depth;
    const auto is_outside = [&](int32_t token) { return token < 0 || token >= room; };
    if (count < kSpoiled || count > depth ||
        std::any_of(own, own + std::max(count, 0), is_outside)) {
      return ffi::Error::InvalidArgument("the path leads outside the tokens that were read");
    }
  }

  pool->Run(batch * layers * heads, [&](int64_t task) {
    const int64_t place = task / heads, head = task % heads, row = place / layers;
    const int32_t count = counts.typed_data()[row];
    float* own = state->typed_data() + task * key_dim * value_dim;
    if (count < 0) std::fill_n(own, key_dim * value_dim, count == kEmptied ? 0 : NAN);
    if (count <= 0) return;
    const auto table = [&](float* data, int64_t heads, int64_t head, int64_t dim) {
      return Table<float>{data + (place * room * heads + head) * dim, heads * dim};
    };
    const int64_t key_head = head / (heads / key_heads);
    const Factors factors = {table(keys.typed_data(), key_heads, key_head, key_dim),
                             table(updates.typed_data(), heads, head, value_dim),
                             table(log_decays.typed_data(), heads, head, 1), key_dim, value_dim};
    Advance(own, factors, path.typed_data() + row * depth, count);
  });
  return ffi::Error::Success();
}

}  // namespace specjax
