// RMSNorm and LayerNorm in one pass each way. A thread holds eight entries of a row, so nothing is
// read twice. Backward finds the row's statistics again, which costs no memory traffic.
#include <bit>

#include "pack/forms.cuh"

namespace sp24 {
namespace {

constexpr int kMostThreads = SP24_WIDEST_NORM / 8, kFewestThreads = 128;

// Sums over the threads of a row, in a fixed order. Several narrow rows share a warp.
template <int kCount>
__device__ inline void sum_over_row(float (&sums)[kCount]) {
  __shared__ float by_warp[kCount][kMostThreads / 32];
  const auto over_lanes = [&](int lanes) {
    while (lanes /= 2) {
      for (float& sum : sums) sum += __shfl_xor_sync(0xffffffff, sum, lanes);
    }
  };
  over_lanes(min(blockDim.x, 32));
  if (blockDim.x <= 32) return;
  const int warps = blockDim.x / 32, first = threadIdx.y * warps, lane = threadIdx.x % 32;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (lane == 0) by_warp[i][first + threadIdx.x / 32] = sums[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i] = lane < warps ? by_warp[i][first + lane] : 0.0f;
  over_lanes(32);
}

template <class T>
__device__ inline Vector<T, 8> load(const void* data, int64_t index, bool inside) {
  return inside ? static_cast<const Vector<T, 8>*>(data)[index] : Vector<T, 8>{};
}

// Adds this thread's entries of a weight or a bias, if there is one.
__device__ inline void add_parameter(float (&sums)[8], const void* data, Sp24Dtype dtype) {
  const auto add = [&](auto type) {
    const auto vector = load<decltype(type)>(data, threadIdx.x, true);
#pragma unroll
    for (int j = 0; j < 8; ++j) sums[j] += vector.get(j);
  };
  if (data) dtype == SP24_FP32 ? add(float{}) : dtype == SP24_BF16 ? add(bf16{}) : add(fp16{});
}

// Each row of the CTA's threads takes every `parts`th row of the matrix.
template <class In, class Out, bool kBackward>
__global__ void __launch_bounds__(kMostThreads)
    sp24_norm_kernel(const __grid_constant__ Sp24NormArgs args, int parts, float eps) {
  const int vectors = args.cols / 8, part = blockIdx.x * blockDim.y + threadIdx.y;
  const bool has_columns = threadIdx.x < vectors && part < parts;
  const float share = 1.0f / args.cols;
  float weight[8], weight_grad[8] = {}, bias_grad[8] = {};
  for (float& entry : weight) entry = args.adds_one || !args.weight;
  if (has_columns) add_parameter(weight, args.weight, args.parameter_dtype);

  for (int64_t first = 0; first < args.rows; first += parts) {
    const bool inside = has_columns && first + part < args.rows;
    const int64_t index = (first + part) * vectors + threadIdx.x;
    const auto source = load<In>(args.source, index, inside);
    const auto grad = load<Out>(args.grad, index, kBackward && inside);
    float mean[1] = {};
    if (args.centers) {
#pragma unroll
      for (int j = 0; j < 8; ++j) mean[0] += source.get(j) * share;
      sum_over_row(mean);
    }
    const auto centered = [&](int j) { return inside ? source.get(j) - mean[0] : 0.0f; };
    const auto weighted = [&](int j) { return grad.get(j) * weight[j]; };
    float sums[kBackward ? 3 : 1] = {};
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      sums[0] += centered(j) * centered(j);
      if constexpr (kBackward) sums[1] += weighted(j) * centered(j), sums[2] += weighted(j);
    }
    sum_over_row(sums);
    if (!inside) continue;

    const float gain = rsqrtf(sums[0] * share + eps);
    if constexpr (kBackward) {
      const float along = sums[1] * share * gain, drift = args.centers ? sums[2] * share : 0.0f;
      static_cast<Vector<In, 8>*>(args.out)[index] = Vector<In, 8>::of([&](int j) {
        const float normalised = centered(j) * gain;
        weight_grad[j] += grad.get(j) * normalised;
        bias_grad[j] += grad.get(j);
        return (weighted(j) - drift - normalised * along) * gain;
      });
    } else {
      float result[8];
#pragma unroll
      for (int j = 0; j < 8; ++j) result[j] = centered(j) * gain * weight[j];
      add_parameter(result, args.bias, args.parameter_dtype);
      static_cast<Vector<Out, 8>*>(args.out)[index] =
          Vector<Out, 8>::of([&](int j) { return result[j]; });
    }
  }

  const auto store = [&](float* by_part, const float (&sums)[8]) {
    if (!kBackward || !by_part || !has_columns) return;
    reinterpret_cast<Vector<float, 8>*>(by_part)[part * vectors + threadIdx.x] =
        Vector<float, 8>::of([&](int j) { return sums[j]; });
  };
  store(args.weight_grad.by_part, weight_grad);
  store(args.bias_grad.by_part, bias_grad);
}

Sp24Forms as_forms(const Sp24ColumnSums& sums) {
  return {.column_sums = sums.total, .block_sums = sums.by_part};
}

}  // namespace

Status norm(const Sp24NormArgs& args) {
  if (args.cols % 8 || args.cols > SP24_WIDEST_NORM || args.rows > INT_MAX) {
    return "the norm kernel cannot take this size";
  }
  const unsigned vectors = args.cols / 8;
  const int width = vectors < 32 ? std::bit_ceil(vectors) : ceil_div(vectors, 32) * 32;
  const dim3 block(width, ceil_div(kFewestThreads, width));
  int64_t parts = args.rows;
  if (args.weight_grad.total || args.bias_grad.total) {  // one wave, for the fewest partial sums
    int multiprocessors;
    SP24_TRY(count_multiprocessors(args.queue, multiprocessors));
    const int64_t resident = multiprocessors * (kMostThreads / (block.x * block.y)) * block.y;
    parts = std::min({parts, resident, args.most_parts});
  }
  SP24_TRY(with_type(args.source_dtype, [&](auto in) {
    return with_type(args.result_dtype, [&](auto out) {
      using In = decltype(in);
      using Out = decltype(out);
      return enqueue(args.grad ? sp24_norm_kernel<In, Out, true> : sp24_norm_kernel<In, Out, false>,
                     ceil_div(parts, block.y), block, args.queue, args, int(parts),
                     float(args.eps));
    });
  }));
  return finish_forms(args.queue, parts * kBlock, args.cols, nullptr, as_forms(args.weight_grad),
                      as_forms(args.bias_grad));
}

}  // namespace sp24
