// Writing a block of an activation or a gradient in every form that the GEMMs need of it: FP8 in
// either orientation, the unbiased 1:2 estimate along its rows, and the sums of its columns.
#pragma once

#include "pack/staging.cuh"

namespace sp24 {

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

// Lives in shared memory. The CTA synchronises between `stage` and `write`.
template <class Out>
class FormWriter {
 public:
  // The estimate, if there is one, takes the `draw`th key from `noise_key`.
  __device__ void stage(Patch& patch, float scale, const Sp24Forms& forms, const BlockGrid& grid,
                        const PatchPosition& at, const uint64_t* noise_key, int draw = 0) {
    const float multiplier = sizeof(Out) == 1 ? __frcp_rn(scale) : 1.0f;
    if constexpr (sizeof(Out) == 1) {
      if (forms.cast || forms.cast_t) stage_casts(patch, multiplier, forms, grid, at);
    }
    if (forms.estimate) {
      const uint32_t first_index = (at.row >> 2) * grid.cols + at.col;
      stage_estimate(patch, multiplier, Noise(*noise_key + draw), first_index, at, estimate_);
    }
    if (forms.column_sums) stage_column_sums(patch, sums_);
  }

  __device__ void write(const Sp24Forms& forms, const BlockGrid& grid, const PatchPosition& at) {
    const int64_t first_row = int64_t{at.row_block} * kBlock;
    const int64_t first_col = int64_t{at.col_block} * kBlock;
    if (sizeof(Out) == 1 && forms.cast_t) {
      const int64_t stride = ceil_div(grid.rows, 16) * 16;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int line = 32 * i + threadIdx.x / 4, piece = threadIdx.x % 4;
        const int64_t row = first_row + 16 * piece;
        if (first_col + line < grid.cols && row < stride) {
          *reinterpret_cast<uint4*>(forms.cast_t + (first_col + line) * stride + row) =
              reinterpret_cast<const uint4&>(transposed_.at(line, 4 * piece));
        }
      }
    }
    if (forms.estimate) {
      estimate_.write_to(forms.estimate +
                         at.transposed_block(grid) * Format<sizeof(Out)>::kBlockBytes);
    }
    const int c = threadIdx.x;
    if (forms.column_sums && c < kBlock && first_col + c < grid.cols && first_row < grid.rows) {
      forms.block_sums[at.row_block * grid.cols + first_col + c] =
          (sums_[0][c] + sums_[1][c]) + (sums_[2][c] + sums_[3][c]);
    }
  }

 private:
  // FP8 lines are padded to 16 bytes, so a piece that starts inside one fits whole.
  __device__ void stage_casts(const Patch& patch, float multiplier, const Sp24Forms& forms,
                              const BlockGrid& grid, const PatchPosition& at) {
    uint32_t rows[2][4];
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      quantize_tile<Out>(patch[t], multiplier, rows[t]);
      if (!forms.cast_t) continue;
      uint32_t columns[4];
      transpose_bytes(rows[t], columns);
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        transposed_.at(4 * (at.tile_col + t) + c, at.tile_row) = columns[c];
      }
    }
    const int64_t stride = ceil_div(grid.cols, 16) * 16;
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      if (forms.cast && r < at.height && at.col < stride) {
        *reinterpret_cast<uint2*>(forms.cast + (at.row + r) * stride + at.col) = {rows[0][r],
                                                                                  rows[1][r]};
      }
    }
  }

  StagedBlock<Out> estimate_;
  TransposedBlock transposed_;
  float sums_[4][kBlock];
};

__device__ inline float& entry(Patch& patch, int i) { return entry(patch, i / 8, i % 8); }

// A computed patch, whose FP8 scale comes from a `bound` on the whole matrix.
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

// What has to wait for every block, for up to two matrices of one shape: the sums of the columns,
// and moving the noise key on.
Status finish_forms(const Sp24Queue& queue, int64_t rows, int64_t cols, uint64_t* noise_key,
                    const Sp24Forms& first, const Sp24Forms& second = {});

}  // namespace sp24
