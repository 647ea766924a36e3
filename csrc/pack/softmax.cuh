// The softmax of one row of logits, by one CTA. Every sum has a fixed order.
#pragma once

#include <cfloat>
#include <climits>
#include <cmath>
#include <numbers>

#include "common.cuh"

namespace sp24::softmax {

constexpr int kThreads = 512, kWarps = kThreads / 32;
constexpr int kLoadsInFlight = 8;
constexpr int kSpan = kThreads * kLoadsInFlight;

// A vocabulary is often odd, so rows have no alignment that wider loads could use.
template <class T>
__device__ void load(float (&logits)[kLoadsInFlight], const T* row, int first, int cols) {
#pragma unroll
  for (int j = 0; j < kLoadsInFlight; ++j) {
    const int col = first + j * kThreads;
    logits[j] = col < cols ? float(row[col]) : -INFINITY;
  }
}

// Every thread gets the result.
template <class Combine>
__device__ float over_block(float value, Combine combine) {
  __shared__ float by_warp[kWarps];
  for (int lanes = 16; lanes; lanes /= 2) {
    value = combine(value, __shfl_xor_sync(0xffffffff, value, lanes));
  }
  __syncthreads();
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = value;
  __syncthreads();
  value = by_warp[0];
  for (int warp = 1; warp < kWarps; ++warp) value = combine(value, by_warp[warp]);
  return value;
}

__device__ inline float block_sum(float value) {
  return over_block(value, [](float a, float b) { return a + b; });
}

// In base 2. A NaN among the logits reaches every probability, through the sum.
class Softmax {
 public:
  __device__ explicit Softmax(float slope) : slope_(slope) {}

  __device__ void add(const float (&logits)[kLoadsInFlight]) {
    float largest = largest_;
    for (const float logit : logits) largest = fmaxf(largest, logit);
    rebase(largest);
    for (const float logit : logits) sum_ += exp2f(exponent(logit));
  }

  __device__ void pool() {
    rebase(over_block(largest_, [](float a, float b) { return fmaxf(a, b); }));
    log_sum_ = log2f(block_sum(sum_));
  }

  __device__ float log_chance(float logit) const { return exponent(logit) - log_sum_; }

 private:
  __device__ float exponent(float logit) const { return (logit - largest_) * slope_; }
  __device__ void rebase(float largest) {
    sum_ *= exp2f((largest_ - largest) * slope_);
    largest_ = largest;
  }

  const float slope_;
  float largest_ = -FLT_MAX;  // finite, as a banned class has a logit of minus infinity
  float sum_ = 0.0f, log_sum_;
};

}  // namespace sp24::softmax
