// Helpers shared by all kernels and launchers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <type_traits>

#include "api.h"

namespace sp24 {

using bf16 = __nv_bfloat16;
using fp16 = __half;
using e4m3 = __nv_fp8_e4m3;
using e5m2 = __nv_fp8_e5m2;
struct e4m3_by_row : e4m3 {};  // SP24_E4M3_BY_ROW

// Null on success, else a static message.
using Status = const char*;

inline Status check(cudaError_t error) {
  if (error == cudaSuccess) return nullptr;
  cudaGetLastError();  // or the next launch would report this error again
  return cudaGetErrorString(error);
}

#define SP24_TRY(expression)                                   \
  do {                                                         \
    if (::sp24::Status failure = (expression)) return failure; \
  } while (false)

template <class Int>
__host__ __device__ constexpr Int ceil_div(Int a, int b) {
  return (a + b - 1) / b;
}

template <class... Params, class... Args>
Status enqueue(void (*kernel)(Params...), dim3 grid, dim3 block, const Sp24Queue& queue,
               const Args&... args) {
  kernel<<<grid, block, 0, static_cast<cudaStream_t>(queue.stream)>>>(args...);
  return check(cudaGetLastError());
}

// Those that the GEMMs may use. At least one cluster's worth.
inline Status count_multiprocessors(const Sp24Queue& queue, int& count) {
  SP24_TRY(check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, queue.device)));
  count = std::max<int64_t>(count - queue.reserved_sms, 2);
  return nullptr;
}

// The power of two at or below `amax * factor`, or infinity if that is not finite.
__device__ inline float scale_for(float amax, float factor) {
  const float bound = (amax < 1e-24f ? 1e-24f : amax) * factor;
  return __uint_as_float(__float_as_uint(bound) & 0x7f800000);
}

// NaN if either is.
__device__ inline float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Calls `body` with a value of the type that `dtype` names.
template <class Body>
Status with_16bit_type(Sp24Dtype dtype, Body body) {
  if (dtype == SP24_BF16) return body(bf16{});
  if (dtype == SP24_FP16) return body(fp16{});
  return "unsupported dtype";
}

template <class Body>
Status with_type(Sp24Dtype dtype, Body body) {
  return dtype == SP24_FP32 ? body(float{}) : with_16bit_type(dtype, body);
}

// Rounds two floats to T and joins them, `low` at the lower address. FP8 saturates.
template <class T>
__device__ inline uint32_t round_pair(float low, float high) {
  uint32_t pair;
  if constexpr (sizeof(T) == 1) {
    constexpr auto kKind = std::is_same_v<T, e4m3> ? __NV_E4M3 : __NV_E5M2;
    pair = __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, kKind);
  } else if constexpr (std::is_same_v<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class T>
__device__ inline float2 widen_pair(uint32_t pair) {
  if constexpr (std::is_same_v<T, bf16>) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  } else {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  }
}

// The launchers behind the C interface. The device is current when they are called.
Status sparsify(const Sp24SparsifyArgs& args);
Status prune(const Sp24SparsifyArgs& args);
Status prepare(const Sp24PrepareArgs& args);
Status cast_merged(const Sp24CastMergedArgs& args);
Status norm(const Sp24NormArgs& args);
Status copy(const Sp24CopyArgs& args);
Status unpack(const Sp24UnpackArgs& args);
Status fp8_scale(const Sp24ScaleArgs& args);
Status sum(const Sp24SumArgs& args);
Status activate(const Sp24ActivateArgs& args);
Status add(const Sp24AddArgs& args);
Status gather(const Sp24GatherArgs& args);
Status combine(const Sp24CombineArgs& args);
Status score_gradients(const Sp24ScoreGradientsArgs& args);
Status divergence(const Sp24DivergenceArgs& args);
Status log_sum_exp(const Sp24LogSumExpArgs& args);
Status loss_gradient(const Sp24LossGradientArgs& args);
Status select_masks(const Sp24WeightsArgs& args);
Status decay(const Sp24WeightsArgs& args);
Status merge(const Sp24WeightsArgs& args);
Status split(const Sp24WeightsArgs& args);
Status refresh(const Sp24WeightsArgs& args);
Status tally(const Sp24WeightsArgs& args);
Status cast_rows(const Sp24CastRowsArgs& args);
Status dense_gemm(const Sp24DenseGemmArgs& args);
Status gemm(const Sp24GemmArgs& args);
Status grouped_gemm(const Sp24GroupedGemmArgs& args);
Status grouped_gemm_sm90(const Sp24GroupedGemmArgs& args);
Status gemm_sm80(const Sp24GemmArgs& args);
Status gemm_sm90(const Sp24GemmArgs& args);
int gemm_sm90_kernel_count();
// Predicted for 16-bit operands, in hundredths of one stage of the largest tile.
int64_t gemm_sm90_time(const Sp24GemmArgs& args, int multiprocessors);
Status gemm_stream_sm90(const Sp24GemmArgs& args, int multiprocessors);
bool streaming_is_faster(const Sp24GemmArgs& args, int multiprocessors);

}  // namespace sp24
