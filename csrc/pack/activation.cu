// The work between an MLP's GEMMs, in one pass each way: the activation or its derivative, straight
// into the forms that the next GEMMs take.
//
// For FP8, a pass that only reads comes first, and finds the scales. A bound from the inputs' own
// largest values would be far too high whenever two of them have outliers in different places.
#include <cstring>

#include "counters.cuh"
#include "pack/activation.cuh"
#include "pack/forms.cuh"

namespace sp24 {
namespace {

// Where the factor is: nowhere, in a matrix of its own, or in the right half of the source's.
enum class Factor { kNone, kApart, kJoined };

// Calls `visit(i, hidden, source_grad, factor_grad)` for each entry of this thread's patch.
template <class T, Factor kFactor, bool kBackward, class Visit>
__device__ inline void for_each_result(const Sp24ActivateArgs& args, const PatchPosition& at,
                                       Visit visit) {
  constexpr bool kGated = kFactor != Factor::kNone, kJoined = kFactor == Factor::kJoined;
  const int64_t stride = kJoined ? 2 * args.cols : args.cols;
  const void* factors = kJoined ? static_cast<const T*>(args.source) + args.cols : args.factor;
  const RawPatch<T> source(args.source, stride, at), factor(kGated ? factors : nullptr, stride, at);
  const RawPatch<T> grad(kBackward ? args.grad : nullptr, args.cols, at);
  with_activation(args.activation, [&](auto activation) {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const Point point = evaluate<decltype(activation)::value>(source[i]);
      const float weight = kGated ? factor[i] : 1.0f;
      visit(i, point.value * weight, grad[i] * weight * point.slope, grad[i] * point.value);
    }
  });
}

constexpr int kScalingBlocks = 2048;

// It goes from the last block to the first. So it starts on what the GEMM has left in L2, and
// leaves there what the next pass starts on.
template <class T, Factor kFactor, bool kBackward>
__global__ void __launch_bounds__(kPatchThreads, 6)
    sp24_activation_scales_kernel(Counters* counters,
                                  const __grid_constant__ Sp24ActivateArgs args) {
  const BlockGrid grid(args.used_rows ? *args.used_rows : args.rows, args.cols);
  float amax[3] = {};
  for (int block = int(grid.blocks()) - 1 - int(blockIdx.x); block >= 0; block -= gridDim.x) {
    const auto see = [&](int, float hidden, float source_grad, float factor_grad) {
      amax[0] = max_or_nan(amax[0], fabsf(hidden));
      if (kBackward) amax[1] = max_or_nan(amax[1], fabsf(source_grad));
      if (kBackward && kFactor != Factor::kNone) {
        float& largest = amax[kFactor == Factor::kJoined ? 1 : 2];  // joined halves share a scale
        largest = max_or_nan(largest, fabsf(factor_grad));
      }
    };
    for_each_result<T, kFactor, kBackward>(args, PatchPosition(grid, block), see);
  }
  if (!pool_amax<kPatchThreads>(counters, amax)) return;
  *args.hidden.forms.scale = scale_for(amax[0], args.hidden_factor);
  if (kBackward) *args.source_grad.forms.scale = scale_for(amax[1], args.grad_factor);
  if (kBackward && kFactor == Factor::kApart) {
    *args.factor_grad.forms.scale = scale_for(amax[2], args.grad_factor);
  }
}

// Forward takes the rows of the hidden values, and wgrad their columns. Saying so spares the code
// for the other forms.
template <bool kFp8, bool kBackward>
__host__ __device__ inline Sp24Result forms_of_hidden(const Sp24Result& all) {
  Sp24Result only = {};  // nvcc 13.0 takes the rest of a partial `{all.plain}` for undefined
  if (kFp8) only.forms.scale = all.forms.scale;
  only.plain = all.plain;
  if (kFp8 && !kBackward) only.forms.cast = all.forms.cast;
  if (kFp8 && kBackward) only.forms.cast_t = all.forms.cast_t;
  if (!kBackward) only.forms.top = all.forms.top;
  if (kBackward) only.forms.estimate = all.forms.estimate;
  return only;
}

// Joined halves never have them, and saying so spares registers.
__device__ inline Sp24Result without_sums(Sp24Result result) {
  result.forms.column_sums = nullptr;
  return result;
}

// Finds forward's mask again, from the values as forward ranked them.
template <class Out, bool kGated>
__device__ inline void prune(Patch& hidden, float scale, Patch& source_grad, Patch& factor_grad,
                             bool masks_gradients) {
  Twin<Out> twins[16];
  make_twins<Out>(hidden, multiplier_for<Out>(scale), twins);
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const Twin<Out>* row = twins + i / 4 * 4;
    const uint32_t kept = pick_top(row[0], row[1], row[2], row[3]).keeps(i % 4);
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      const uint32_t mask = __byte_perm(kept, 0, t ? 0x3333 : 0x0000);
      const auto keep = [&](float& value, uint32_t anyway) {
        const auto masked = [](int bits, int mask, int anyway) { return bits & (mask | anyway); };
        value = as<float>(bitwise(as<uint32_t>(value), mask, anyway, masked));
      };
      keep(hidden[t][i], 0);
      keep(source_grad[t][i], masks_gradients ? 0 : ~0u);
      if (kGated) keep(factor_grad[t][i], masks_gradients ? 0 : ~0u);
    }
  }
}

// As many as leave each thread enough registers.
constexpr int resident_blocks(bool fp8, Factor factor, bool backward) {
#if __CUDA_ARCH__ < 890  // where converting to FP8 takes many instructions
  return backward ? 3 : 5;
#endif
  if (backward) return fp8 && factor != Factor::kJoined ? 4 : 3;
  return factor == Factor::kNone && !fp8 ? 6 : 5;
}

template <class T, bool kFp8, Factor kFactor, bool kBackward>
__global__ void __launch_bounds__(kPatchThreads, resident_blocks(kFp8, kFactor, kBackward))
    sp24_activation_kernel(BlockGrid grid, const __grid_constant__ Sp24ActivateArgs args) {
  constexpr bool kGated = kFactor != Factor::kNone, kJoined = kFactor == Factor::kJoined;
  using Hidden = std::conditional_t<kFp8, e4m3, T>;
  __shared__ FormWriter<Hidden> hidden_writer;
  __shared__ FormWriter<std::conditional_t<kFp8, e5m2, T>> source_writer, factor_writer;
  PatchPosition at(grid, blockIdx.x);
  if constexpr (kJoined && kBackward) at.width = 8;  // known, which spares registers
  const BlockGrid inner = kJoined ? grid.twice_as_wide() : grid;
  const PatchPosition factor_at = kJoined ? at.moved_right(grid.col_blocks) : at;
  const Sp24Result hidden_result = forms_of_hidden<kFp8, kBackward>(args.hidden);
  const Sp24Result& source_result = kJoined ? without_sums(args.source_grad) : args.source_grad;
  const Sp24Result& factor_result = kJoined ? source_result : args.factor_grad;

  Patch hidden, source_grad, factor_grad;
  const auto keep = [&](int i, float value, float of_source, float of_factor) {
    entry(hidden, i) = value;
    entry(source_grad, i) = of_source;
    entry(factor_grad, i) = of_factor;
  };
  for_each_result<T, kFactor, kBackward>(args, at, keep);
  const auto scale_of = [](const Sp24Result& result) { return kFp8 ? *result.forms.scale : 1.0f; };
  if (kBackward && args.pruning != SP24_NO_PRUNING) {
    prune<Hidden, kGated>(hidden, scale_of(hidden_result), source_grad, factor_grad,
                          args.pruning == SP24_PRUNE_AND_MASK);
  }

  // The estimates are drawn in the order of the layers' own backward passes.
  const int drawn = hidden_result.forms.estimate != nullptr;
  stage_result<T>(hidden_writer, hidden, scale_of(hidden_result), hidden_result, grid, at,
                  args.noise_key);
  if constexpr (kBackward && kGated) {
    stage_result<T>(factor_writer, factor_grad, scale_of(factor_result), factor_result, inner,
                    factor_at, args.noise_key, drawn);
  }
  if constexpr (kBackward) {
    stage_result<T>(source_writer, source_grad, scale_of(source_result), source_result, inner, at,
                    args.noise_key, drawn + (kFactor == Factor::kApart));
  }

  if (kBackward || hidden_result.forms.top) __syncthreads();
  hidden_writer.write(hidden_result.forms, grid, at);
  if constexpr (kBackward) source_writer.write(source_result.forms, inner, at);
  if constexpr (kBackward && kGated) factor_writer.write(factor_result.forms, inner, factor_at);
}

template <class T, bool kFp8, Factor kFactor, bool kBackward>
Status launch(const Sp24ActivateArgs& args) {
  const Sp24Result written = forms_of_hidden<kFp8, kBackward>(args.hidden);
  if (std::memcmp(&written, &args.hidden, sizeof(written))) {
    return "this pass does not write the hidden values in that form";
  }
  BlockGrid grid(args.rows, args.cols, kFp8 ? Format<1>::kBlocksPerStage : 1);
  // Two halves have an even number of blocks between them.
  if (kFactor == Factor::kJoined && kBackward) grid.col_blocks = args.cols / kBlock;
  if constexpr (kFp8) {
    Counters* counters;
    SP24_TRY(find_counters(args.queue, counters));
    SP24_TRY(enqueue(sp24_activation_scales_kernel<T, kFactor, kBackward>,
                     std::clamp<int64_t>(grid.blocks(), 1, kScalingBlocks), kPatchThreads,
                     args.queue, counters, args));
  }
  return grid.launch(sp24_activation_kernel<T, kFp8, kFactor, kBackward>, args.queue, args);
}

template <class T, bool kFp8, Factor kFactor>
Status launch(const Sp24ActivateArgs& args) {
  return args.grad ? launch<T, kFp8, kFactor, true>(args) : launch<T, kFp8, kFactor, false>(args);
}

template <class T, bool kFp8>
Status launch(const Sp24ActivateArgs& args) {
  if (args.joined) return launch<T, kFp8, Factor::kJoined>(args);
  return args.factor ? launch<T, kFp8, Factor::kApart>(args) : launch<T, kFp8, Factor::kNone>(args);
}

}  // namespace

Status activate(const Sp24ActivateArgs& args) {
  if (args.cols % 8) return "the activation kernel needs rows of whole vectors";
  if (args.joined && (args.cols % kBlock || args.source_grad.forms.column_sums)) {
    return "joined halves must be whole blocks, and get no column sums";
  }
  if (args.activation < SP24_SILU || args.activation > SP24_SQUARED_RELU)
    return "there is no such activation";
  SP24_TRY(with_16bit_type(args.dtype, [&](auto type) {
    using T = decltype(type);
    return args.hidden.forms.scale ? launch<T, true>(args) : launch<T, false>(args);
  }));
  return finish_forms(args.queue, args.rows, args.cols * (args.joined ? 2 : 1), args.noise_key,
                      args.source_grad.forms, args.joined ? Sp24Forms{} : args.factor_grad.forms,
                      args.hidden.forms.estimate != nullptr);
}

}  // namespace sp24
