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

// Joined halves never have them, and saying so spares registers.
__device__ inline Sp24Result without_sums(Sp24Result it) {
  it.forms.column_sums = nullptr;
  return it;
}

// Where the factor is: nowhere, in a matrix of its own, or in the right half of the source's.
enum class Factor { kNone, kApart, kJoined };

// As many as leave each thread enough registers.
constexpr int resident_blocks(bool fp8, Factor factor, bool backward) {
#if __CUDA_ARCH__ < 890  // where converting to FP8 takes many instructions
  if (backward) return 3;
#endif
  if (backward) return fp8 ? 4 : 3;
  return factor == Factor::kNone || (fp8 && factor == Factor::kApart) ? 7 : 5;
}

template <class T, bool kFp8, Factor kFactor, bool kBackward>
__global__ void __launch_bounds__(kPatchThreads, resident_blocks(kFp8, kFactor, kBackward))
    sp24_activation_kernel(BlockGrid grid, const __grid_constant__ Sp24ActivateArgs args) {
  constexpr bool kGated = kFactor != Factor::kNone, kJoined = kFactor == Factor::kJoined;
  __shared__ FormWriter<std::conditional_t<kFp8, e4m3, T>> hidden_writer;
  __shared__ FormWriter<std::conditional_t<kFp8, e5m2, T>> source_writer, factor_writer;
  PatchPosition at(grid, blockIdx.x);
  if constexpr (kJoined) at.height = 4, at.width = 8;  // known, which spares registers
  const BlockGrid inner = kJoined ? grid.twice_as_wide() : grid;
  const PatchPosition factor_at = kJoined ? at.moved_right(grid.col_blocks) : at;
  const Sp24WithAmax& factor_input = kJoined ? args.source : args.factor;
  const Sp24Result& source_result = kJoined ? without_sums(args.source_grad) : args.source_grad;
  const Sp24Result& factor_result = kJoined ? source_result : args.factor_grad;

  const RawPatch<T> source(args.source.data, inner, at);
  const RawPatch<T> factor(kGated ? factor_input.data : nullptr, inner, factor_at);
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

  const Point bound = bounds(args.activation, kFp8 ? *args.source.amax : 1.0f);
  const float factor_bound = kFp8 && kGated ? *factor_input.amax : 1.0f;
  const float grad_bound = kFp8 && kBackward ? *args.grad.amax : 1.0f;
  const Sp24Result hidden = casts_only<kFp8>(args.hidden);
  stage_result<T>(hidden_writer, values, bound.value * factor_bound, args.hidden_factor, hidden,
                  grid, at);
  // Joined halves share a scale.
  const auto bound_of = [&](bool is_source) {
    const float for_source = grad_bound * factor_bound * bound.slope;
    const float for_factor = grad_bound * bound.value;
    return kJoined ? max_or_nan(for_source, for_factor) : is_source ? for_source : for_factor;
  };
  // The factor's estimate is drawn first, as it is when the layers run one by one.
  if constexpr (kBackward && kGated) {
    stage_result<T>(factor_writer, factor_grad, bound_of(false), args.grad_factor, factor_result,
                    inner, factor_at, args.noise_key);
  }
  if constexpr (kBackward) {
    stage_result<T>(source_writer, source_grad, bound_of(true), args.grad_factor, source_result,
                    inner, at, args.noise_key, kFactor == Factor::kApart);
  }

  if (kBackward || hidden.forms.cast_t) __syncthreads();
  if constexpr (kFp8) hidden_writer.write(hidden.forms, grid, at);
  if constexpr (kBackward) source_writer.write(source_result.forms, inner, at);
  if constexpr (kBackward && kGated) factor_writer.write(factor_result.forms, inner, factor_at);
}

template <class T, bool kFp8, Factor kFactor>
Status launch(const Sp24ActivateArgs& args) {
  BlockGrid grid(args.rows, args.cols, kFp8 ? Format<1>::kBlocksPerStage : 1);
  // Two halves have an even number of blocks between them.
  if (kFactor == Factor::kJoined) grid.col_blocks = args.cols / kBlock;
  return grid.launch(args.grad.data ? sp24_activation_kernel<T, kFp8, kFactor, true>
                                    : sp24_activation_kernel<T, kFp8, kFactor, false>,
                     args.queue, args);
}

template <class T, bool kFp8>
Status launch(const Sp24ActivateArgs& args) {
  if (args.joined) return launch<T, kFp8, Factor::kJoined>(args);
  return args.factor.data ? launch<T, kFp8, Factor::kApart>(args)
                          : launch<T, kFp8, Factor::kNone>(args);
}

}  // namespace

Status activate(const Sp24ActivateArgs& args) {
  if (args.cols % 8) return "the activation kernel needs rows of whole vectors";
  if (args.joined &&
      (args.rows % 128 || args.cols % kBlock || args.source_grad.forms.column_sums)) {
    return "joined halves must be whole blocks, and get no column sums";
  }
  if (args.activation < SP24_SILU || args.activation > SP24_SQUARED_RELU)
    return "there is no such activation";
  SP24_TRY(with_16bit_type(args.dtype, [&](auto type) {
    using T = decltype(type);
    return args.source.amax ? launch<T, true>(args) : launch<T, false>(args);
  }));
  return finish_forms(args.queue, args.rows, args.cols * (args.joined ? 2 : 1), args.noise_key,
                      args.source_grad.forms, args.joined ? Sp24Forms{} : args.factor_grad.forms);
}

}  // namespace sp24
