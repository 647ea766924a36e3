// Reductions over contiguous memory: an FP8 scale, and the sum of a split GEMM's parts.
#include <algorithm>

#include "pack/patch.cuh"

namespace sp24 {
namespace {

constexpr int kThreads = 256;
constexpr int kLoadsInFlight = 4;
constexpr int kMostPartials = 1024;

// Each CTA writes the largest magnitude that it saw. A grid of one has seen all, and so writes the
// scale instead, which is infinite if any value is not finite.
template <class T>
__global__ void __launch_bounds__(kThreads)
    sp24_scale_kernel(const T* source, int64_t count, float factor, float* out) {
  constexpr int kWidth = 16 / sizeof(T);
  const int64_t vectors = reinterpret_cast<uintptr_t>(source) % 16 ? 0 : count / kWidth;
  const int64_t first = blockIdx.x * kThreads + threadIdx.x, step = gridDim.x * kThreads;
  float largest = 1e-24f;
#pragma unroll kLoadsInFlight
  for (int64_t i = first; i < vectors; i += step) {
    const auto vector = reinterpret_cast<const Vector<T, kWidth>*>(source)[i];
#pragma unroll
    for (int j = 0; j < kWidth; ++j) largest = max_or_nan(largest, fabsf(vector.get(j)));
  }
  for (int64_t i = vectors * kWidth + first; i < count; i += step) {
    largest = max_or_nan(largest, fabsf(float(source[i])));
  }

  // As integers, magnitudes keep their order, and NaN comes last.
  __shared__ uint32_t by_warp[kThreads / 32];
  uint32_t bits = __reduce_max_sync(0xffffffff, __float_as_uint(largest));
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = bits;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (const uint32_t other : by_warp) bits = max(bits, other);
  if (gridDim.x == 1) bits = __float_as_uint(__uint_as_float(bits) * factor) & 0x7f800000;
  out[blockIdx.x] = __uint_as_float(bits);
}

__global__ void __launch_bounds__(kThreads) sp24_sum_kernel(const Sp24SumArgs args) {
  const int64_t first = int64_t{blockIdx.x} * kThreads * kLoadsInFlight + threadIdx.x;
  float sums[kLoadsInFlight] = {};
  for (int64_t part = 0; part < args.parts; ++part) {
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; ++j) {
      const int64_t i = first + j * kThreads;
      if (i < args.count) sums[j] += args.source[part * args.count + i];
    }
  }
#pragma unroll
  for (int j = 0; j < kLoadsInFlight; ++j) {
    if (first + j * kThreads < args.count) args.out[first + j * kThreads] = sums[j];
  }
}

}  // namespace

Status fp8_scale(const Sp24ScaleArgs& args) {
  return with_type(args.dtype, [&](auto type) -> Status {
    using T = decltype(type);
    const int64_t wanted = ceil_div(args.count, kThreads * kLoadsInFlight * 16 / sizeof(T));
    const int64_t blocks = std::clamp<int64_t>(wanted, 1, kMostPartials);
    const float factor = args.factor;
    SP24_TRY(enqueue(sp24_scale_kernel<T>, blocks, kThreads, args.queue,
                     static_cast<const T*>(args.source), args.count, factor,
                     blocks == 1 ? args.scale : args.workspace));
    if (blocks == 1) return nullptr;
    return enqueue(sp24_scale_kernel<float>, 1, kThreads, args.queue, args.workspace, blocks,
                   factor, args.scale);
  });
}

Status sum(const Sp24SumArgs& args) {
  const int64_t blocks = ceil_div(args.count, kThreads * kLoadsInFlight);
  return enqueue(sp24_sum_kernel, blocks, kThreads, args.queue, args);
}

}  // namespace sp24
