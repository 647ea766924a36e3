// Over a whole model's weights: choosing their masks, masked decay, and their statistics.
#include "pack/batch.cuh"
#include "pack/select.cuh"

namespace sp24 {
namespace {

template <class T, Sp24Rule kRule>
__global__ void __launch_bounds__(kPatchThreads, 4)
    sp24_select_masks_kernel(const __grid_constant__ Batch batch) {
  const Sp24Weight& weight = batch.weights[blockIdx.y];
  for_each_patch<T>(weight, [&](Patch& values, const PatchPosition& at) {
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      decide_tile<T, kRule>(values[t], t, amax_of(values[t]), at, weight.mask);
    }
  });
}

template <class T>
__global__ void __launch_bounds__(kPatchThreads, 4)
    sp24_decay_kernel(const __grid_constant__ Batch batch) {
  const Sp24Weight& weight = batch.weights[blockIdx.y];
  const float decay = batch.args.decay, scale = batch.args.grad_scale ? *batch.args.grad_scale : 1;
  for_each_patch<T>(weight, [&](Patch& values, const PatchPosition& at) {
    Patch grad;
    load_patch(grad, Strided<T>(weight.grad), at);
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      const uint32_t mask = at.has_tile(t) ? weight.mask[at.mask_index + t] : 0;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        // Separate roundings, as in the reference backend.
        const float term = __fmul_rn(decay, values[t][i] * scale);
        grad[t][i] = __fadd_rn(grad[t][i], mask >> i & 1 ? 0.0f : term);
      }
    }
    store_patch(grad, Strided<T>(weight.grad), at);
  });
}

template <class T>
__global__ void __launch_bounds__(kPatchThreads)
    sp24_tally_kernel(const __grid_constant__ Batch batch) {
  const Sp24Weight& weight = batch.weights[blockIdx.y];
  uint32_t kept = 0, flipped = 0;
  float kept_energy = 0, energy = 0;
  for_each_patch<T>(weight, [&](Patch& values, const PatchPosition& at) {
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      if (!at.has_tile(t)) continue;
      const uint32_t mask = weight.mask[at.mask_index + t];
      kept += __popc(mask);
      flipped += __popc(mask ^ weight.previous_mask[at.mask_index + t]);
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const float square = values[t][i] * values[t][i];
        kept_energy += mask >> i & 1 ? square : 0.0f;
        energy += square;
      }
    }
  });

  __shared__ float4 by_thread[kPatchThreads];
  by_thread[threadIdx.x] = {float(kept), float(flipped), kept_energy, energy};
  __syncthreads();
  if (threadIdx.x >= 4) return;
  double total = 0;
  for (const float4& sums : by_thread) total += (&sums.x)[threadIdx.x];
  batch.args.tallies[4 * (blockIdx.y * kTallySlices + blockIdx.x) + threadIdx.x] = total;
}

}  // namespace

Status select_masks(const Sp24WeightsArgs& args) {
  return with_type(args.dtype, [&](auto type) {
    return with_rule<SP24_ROWWISE_ABS>(args.rule, [&](auto rule) {
      return launch(sp24_select_masks_kernel<decltype(type), rule()>, args);
    });
  });
}

Status decay(const Sp24WeightsArgs& args) {
  return with_type(args.dtype,
                   [&](auto t) { return launch(sp24_decay_kernel<decltype(t)>, args); });
}

Status tally(const Sp24WeightsArgs& args) {
  return with_type(args.dtype,
                   [&](auto t) { return launch(sp24_tally_kernel<decltype(t)>, args); });
}

}  // namespace sp24
