// Casting to e4m3 with a scale for each row, eight 16-bit values at a time. It agrees bit for bit
// with `quantize_tokens` in lightning_sp24/serving/row_scaling.py.
#pragma once

#include "common.cuh"

namespace sp24 {

// As integers, magnitudes keep their order, and NaN is the largest.
class Amax {
 public:
  __device__ void add(uint4 values) {
    for (const uint32_t pair : {values.x, values.y, values.z, values.w}) {
      pair_ = __vmaxu2(pair_, pair & 0x7fff7fff);
    }
  }

  // The bits of the largest magnitude that any lane has been given.
  __device__ uint32_t of_warp() const {
    return __reduce_max_sync(0xffffffff, max(pair_ & 0xffff, pair_ >> 16));
  }

 private:
  uint32_t pair_ = 0;
};

// Takes the magnitude with these bits to 448.
template <class T>
__device__ inline float row_scale(uint32_t amax_bits) {
  return max_or_nan(widen_pair<T>(amax_bits).x, 1e-24f) * float(1.0 / 448);
}

template <class T>
__device__ inline uint2 cast_to_e4m3(uint4 values, float scale) {
  const float inverse = __frcp_rn(scale);
  const auto cast = [&](uint32_t pair) {
    const float2 wide = widen_pair<T>(pair);
    return round_pair<e4m3>(wide.x * inverse, wide.y * inverse);
  };
  return {cast(values.x) | cast(values.y) << 16, cast(values.z) | cast(values.w) << 16};
}

}  // namespace sp24
