// The softmax of one row of logits, by one CTA. Every sum has a fixed order.
#pragma once

#include <cfloat>
#include <climits>
#include <cmath>

#include "pack/activation.cuh"
#include "pack/patch.cuh"

namespace sp24::softmax {

constexpr int kThreads = 512, kWarps = kThreads / 32;
constexpr int kLoadsInFlight = 8;
constexpr int kSpan = kThreads * kLoadsInFlight;

struct Logits {
  float values[kLoadsInFlight];
};

template <class T>
__device__ Logits load_vector(const T* first) {
  const auto vector = *reinterpret_cast<const Vector<T, kLoadsInFlight>*>(first);
  Logits logits;
#pragma unroll
  for (int j = 0; j < kLoadsInFlight; ++j) logits.values[j] = vector.get(j);
  return logits;
}

template <class T>
__device__ Logits load_apart(const T* row, int first, int cols) {
  Logits logits;
#pragma unroll
  for (int j = 0; j < kLoadsInFlight; ++j) {
    const int col = first + j * kThreads;
    logits.values[j] = col < cols ? float(row[col]) : -INFINITY;
  }
  return logits;
}

// Shows `body` this thread's columns, the same ones of each row. A vocabulary is often odd, so
// rows need not start on a vector.
template <class Body, class... T>
__device__ void read_rows(int cols, Body body, const T*... rows) {
  const bool are_aligned = ((reinterpret_cast<uintptr_t>(rows) % 16 == 0) && ...);
  const int in_vectors = are_aligned ? cols - cols % kLoadsInFlight : 0;
  for (int first = threadIdx.x * kLoadsInFlight; first < in_vectors; first += kSpan) {
    body(load_vector(rows + first)...);
  }
  for (int first = in_vectors + threadIdx.x; first < cols; first += kSpan) {
    body(load_apart(rows, first, cols)...);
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

// Of the logits times a factor. A NaN among them reaches the sum.
class Softmax {
 public:
  __device__ explicit Softmax(float factor) : factor_(factor) {}

  // This and `pool` give the factor by which all earlier shares have shrunk.
  __device__ float add(const Logits& logits) {
    float largest = largest_;
    for (const float logit : logits.values) largest = fmaxf(largest, logit);
    const float shrinkage = rebase(largest);
    for (const float logit : logits.values) sum_ += share(logit);
    return shrinkage;
  }

  __device__ float pool() {
    const float shrinkage =
        rebase(over_block(largest_, [](float a, float b) { return fmaxf(a, b); }));
    sum_ = block_sum(sum_);
    return shrinkage;
  }

  // A logit's probability, times the sum.
  __device__ float share(float logit) const {
    return power_of_two((logit - largest_) * (factor_ * kLog2E));
  }
  __device__ float sum() const { return sum_; }
  __device__ float log_sum() const { return fmaf(largest_, factor_, logf(sum_)); }

 private:
  __device__ float rebase(float largest) {
    const float former = largest_;
    largest_ = largest;
    sum_ *= share(former);
    return share(former);
  }

  const float factor_;
  float largest_ = -FLT_MAX;  // finite, as a banned class has a logit of minus infinity
  float sum_ = 0.0f;
};

}  // namespace sp24::softmax
