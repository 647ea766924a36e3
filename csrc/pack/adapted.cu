// Casting a frozen weight to FP8 with its LoRA adapter added, so that the layer's own GEMMs apply
// the adapter too. The sum is never stored: the pass that finds its scale computes it as well.
#include "counters.cuh"
#include "pack/forms.cuh"

namespace sp24 {
namespace {

constexpr int kRanks = 16;  // that are staged at a time

// A block's columns of A, or its rows of B, in bf16. A word holds two neighbouring ranks, and the
// padding gives each of four such pairs its own banks.
struct Factor {
  alignas(16) uint32_t words[kRanks / 2][kBlock + 8];

  __device__ uint4& four(int pair, int first) {
    return reinterpret_cast<uint4&>(words[pair][first]);
  }
};

__device__ inline void stage_a(Factor& a, const Sp24CastMergedArgs& args, int first_rank,
                               int first_col) {
  const int pair = threadIdx.x / 16, col = threadIdx.x % 16 * 4, cols = args.cols;
  float4 values[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int rank = first_rank + 2 * pair + i;
    if (rank < args.rank && first_col + col < cols) {
      values[i] = *reinterpret_cast<const float4*>(args.a + rank * cols + first_col + col);
    }
  }
  const auto [even, odd] = values;
  a.four(pair, col) = {round_pair<bf16>(even.x, odd.x), round_pair<bf16>(even.y, odd.y),
                       round_pair<bf16>(even.z, odd.z), round_pair<bf16>(even.w, odd.w)};
}

__device__ inline void stage_b(Factor& b, const Sp24CastMergedArgs& args, int first_rank,
                               int first_row) {
  const int pair = threadIdx.x % 8, ranks = args.rank, rank = first_rank + 2 * pair;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = 16 * i + threadIdx.x / 8;
    const auto value = [&](int rank) {
      const bool inside = rank < ranks && first_row + row < args.rows;
      return inside ? args.b[(first_row + row) * ranks + rank] : 0.0f;
    };
    b.words[pair][row] = round_pair<bf16>(value(rank), value(rank + 1));
  }
}

// Adds a 16x16 by 16x8 product to rows `r` and `r + 1`, and columns `c` and `c + 4`, of each patch.
__device__ inline void mma(Patch& patch, int r, int c, uint4 left, uint32_t first,
                           uint32_t second) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(entry(patch, r, c)), "+f"(entry(patch, r, c + 4)), "+f"(entry(patch, r + 1, c)),
        "+f"(entry(patch, r + 1, c + 4))
      : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(first), "r"(second));
}

// The tensor cores write straight to the patches. They give each four lanes the same rows, and the
// warp's eight such groups the same columns. But of our patches, every other group lies in the
// block's right half. So the summed axis has eight ranks for the left half and the same eight for
// the right, and a group's entries of B are zero in the half that is not its own.
__device__ inline void multiply(Patch& patch, Factor& a, Factor& b, const PatchPosition& at) {
  const int group = threadIdx.x % 32 / 4;
#pragma unroll
  for (int first = 0; first < kRanks / 2; first += 4) {
    const int pair = first + threadIdx.x % 4;
    const uint4 left = a.four(pair, 4 * group), right = a.four(pair, 32 + 4 * group);
    const uint4 rows = b.four(pair, 4 * at.tile_row);
#pragma unroll
    for (int r = 0; r < 4; r += 2) {
      const uint32_t upper = r ? rows.z : rows.x, lower = r ? rows.w : rows.y;
      const uint4 own = group % 2 ? uint4{0, 0, upper, lower} : uint4{upper, lower, 0, 0};
      mma(patch, r, 0, own, left.x, right.x);
      mma(patch, r, 1, own, left.y, right.y);
      mma(patch, r, 2, own, left.z, right.z);
      mma(patch, r, 3, own, left.w, right.w);
    }
  }
}

// Fills a patch that is zero. The weight is on its way while the adapter is multiplied.
template <class T>
__device__ inline void load_merged(Patch& patch, const Sp24CastMergedArgs& args,
                                   const PatchPosition& at) {
  __shared__ Factor a, b;
  const RawPatch<T> weight(args.weight, args.cols, at);
  const float scaling = *args.scaling;
  for (int first_rank = 0; first_rank < args.rank; first_rank += kRanks) {
    __syncthreads();
    stage_a(a, args, first_rank, at.col_block * kBlock);
    stage_b(b, args, first_rank, at.row_block * kBlock);
    __syncthreads();
    multiply(patch, a, b, at);
  }
#pragma unroll
  for (int i = 0; i < 32; ++i) entry(patch, i) = fmaf(entry(patch, i), scaling, weight[i]);
}

constexpr int kScalingBlocks = 2048;

// It goes from the last block to the first, to leave in L2 what the cast starts on.
template <class T>
__global__ void __launch_bounds__(kPatchThreads, 6)
    sp24_merged_scale_kernel(BlockGrid grid, Counters* counters,
                             const __grid_constant__ Sp24CastMergedArgs args) {
  float amax[1] = {};
  for (int block = int(grid.blocks()) - 1 - int(blockIdx.x); block >= 0; block -= gridDim.x) {
    Patch patch = {};
    load_merged<T>(patch, args, PatchPosition(grid, block));
#pragma unroll
    for (int i = 0; i < 32; ++i) amax[0] = max_or_nan(amax[0], fabsf(entry(patch, i)));
  }
  if (pool_amax<kPatchThreads>(counters, amax)) *args.scale = scale_for(amax[0], args.factor);
}

template <class T>
__global__ void __launch_bounds__(kPatchThreads, 5)
    sp24_merged_prepare_kernel(BlockGrid grid, const __grid_constant__ Sp24CastMergedArgs args) {
  __shared__ FormWriter<e4m3> writer;
  const PatchPosition at(grid, blockIdx.x);
  Sp24Forms forms = {};
  forms.cast = args.cast;
  forms.cast_t = args.cast_t;
  Patch patch = {};
  load_merged<T>(patch, args, at);
  writer.stage(patch, *args.scale, forms, grid, at, nullptr);
  if (forms.cast_t) __syncthreads();
  writer.write(forms, grid, at);
}

}  // namespace

Status cast_merged(const Sp24CastMergedArgs& args) {
  if (args.cols % 8 || args.rank * std::max(args.rows, args.cols) > INT_MAX) {
    return "this adapter cannot be merged";
  }
  return with_16bit_type(args.dtype, [&](auto type) -> Status {
    using T = decltype(type);
    const BlockGrid grid(args.rows, args.cols);
    if (args.factor) {
      Counters* counters;
      SP24_TRY(find_counters(args.queue, counters));
      SP24_TRY(enqueue(sp24_merged_scale_kernel<T>,
                       std::clamp<int64_t>(grid.blocks(), 1, kScalingBlocks), kPatchThreads,
                       args.queue, grid, counters, args));
    }
    return grid.launch(sp24_merged_prepare_kernel<T>, args.queue, args);
  });
}

}  // namespace sp24
