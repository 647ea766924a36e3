// The activations of an MLP and their slopes.
#pragma once

#include "common.cuh"

namespace sp24 {

struct Point {
  float value, slope;
};

// One instruction each. `__fdividef` and `__expf` spend several more on subnormal numbers.
__device__ inline float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

constexpr float kLog2E = 1.442695041f;

// x * sigmoid(u), for a u whose slope is `du`.
__device__ inline Point gated_by_sigmoid(float x, float u, float du) {
  const float gate = reciprocal(1.0f + power_of_two(-kLog2E * u)), value = x * gate;
  return {value, fmaf(fmaf(-value, gate, value), du, gate)};
}

// The normal distribution's tail is its density times a polynomial, to within 7.5e-8 (Abramowitz
// and Stegun, 26.2.17). The slope needs that density anyway.
__device__ inline Point exact_gelu(float x) {
  const float density = 0.3989422804f * power_of_two(-0.5f * kLog2E * x * x);
  const float t = reciprocal(1.0f + 0.2316419f * fabsf(x));
  const float tail =
      density * t *
      (0.319381530f +
       t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
  const float below = x > 0.0f ? 1.0f - tail : tail;
  return {x * below, below + x * density};
}

template <Sp24Activation kActivation>
__device__ inline Point evaluate(float x) {
  if constexpr (kActivation == SP24_SILU) {
    return gated_by_sigmoid(x, x, 1.0f);
  } else if constexpr (kActivation == SP24_GELU_TANH) {  // (1 + tanh(v)) / 2 is sigmoid(2 v)
    constexpr float kLinear = 1.5957691216f, kCubic = 0.044715f * kLinear;
    return gated_by_sigmoid(x, x * (kLinear + kCubic * x * x), kLinear + 3 * kCubic * x * x);
  } else if constexpr (kActivation == SP24_GELU) {
    return exact_gelu(x);
  } else {
    const float positive = max_or_nan(x, 0.0f);
    if constexpr (kActivation == SP24_RELU) return {positive, float(x > 0.0f)};
    return {positive * positive, 2.0f * positive};
  }
}

// Calls `body` with the activation as a constant, so that the choice stays out of its loops.
template <Sp24Activation kFirst = SP24_SILU, class Body>
__device__ inline void with_activation(Sp24Activation activation, Body body) {
  if constexpr (kFirst < SP24_SQUARED_RELU) {
    if (activation != kFirst) return with_activation<Sp24Activation(kFirst + 1)>(activation, body);
  }
  body(std::integral_constant<Sp24Activation, kFirst>{});
}

}  // namespace sp24
