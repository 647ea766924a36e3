// The input of a packed FP8 layer: each token is gated if need be, scaled and cast, in one pass.
#include <climits>

#include "gemm/row_scaling.cuh"
#include "pack/activation.cuh"
#include "ptx/sm90.cuh"

namespace sp24 {
namespace {

constexpr int kMostThreads = 1024;
constexpr int kKept = 4;  // vectors that a thread holds while the scale is found

// Rounded twice, as the model's own code does.
template <class T, Sp24Activation kActivation>
__device__ inline uint4 gate(uint4 gates, uint4 factors) {
  const auto of = [](uint32_t gate_pair, uint32_t factor_pair) {
    const float2 x = widen_pair<T>(gate_pair), factor = widen_pair<T>(factor_pair);
    const float2 value = widen_pair<T>(
        round_pair<T>(evaluate<kActivation>(x.x).value, evaluate<kActivation>(x.y).value));
    return round_pair<T>(value.x * factor.x, value.y * factor.y);
  };
  return {of(gates.x, factors.x), of(gates.y, factors.y), of(gates.z, factors.z),
          of(gates.w, factors.w)};
}

// `read` gives a vector of this block's row. What the threads cannot keep is read twice.
template <class T, class Read>
__device__ inline void cast_row(const Sp24CastRowsArgs& args, Read read) {
  __shared__ uint32_t warp_maxima[kMostThreads / 32];
  const int vectors = args.cols / 8, threads = blockDim.x, thread = threadIdx.x;
  uint4 kept[kKept];
  Amax amax;
#pragma unroll
  for (int i = 0; i < kKept; ++i) amax.add(kept[i] = read(min(thread + i * threads, vectors - 1)));
#pragma unroll 1
  for (int at = thread + kKept * threads; at < vectors; at += threads) amax.add(read(at));

  const uint32_t own = amax.of_warp();
  if (thread % 32 == 0) warp_maxima[thread / 32] = own;
  __syncthreads();
  const uint32_t other = thread % 32 < threads / 32 ? warp_maxima[thread % 32] : 0;
  const float scale = row_scale<T>(__reduce_max_sync(0xffffffff, other));
  if (thread == 0) args.scales[blockIdx.x] = scale;

  uint2* out = reinterpret_cast<uint2*>(args.out) + int64_t{blockIdx.x} * vectors;
#pragma unroll
  for (int i = 0; i < kKept; ++i) {
    const int at = thread + i * threads;
    if (at < vectors) out[at] = cast_to_e4m3<T>(kept[i], scale);
  }
#pragma unroll 1
  for (int at = thread + kKept * threads; at < vectors; at += threads) {
    out[at] = cast_to_e4m3<T>(read(at), scale);
  }
}

template <class T, bool kGated>
__global__ void __launch_bounds__(kMostThreads)
    sp24_cast_rows_kernel(const __grid_constant__ Sp24CastRowsArgs args) {
  sm90::wait_for_previous_kernel();
  sm90::let_next_kernel_start();
  const uint4* row = static_cast<const uint4*>(args.source) + blockIdx.x * (args.stride / 8);
  if constexpr (kGated) {
    const uint4* factors = row + args.cols / 8;
    with_activation(args.activation, [&](auto activation) {
      cast_row<T>(
          args, [&](int at) { return gate<T, decltype(activation)::value>(row[at], factors[at]); });
    });
  } else {
    cast_row<T>(args, [&](int at) { return row[at]; });
  }
}

}  // namespace

Status cast_rows(const Sp24CastRowsArgs& args) {
  if (args.cols < 8 || args.cols % 8 || args.stride % 8)
    return "the cast needs rows of whole vectors";
  if (std::max(args.rows, args.cols) > INT_MAX) return "the matrix is too large";
  if (args.rows == 0) return nullptr;
  if (args.activation < SP24_SILU || args.activation > SP24_SQUARED_RELU) {
    return "there is no such activation";
  }
  cudaLaunchAttribute overlap = {cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const int threads = std::min<int64_t>(ceil_div(args.cols, 8 * kKept * 32) * 32, kMostThreads);
  const auto stream = static_cast<cudaStream_t>(args.queue.stream);
  const cudaLaunchConfig_t config = {dim3(args.rows), dim3(threads), 0, stream, &overlap, 1};
  return with_16bit_type(args.dtype, [&](auto type) {
    using T = decltype(type);
    const auto kernel =
        args.gated ? sp24_cast_rows_kernel<T, true> : sp24_cast_rows_kernel<T, false>;
    return check(cudaLaunchKernelEx(&config, kernel, args));
  });
}

}  // namespace sp24
