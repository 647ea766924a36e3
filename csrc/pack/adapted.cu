// Casting a frozen weight to FP8 with its LoRA adapter added, so that the layer's own GEMMs apply
// the adapter too. The sum is never stored: the pass that finds its scale computes it as well.
#include "counters.cuh"
#include "pack/forms.cuh"

namespace sp24 {
namespace {

// A 16x8 by 8x8 product in TF32. A lane has two rows and two columns of the result.
__device__ inline void mma(float& top_left, float& top_right, float& low_left, float& low_right,
                           const float (&left)[4], float first, float second) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(top_left), "+f"(top_right), "+f"(low_left), "+f"(low_right)
      : "r"(as<uint32_t>(left[0])), "r"(as<uint32_t>(left[1])), "r"(as<uint32_t>(left[2])),
        "r"(as<uint32_t>(left[3])), "r"(as<uint32_t>(first)), "r"(as<uint32_t>(second)));
}

// The tensor cores add straight to the patches. They give each four lanes the same rows and the
// warp's eight such groups the same columns, but of our patches, every other group lies in the
// block's right half. So the summed axis has four ranks for the left half and the same four for the
// right, and a group's entries of B are zero in the half that is not its own.
template <class T>
__device__ inline void load_merged(Patch& patch, const Sp24CastMergedArgs& args,
                                   const Strided<T>& weight, const PatchPosition& at) {
  load_patch(patch, weight, at);
  const int group = threadIdx.x % 32 / 4, ranks = args.rank, cols = args.cols;
  const int col = at.col_block * kBlock + 4 * group;
  const float scaling = *args.scaling;
  const float *a = args.a + col, *b = args.b + at.row * ranks;
#pragma unroll 4
  for (int first = 0; first < ranks; first += 4) {
    const int rank = first + threadIdx.x % 4;
    Vector<float, 4> halves[2] = {};
    float of_rows[4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (rank < ranks && col + 32 * half < cols) {
        halves[half] = *reinterpret_cast<const Vector<float, 4>*>(a + rank * cols + 32 * half);
      }
    }
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      of_rows[r] = rank < ranks && r < at.height ? b[r * ranks + rank] * scaling : 0.0f;
    }
#pragma unroll
    for (int r = 0; r < 4; r += 2) {
      const bool is_right = group % 2;
      const float left[] = {is_right ? 0.0f : of_rows[r], is_right ? 0.0f : of_rows[r + 1],
                            is_right ? of_rows[r] : 0.0f, is_right ? of_rows[r + 1] : 0.0f};
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        mma(entry(patch, r, c), entry(patch, r, c + 4), entry(patch, r + 1, c),
            entry(patch, r + 1, c + 4), left, halves[0].get(c), halves[1].get(c));
      }
    }
  }
}

constexpr int kScalingBlocks = 2048, kResidentBlocks = 5;

// It goes from the last block to the first, to leave in L2 what the cast starts on.
template <class T>
__global__ void __launch_bounds__(kPatchThreads, kResidentBlocks)
    sp24_merged_scale_kernel(BlockGrid grid, Strided<T> weight, Counters* counters,
                             const __grid_constant__ Sp24CastMergedArgs args) {
  float amax[1] = {};
  for (int block = int(grid.blocks()) - 1 - int(blockIdx.x); block >= 0; block -= gridDim.x) {
    Patch patch;
    load_merged(patch, args, weight, PatchPosition(grid, block));
#pragma unroll
    for (int i = 0; i < 32; ++i) amax[0] = max_or_nan(amax[0], fabsf(entry(patch, i)));
  }
  if (pool_amax<kPatchThreads>(counters, amax)) *args.scale = scale_for(amax[0], args.factor);
}

template <class T>
__global__ void __launch_bounds__(kPatchThreads, kResidentBlocks)
    sp24_merged_prepare_kernel(BlockGrid grid, Strided<T> weight,
                               const __grid_constant__ Sp24CastMergedArgs args) {
  __shared__ FormWriter<e4m3> writer;
  const PatchPosition at(grid, blockIdx.x);
  Sp24Forms forms = {};
  forms.cast = args.cast;
  forms.cast_t = args.cast_t;
  Patch patch;
  load_merged(patch, args, weight, at);
  writer.stage(patch, *args.scale, forms, grid, at, nullptr);
  if (forms.cast_t) __syncthreads();
  writer.write(forms, grid, at);
}

}  // namespace

Status cast_merged(const Sp24CastMergedArgs& args) {
  if (args.cols % 4 || args.rank * args.cols > INT_MAX) return "this adapter cannot be merged";
  return with_16bit_type(args.dtype, [&](auto type) -> Status {
    using T = decltype(type);
    const BlockGrid grid(args.rows, args.cols);
    const Strided<T> weight(args.weight);
    if (args.factor) {
      Counters* counters;
      SP24_TRY(find_counters(args.queue, counters));
      SP24_TRY(enqueue(sp24_merged_scale_kernel<T>,
                       std::clamp<int64_t>(grid.blocks(), 1, kScalingBlocks), kPatchThreads,
                       args.queue, grid, weight, counters, args));
    }
    return grid.launch(sp24_merged_prepare_kernel<T>, args.queue, weight, args);
  });
}

}  // namespace sp24
