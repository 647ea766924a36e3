// One pass over an activation or a gradient that writes every form the GEMMs need of it: FP8 in
// either orientation, the unbiased 1:2 estimate along its rows, and the sums of its columns.
#include "pack/staging.cuh"

namespace sp24 {
namespace {

// A bijection on 32 bits in which every input bit affects every output bit.
__device__ inline uint32_t scramble(uint32_t x) {
  x = (x ^ x >> 16) * 0x7feb352d;
  x = (x ^ x >> 15) * 0x846ca68b;
  return x ^ x >> 16;
}

// Counter-based, so the result depends on no launch order. backends/noise.py draws the same bits.
struct Noise {
  uint32_t inner, outer;

  __device__ explicit Noise(uint64_t key) {
    inner = scramble(uint32_t(key) ^ scramble(key >> 32));
    outer = scramble(inner + uint32_t(key >> 32));
  }
  __device__ uint32_t at(uint32_t index) const { return scramble(scramble(index + inner) ^ outer); }
};

// Keeps one of the two, with a probability in proportion to its magnitude, and gives it the sum of
// both magnitudes. No unbiased choice of one in two has less variance.
__device__ inline float keep_one(float first, float second, uint32_t dice, bool& took_second) {
  const float total = fabsf(first) + fabsf(second);
  const float uniform = __fmaf_rn(float(dice), 0x1p-16f, 0x1p-17f);
  took_second = second != 0.0f && !(__fmul_rn(uniform, total) < fabsf(first));
  return copysignf(total, took_second ? second : first);
}

template <class Out>
__device__ inline void stage_estimate(const Patch& patch, float multiplier, Noise noise,
                                      uint32_t first_index, const PatchPosition& at,
                                      StagedBlock<Out>& staged) {
#pragma unroll
  for (int t = 0; t < 2; ++t) {
    uint32_t groups[4], metadata = 0x8888;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const uint32_t dice = noise.at(first_index + 4 * t + c);
      bool took_1, took_3;
      const float upper = keep_one(patch[t][c], patch[t][4 + c], dice & 0xffff, took_1);
      const float lower = keep_one(patch[t][8 + c], patch[t][12 + c], dice >> 16, took_3);
      groups[c] = round_pair<Out>(upper * multiplier, lower * multiplier);
      metadata |= (took_1 | took_3 << 2) << 4 * c;
    }
    staged.put_columns(at.tile_row, at.tile_col + t, groups, metadata);
  }
}

// Leaves each warp's sums of its 16 rows in `sums`.
__device__ inline void stage_column_sums(Patch& patch, float (&sums)[4][kBlock]) {
#pragma unroll
  for (int c = 0; c < 8; ++c) {
    float sum =
        (entry(patch, 0, c) + entry(patch, 1, c)) + (entry(patch, 2, c) + entry(patch, 3, c));
    sum += __shfl_xor_sync(0xffffffff, sum, 8);
    sum += __shfl_xor_sync(0xffffffff, sum, 16);
    if (threadIdx.x % 32 < 8) sums[threadIdx.x / 32][threadIdx.x % 8 * 8 + c] = sum;
  }
}

// The transposed FP8 block, as 64 lines of 16 words. Rotating each line by its patch keeps the
// writes of a warp to two per bank.
struct TransposedBlock {
  alignas(16) uint32_t words[kBlock][16];

  __device__ uint32_t& at(int line, int word) { return words[line][(word + line / 8 * 4) % 16]; }
};

template <class Source, class Out>
__global__ void __launch_bounds__(kPatchThreads, 6)
    sp24_prepare_kernel(BlockGrid grid, Strided<Source> source, const Sp24PrepareArgs args) {
  __shared__ StagedBlock<Out> estimate;
  __shared__ TransposedBlock transposed;
  __shared__ float sums[4][kBlock];
  const PatchPosition at(grid, blockIdx.x);
  Patch patch;
  load_patch(patch, source, at);
  const float multiplier = sizeof(Out) == 1 ? 1.0f / *args.scale : 1.0f;

  // FP8 lines are padded to 16 bytes, so a piece that starts inside one fits whole.
  if constexpr (sizeof(Out) == 1) {
    uint32_t rows[2][4];
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      quantize_tile<Out>(patch[t], multiplier, rows[t]);
      if (!args.cast_t) continue;
      uint32_t columns[4];
      transpose_bytes(rows[t], columns);
#pragma unroll
      for (int c = 0; c < 4; ++c)
        transposed.at(4 * (at.tile_col + t) + c, at.tile_row) = columns[c];
    }
    const int64_t stride = ceil_div(grid.cols, 16) * 16;
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      if (args.cast && r < at.height && at.col < stride) {
        *reinterpret_cast<uint2*>(args.cast + (at.row + r) * stride + at.col) = {rows[0][r],
                                                                                 rows[1][r]};
      }
    }
  }
  if (args.estimate) {
    const uint32_t first_index = (at.row >> 2) * grid.cols + at.col;
    stage_estimate(patch, multiplier, Noise(*args.noise_key), first_index, at, estimate);
  }
  if (args.column_sums) stage_column_sums(patch, sums);
  __syncthreads();

  const int64_t first_row = int64_t{at.row_block} * kBlock;
  const int64_t first_col = int64_t{at.col_block} * kBlock;
  if (sizeof(Out) == 1 && args.cast_t) {
    const int64_t stride = ceil_div(grid.rows, 16) * 16;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int line = 32 * i + threadIdx.x / 4, piece = threadIdx.x % 4;
      const int64_t row = first_row + 16 * piece;
      if (first_col + line < grid.cols && row < stride) {
        *reinterpret_cast<uint4*>(args.cast_t + (first_col + line) * stride + row) =
            reinterpret_cast<const uint4&>(transposed.at(line, 4 * piece));
      }
    }
  }
  if (args.estimate) {
    estimate.write_to(args.estimate + at.transposed_block(grid) * Format<sizeof(Out)>::kBlockBytes);
  }
  const int c = threadIdx.x;
  if (args.column_sums && c < kBlock && first_col + c < grid.cols && first_row < grid.rows) {
    args.block_sums[at.row_block * grid.cols + first_col + c] =
        (sums[0][c] + sums[1][c]) + (sums[2][c] + sums[3][c]);
  }
}

constexpr int kFinishColumns = 32, kFinishRows = 32;

// What has to wait for every block. The sums are added in a fixed order.
__global__ void __launch_bounds__(kFinishColumns* kFinishRows)
    sp24_prepare_finish_kernel(const Sp24PrepareArgs args) {
  if (args.estimate && blockIdx.x + threadIdx.x + threadIdx.y == 0) ++*args.noise_key;
  if (!args.column_sums) return;

  __shared__ float parts[kFinishRows][kFinishColumns];
  const int64_t col = int64_t{blockIdx.x} * kFinishColumns + threadIdx.x;
  const int64_t blocks = col < args.cols ? ceil_div(args.rows, kBlock) : 0;
  float sum = 0.0f;
#pragma unroll 8
  for (int64_t block = threadIdx.y; block < blocks; block += kFinishRows) {
    sum += args.block_sums[block * args.cols + col];
  }
  parts[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || col >= args.cols) return;
  for (int part = 1; part < kFinishRows; ++part) sum += parts[part][threadIdx.x];
  args.column_sums[col] = sum;
}

Status write_forms(const Sp24PrepareArgs& args) {
  return with_type(args.source_dtype, [&](auto source) -> Status {
    using Source = decltype(source);
    const auto launch = [&](auto out) {
      using Out = decltype(out);
      return BlockGrid(args.rows, args.cols, Format<sizeof(Out)>::kBlocksPerStage)
          .launch(sp24_prepare_kernel<Source, Out>, args.queue, Strided<Source>(args.source), args);
    };
    if (args.dtype == SP24_E4M3) return launch(e4m3{});
    if (args.dtype == SP24_E5M2) return launch(e5m2{});
    if constexpr (sizeof(Source) == 2) {
      if (args.dtype == args.source_dtype) return launch(source);
    }
    return "unsupported dtype";
  });
}

}  // namespace

Status prepare(const Sp24PrepareArgs& args) {
  SP24_TRY(write_forms(args));
  if (!args.estimate && !args.column_sums) return nullptr;
  const int64_t blocks = args.column_sums ? ceil_div(args.cols, kFinishColumns) : 1;
  const dim3 threads(kFinishColumns, kFinishRows);
  return enqueue(sp24_prepare_finish_kernel, blocks, threads, args.queue, args);
}

}  // namespace sp24
