// Reductions over contiguous memory: an FP8 scale, and the sums of a split GEMM's parts and of two
// input gradients.
#include <algorithm>

#include "counters.cuh"
#include "pack/patch.cuh"

namespace sp24 {
namespace {

constexpr int kThreads = 256;
constexpr int kLoadsInFlight = 4;
constexpr int kMostBlocks = 1024;

template <class T>
__global__ void __launch_bounds__(kThreads)
    sp24_scale_kernel(const T* source, int64_t count, float factor, Counters* counters,
                      float* out) {
  constexpr int kWidth = 16 / sizeof(T);
  const int64_t vectors = reinterpret_cast<uintptr_t>(source) % 16 ? 0 : count / kWidth;
  const int64_t first = blockIdx.x * kThreads + threadIdx.x, step = gridDim.x * kThreads;
  float amax = 0.0f;
#pragma unroll kLoadsInFlight
  for (int64_t i = first; i < vectors; i += step) {
    const auto vector = reinterpret_cast<const Vector<T, kWidth>*>(source)[i];
#pragma unroll
    for (int j = 0; j < kWidth; ++j) amax = max_or_nan(amax, fabsf(vector.get(j)));
  }
  for (int64_t i = vectors * kWidth + first; i < count; i += step) {
    amax = max_or_nan(amax, fabsf(float(source[i])));
  }

  float pooled[] = {amax};
  if (!pool_amax<kThreads>(counters, pooled)) return;
  *out = factor ? scale_for(pooled[0], factor) : pooled[0];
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

template <class T, class Out>
__global__ void __launch_bounds__(kThreads) sp24_add_kernel(const Sp24AddArgs args) {
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (8 * i >= args.count) return;
  const auto left = static_cast<const Vector<T, 8>*>(args.left)[i];
  const auto right = static_cast<const Vector<T, 8>*>(args.right)[i];
  static_cast<Vector<Out, 8>*>(args.out)[i] =
      Vector<Out, 8>::of([&](int j) { return left.get(j) + right.get(j); });
}

}  // namespace

Status fp8_scale(const Sp24ScaleArgs& args) {
  return with_type(args.dtype, [&](auto type) -> Status {
    using T = decltype(type);
    const int64_t wanted = ceil_div(args.count, kThreads * kLoadsInFlight * 16 / sizeof(T));
    Counters* counters;
    SP24_TRY(find_counters(args.queue, counters));
    return enqueue(sp24_scale_kernel<T>, std::clamp<int64_t>(wanted, 1, kMostBlocks), kThreads,
                   args.queue, static_cast<const T*>(args.source), args.count, float(args.factor),
                   counters, args.scale);
  });
}

Status sum(const Sp24SumArgs& args) {
  const int64_t blocks = ceil_div(args.count, kThreads * kLoadsInFlight);
  return enqueue(sp24_sum_kernel, blocks, kThreads, args.queue, args);
}

Status add(const Sp24AddArgs& args) {
  const int64_t blocks = ceil_div(args.count, 8 * kThreads);
  if (args.count % 8 || blocks > INT_MAX) return "the add kernel cannot take this size";
  return with_16bit_type(args.dtype, [&](auto type) {
    return with_type(args.out_dtype, [&](auto out) {
      return enqueue(sp24_add_kernel<decltype(type), decltype(out)>, blocks, kThreads, args.queue,
                     args);
    });
  });
}

}  // namespace sp24
