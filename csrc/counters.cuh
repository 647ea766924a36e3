// A few words of device memory through which the CTAs of one kernel agree.
//
// Every kernel finds them zero and leaves them zero, so no launch is spent on clearing them. Only
// kernels that cannot overlap may share them: those of one stream, or of one captured stream.
#pragma once

#include "common.cuh"

namespace sp24 {

struct Counters {
  uint32_t next_tile, amax, finished;
};

Status find_counters(const Sp24Queue& queue, Counters*& counters);

// Each of `callers` threads offers a magnitude. The last one is told so, and gets the largest. As
// integers, magnitudes keep their order, and NaN comes last.
__device__ inline bool pool_amax(Counters* counters, uint32_t callers, uint32_t& bits) {
  atomicMax(&counters->amax, bits);
  __threadfence();
  if (atomicInc(&counters->finished, callers - 1) != callers - 1) return false;
  __threadfence();
  bits = atomicExch(&counters->amax, 0);
  return true;
}

}  // namespace sp24
