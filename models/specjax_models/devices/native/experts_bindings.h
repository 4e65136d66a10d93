// This file holds the XLA FFI handlers of a mixture. `experts.py` documents their arguments.
#pragma once

#include "bindings.h"
#include "experts.h"

namespace specjax {

inline ffi::Error RouteHandler(ffi::BufferR2<ffi::F32> logits, ffi::BufferR1<ffi::PRED> live,
                               bool renormalize, ffi::ResultBufferR2<ffi::S32> chosen,
                               ffi::ResultBufferR2<ffi::F32> weights) {
  const int64_t experts = logits.dimensions()[1], count = chosen->dimensions()[1];
  if (count < 1 || count > experts || !HasShape(live, {logits.dimensions()[0]})) {
    return Misfit("the router's logits, the mask and the number of experts to choose");
  }
  return EachRow(weights, [&](int64_t row) {
    int32_t* own = chosen->typed_data() + row * count;
    float* shares = weights->typed_data() + row * count;
    if (live.typed_data()[row]) {
      return Route(logits.typed_data() + row * experts, experts, count, renormalize, own, shares);
    }
    std::fill_n(own, count, -1);
    std::fill_n(shares, count, 0.0f);
  });
}

inline ffi::Error ExpertMatmulHandler(ffi::BufferR3<ffi::F32> x, ffi::BufferR2<ffi::S32> chosen,
                                      ffi::AnyBuffer weights, ffi::BufferR2<ffi::F32> scale,
                                      ffi::BufferR2<ffi::F32> bias, ffi::BufferR0<ffi::S32> layer,
                                      ffi::BufferR0<ffi::S32> experts,
                                      ffi::ResultBufferR3<ffi::F32> y) {
  const int64_t tokens = chosen.dimensions()[0], count = chosen.dimensions()[1];
  const int64_t inputs = x.dimensions()[2], outputs = y->dimensions()[2];
  const bool is_shared = HasShape(x, {tokens, 1, inputs});  // by all of a token's experts
  if (!is_shared && !HasShape(x, {tokens, count, inputs})) return Misfit("the rows and experts");
  std::vector<std::vector<Row>> rows(std::max(*experts.typed_data(), 0));
  for (int64_t i = 0; i < tokens * count; ++i) {
    const int64_t expert = chosen.typed_data()[i];
    const Row row = {x.typed_data() + (is_shared ? i / count : i) * inputs,
                     y->typed_data() + i * outputs};
    if (expert >= int64_t(rows.size())) {
      return ffi::Error::InvalidArgument("expert " + std::to_string(expert) + " does not exist");
    } else if (expert >= 0) {
      rows[expert].push_back(row);
    } else {
      std::fill_n(row.y, outputs, 0.0f);
    }
  }
  return MultiplyPacked(rows, weights, scale, bias, *layer.typed_data(), inputs, outputs);
}

inline ffi::Error CombineHandler(ffi::BufferR3<ffi::F32> vectors, ffi::BufferR2<ffi::F32> weights,
                                 ffi::ResultBufferR2<ffi::F32> y) {
  const int64_t count = vectors.dimensions()[1], size = vectors.dimensions()[2];
  if (!HasShape(weights, {vectors.dimensions()[0], count})) {
    return Misfit("the experts' outputs and weights");
  }
  return EachRow(y, [&](int64_t row) {
    Combine(vectors.typed_data() + row * count * size, weights.typed_data() + row * count, count,
            size, y->typed_data() + row * size);
  });
}

}  // namespace specjax
