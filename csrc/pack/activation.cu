// The work between an MLP's GEMMs, in one pass each way: the activation or its derivative, straight
// into the forms that the next GEMMs take.
//
// FP8 scales come from bounds on the results, so that nothing has to be read twice. FP8's range is
// wide enough for a bound that is loose by a few powers of two.
#include "pack/activation.cuh"
#include "pack/forms.cuh"

namespace sp24 {
namespace {

// A patch as it lies in memory, which takes half the registers. Past the edge it is zero, and so is
// every result.
template <class T>
struct RawPatch {
  Vector<T, 8> rows[4] = {};

  __device__ RawPatch(const void* data, const BlockGrid& grid, const PatchPosition& at) {
    const T* origin = static_cast<const T*>(data) + at.row * grid.cols + at.col;
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      if (data && r < at.height && at.width) {
        rows[r] = *reinterpret_cast<const Vector<T, 8>*>(origin + r * grid.cols);
      }
    }
  }

  __device__ float operator[](int i) const { return rows[i / 8].get(i % 8); }
};

__device__ inline float& entry(Patch& patch, int i) { return sp24::entry(patch, i / 8, i % 8); }

// `Out` is FP8 or T. The 16-bit forms are those of the rounded values, as if they had been stored.
template <class T, class Out>
__device__ inline void stage_result(FormWriter<Out>& writer, Patch& patch, float bound,
                                    double factor, const Sp24Result& result, const BlockGrid& grid,
                                    const PatchPosition& at, const uint64_t* noise_key = nullptr,
                                    int draw = 0) {
  if (result.plain) {
    // Counted in elements, the address would lose its alignment, and be written word by word.
    auto* origin = static_cast<Vector<T, 8>*>(result.plain) + ((at.row * grid.cols + at.col) >> 3);
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      if (r < at.height && at.width) {
        origin[r * (grid.cols >> 3)] =
            Vector<T, 8>::of([&](int c) { return entry(patch, 8 * r + c); });
      }
    }
  }
  if (sizeof(Out) == 2 && (result.forms.estimate || result.forms.column_sums)) {
#pragma unroll
    for (int i = 0; i < 32; i += 2) {
      const float2 pair = widen_pair<T>(round_pair<T>(entry(patch, i), entry(patch, i + 1)));
      entry(patch, i) = pair.x;
      entry(patch, i + 1) = pair.y;
    }
  }
  const float scale = scale_for(bound, factor);
  if (result.forms.scale && blockIdx.x + threadIdx.x == 0) *result.forms.scale = scale;
  writer.stage(patch, scale, result.forms, grid, at, noise_key, draw);
}

// The hidden values have no other forms, and saying so spares the code for them.
template <bool kFp8>
__device__ inline Sp24Result casts_only(const Sp24Result& it) {
  Sp24Result only = {};  // nvcc 13.0 takes the rest of a partial `{it.plain}` for undefined
  if constexpr (kFp8) {
    only.forms = {it.forms.scale, it.forms.cast, it.forms.cast_t};
  } else {
    only.plain = it.plain;
  }
  return only;
}

// As many as leave each thread enough registers.
constexpr int resident_blocks(bool fp8, bool gated, bool backward) {
  if (backward) return fp8 ? 4 : 3;
  return fp8 || !gated ? 7 : 5;
}

template <class T, bool kFp8, bool kGated, bool kBackward>
__global__ void __launch_bounds__(kPatchThreads, resident_blocks(kFp8, kGated, kBackward))
    sp24_activation_kernel(BlockGrid grid, const __grid_constant__ Sp24ActivateArgs args) {
  __shared__ FormWriter<std::conditional_t<kFp8, e4m3, T>> hidden_writer;
  __shared__ FormWriter<std::conditional_t<kFp8, e5m2, T>> source_writer, factor_writer;
  const PatchPosition at(grid, blockIdx.x);
  const RawPatch<T> source(args.source.data, grid, at);
  const RawPatch<T> factor(kGated ? args.factor.data : nullptr, grid, at);
  const RawPatch<T> grad(kBackward ? args.grad.data : nullptr, grid, at);

  Patch values, source_grad, factor_grad;
  with_activation(args.activation, [&](auto activation) {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const Point point = evaluate<decltype(activation)::value>(source[i]);
      const float weight = kGated ? factor[i] : 1.0f;
      entry(values, i) = point.value * weight;
      entry(source_grad, i) = grad[i] * weight * point.slope;
      entry(factor_grad, i) = grad[i] * point.value;
    }
  });

  const Point bound = bounds(args.activation, kFp8 ? *args.source.largest : 1.0f);
  const float factor_bound = kFp8 && kGated ? *args.factor.largest : 1.0f;
  const float grad_bound = kFp8 && kBackward ? *args.grad.largest : 1.0f;
  const Sp24Result hidden = casts_only<kFp8>(args.hidden);
  stage_result<T>(hidden_writer, values, bound.value * factor_bound, args.hidden_factor, hidden,
                  grid, at);
  // The factor's estimate is drawn first, as it is when the layers run one by one.
  if constexpr (kBackward && kGated) {
    stage_result<T>(factor_writer, factor_grad, grad_bound * bound.value, args.grad_factor,
                    args.factor_grad, grid, at, args.noise_key);
  }
  if constexpr (kBackward) {
    stage_result<T>(source_writer, source_grad, grad_bound * factor_bound * bound.slope,
                    args.grad_factor, args.source_grad, grid, at, args.noise_key, kGated);
  }

  if (kBackward || hidden.forms.cast_t) __syncthreads();
  if constexpr (kFp8) hidden_writer.write(hidden.forms, grid, at);
  if constexpr (kBackward) source_writer.write(args.source_grad.forms, grid, at);
  if constexpr (kBackward && kGated) factor_writer.write(args.factor_grad.forms, grid, at);
}

// Each flag in turn becomes a template argument.
template <class T, bool... kFlags>
Status launch(const Sp24ActivateArgs& args) {
  const bool flags[] = {bool(args.source.largest), bool(args.factor.data), bool(args.grad.data)};
  if constexpr (sizeof...(kFlags) < 3) {
    return flags[sizeof...(kFlags)] ? launch<T, kFlags..., true>(args)
                                    : launch<T, kFlags..., false>(args);
  } else {
    const int step = flags[0] ? Format<1>::kBlocksPerStage : 1;
    return BlockGrid(args.rows, args.cols, step)
        .launch(sp24_activation_kernel<T, kFlags...>, args.queue, args);
  }
}

}  // namespace

Status activate(const Sp24ActivateArgs& args) {
  if (args.cols % 8) return "the activation kernel needs rows of whole vectors";
  if (args.activation < SP24_SILU || args.activation > SP24_SQUARED_RELU)
    return "there is no such activation";
  SP24_TRY(with_16bit_type(args.dtype, [&](auto type) { return launch<decltype(type)>(args); }));
  return finish_forms(args.queue, args.rows, args.cols, args.noise_key, args.source_grad.forms,
                      args.factor_grad.forms);
}

}  // namespace sp24
