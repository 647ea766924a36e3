// Writing a block of an activation or a gradient in every form that the GEMMs need of it: FP8 in
// either orientation, the two largest of each four in a row, the unbiased estimate of each four in
// a column, and the sums of its columns.
#pragma once

#include "pack/pick.cuh"
#include "pack/staging.cuh"

namespace sp24 {

// A bijection on 32 bits in which every input bit affects every output bit.
__device__ inline uint32_t scramble(uint32_t x) {
  x = (x ^ x >> 16) * 0x7feb352d;
  x = (x ^ x >> 15) * 0x846ca68b;
  return x ^ x >> 16;
}

// Counter-based, so the result depends on no launch order. backends/noise.py draws the same bits.
__device__ inline uint32_t noise_at(uint64_t key, uint32_t index) {
  return scramble(scramble(index ^ uint32_t(key >> 32)) + uint32_t(key) * 0x9e3779b9);
}

// One word of noise serves a whole patch: it moves on by a bijection, and so stays uniform.
__device__ inline uint32_t moved_on(uint32_t noise) { return (noise ^ noise >> 15) * 0x93d765dd; }

template <class Out>
__device__ inline void stage_estimate(const Twin<Out>* twins, uint32_t noise,
                                      const PatchPosition& at, StagedBlock<Out>& staged) {
  uint32_t groups[2][4], metadata = 0;
#pragma unroll
  for (int c = 0; c < 4; ++c, noise = moved_on(noise)) {
    const auto pick = pick_estimate(twins[c], twins[4 + c], twins[8 + c], twins[12 + c], noise);
    for (int t = 0; t < 2; ++t) groups[t][c] = pick.template stored<Out>(t);
    pick.describe(metadata, c);
  }
  staged.put_columns(at.tile_row, at.tile_col, groups[0], metadata);
  staged.put_columns(at.tile_row, at.tile_col + 1, groups[1], metadata >> 16);
}

template <class Out, bool kSamples>
__device__ inline void stage_rows(const Twin<Out>* twins, uint32_t noise, const PatchPosition& at,
                                  StagedBlock<Out>& staged) {
  uint32_t groups[2][4], metadata = 0;
#pragma unroll
  for (int r = 0; r < 4; ++r, twins += 4, noise = moved_on(noise)) {
    const auto pick = kSamples ? pick_estimate(twins[0], twins[1], twins[2], twins[3], noise)
                               : pick_top(twins[0], twins[1], twins[2], twins[3]);
    for (int t = 0; t < 2; ++t) groups[t][r] = pick.template stored<Out>(t);
    pick.describe(metadata, r);
  }
  staged.put_rows(at.tile_row, at.tile_col, groups[0], groups[1], metadata);
}

template <class Out>
__device__ inline float multiplier_for(float scale) {
  return sizeof(Out) == 1 ? __frcp_rn(scale) : 1.0f;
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

// Lives in shared memory. The CTA synchronises between `stage` and `write`. With `kSamplesRows`,
// the form `top` is an unbiased estimate too, from the key after that of the columns' estimate.
template <class Out, bool kSamplesRows = false>
class FormWriter {
 public:
  // The estimate, if there is one, takes the `draw`th key from `noise_key`.
  __device__ void stage(Patch& patch, float scale, const Sp24Forms& forms, const BlockGrid& grid,
                        const PatchPosition& at, const uint64_t* noise_key, int draw = 0) {
    const float multiplier = multiplier_for<Out>(scale);
    if constexpr (sizeof(Out) == 1) {
      if (forms.cast || forms.cast_t) stage_casts(patch, multiplier, forms, grid, at);
    }
    if (forms.column_sums) stage_column_sums(patch, sums_);
    if (!forms.top && !forms.estimate) return;
    Twin<Out> twins[16];
    make_twins<Out>(patch, multiplier, twins);
    const auto noise = [&](int later) {
      const uint32_t index = (at.row >> 2) * ((grid.cols + 7) >> 3) + (at.col >> 3);
      return noise_at(*noise_key + draw + later, index);
    };
    if (forms.top) {
      const uint32_t dice = kSamplesRows ? noise(forms.estimate != nullptr) : 0;
      stage_rows<Out, kSamplesRows>(twins, dice, at, top_);
    }
    if (forms.estimate) stage_estimate(twins, noise(0), at, estimate_);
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
    constexpr int kBytes = Format<sizeof(Out)>::kBlockBytes;
    if (forms.top) top_.write_to(forms.top + at.block(grid) * kBytes);
    if (forms.estimate) estimate_.write_to(forms.estimate + at.transposed_block(grid) * kBytes);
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

  StagedBlock<Out> top_, estimate_;
  TransposedBlock transposed_;
  float sums_[4][kBlock];
};

__device__ inline float& entry(Patch& patch, int i) { return entry(patch, i / 8, i % 8); }

// A computed patch. `Out` is FP8 or T. The 16-bit forms are those of the rounded values, as if they
// had been stored.
template <class T, class Out>
__device__ inline void stage_result(FormWriter<Out>& writer, Patch& patch, float scale,
                                    const Sp24Result& result, const BlockGrid& grid,
                                    const PatchPosition& at, const uint64_t* noise_key,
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
  if (sizeof(Out) == 2 && result.forms.column_sums) {
#pragma unroll
    for (int i = 0; i < 32; i += 2) {
      const float2 pair = widen_pair<T>(round_pair<T>(entry(patch, i), entry(patch, i + 1)));
      entry(patch, i) = pair.x;
      entry(patch, i + 1) = pair.y;
    }
  }
  writer.stage(patch, scale, result.forms, grid, at, noise_key, draw);
}

// What has to wait for every block, for up to two matrices of one shape: the sums of the columns,
// and moving the noise key on, past their estimates and any `other_draws`.
Status finish_forms(const Sp24Queue& queue, int64_t rows, int64_t cols, uint64_t* noise_key,
                    const Sp24Forms& first, const Sp24Forms& second = {}, int other_draws = 0);

}  // namespace sp24
