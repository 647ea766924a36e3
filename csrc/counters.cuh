// A few words of device memory through which the CTAs of one kernel agree.
//
// Every kernel finds them zero and leaves them zero, so no launch is spent on clearing them. Only
// kernels that cannot overlap may share them: those of one stream, or of one captured stream.
#pragma once

#include "common.cuh"

namespace sp24 {

struct Counters {
  uint32_t next_tile, amax[3], finished;
};

Status find_counters(const Sp24Queue& queue, Counters*& counters);

// Every thread of the grid offers some magnitudes. One thread is told that it came last, and gets
// the largest of each. As integers, magnitudes keep their order, and NaN comes last.
template <int kThreads, int kCount>
__device__ inline bool pool_amax(Counters* counters, float (&amax)[kCount]) {
  __shared__ uint32_t by_warp[kCount][kThreads / 32];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const uint32_t bits = __reduce_max_sync(0xffffffff, __float_as_uint(amax[i]));
    if (threadIdx.x % 32 == 0) by_warp[i][threadIdx.x / 32] = bits;
  }
  __syncthreads();
  if (threadIdx.x > 0) return false;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    uint32_t bits = 0;
    for (const uint32_t other : by_warp[i]) bits = max(bits, other);
    if (bits) atomicMax(&counters->amax[i], bits);
  }
  __threadfence();
  if (atomicInc(&counters->finished, gridDim.x - 1) != gridDim.x - 1) return false;
  __threadfence();
#pragma unroll
  for (int i = 0; i < kCount; ++i) amax[i] = __uint_as_float(atomicExch(&counters->amax[i], 0));
  return true;
}

}  // namespace sp24
