// Moving a strided matrix through registers. A CTA of 128 threads covers one 64x64 block, and each
// thread one patch: two 4x4 tiles side by side, so that a 16-bit row of it is one 16-byte access.
#pragma once

#include <climits>

#include "format.cuh"

namespace sp24 {

constexpr int kPatchThreads = 128;

using Tile = float[16];  // row-major
using Patch = Tile[2];

enum class Access { kScalar, kRowVectors, kColumnVectors };

template <class T>
struct Strided {
  T* data;
  int64_t row_stride, col_stride;
  Access access = Access::kScalar;

  __host__ __device__ explicit Strided(const Sp24Matrix& matrix)
      : data(static_cast<T*>(matrix.data)),
        row_stride(matrix.row_stride),
        col_stride(matrix.col_stride) {
    if (reinterpret_cast<uintptr_t>(data) % 16 != 0) return;
    if (col_stride == 1 && row_stride * sizeof(T) % 16 == 0) access = Access::kRowVectors;
    if (row_stride == 1 && col_stride % 4 == 0) access = Access::kColumnVectors;
  }
};

struct BlockGrid {
  int64_t rows, cols;
  uint32_t row_blocks, col_blocks;

  // The counts of blocks are rounded up to multiples of `step`.
  __host__ __device__ BlockGrid(int64_t rows, int64_t cols, int step = 1)
      : rows(rows),
        cols(cols),
        row_blocks(ceil_div(rows, step * kBlock) * step),
        col_blocks(ceil_div(cols, step * kBlock) * step) {}

  __host__ __device__ int64_t blocks() const { return int64_t{row_blocks} * col_blocks; }

  __device__ BlockGrid twice_as_wide() const {
    BlockGrid wide = *this;
    wide.cols *= 2;
    wide.col_blocks *= 2;
    return wide;
  }

  template <class... Params, class... Args>
  Status launch(void (*kernel)(BlockGrid, Params...), const Sp24Queue& queue, Args... args) const {
    if (blocks() == 0) return nullptr;
    if (blocks() > INT_MAX) return "the matrix is too large";
    return enqueue(kernel, blocks(), kPatchThreads, queue, *this, args...);
  }
};

// Where this thread's patch lies.
struct PatchPosition {
  uint32_t row_block, col_block;
  unsigned tile_row, tile_col;  // of the left tile, within the block
  int64_t row, col;
  int height, width;  // the part inside the matrix
  int64_t mask_index;

  __device__ PatchPosition(const BlockGrid& grid, uint32_t block) {
    row_block = block / grid.col_blocks;
    col_block = block % grid.col_blocks;
    tile_row = threadIdx.x / 8;
    tile_col = threadIdx.x % 8 * 2;
    row = int64_t{row_block} * kBlock + tile_row * 4;
    col = int64_t{col_block} * kBlock + tile_col * 4;
    height = max(min(grid.rows - row, int64_t{4}), int64_t{0});
    width = max(min(grid.cols - col, int64_t{8}), int64_t{0});
    mask_index = (row >> 2) * ((grid.cols + 3) >> 2) + (col >> 2);
  }

  // The same patch of another whole block. It has no mask.
  __device__ PatchPosition moved_right(uint32_t blocks) const {
    PatchPosition moved = *this;
    moved.col_block += blocks;
    moved.col += int64_t{blocks} * kBlock;
    return moved;
  }

  __device__ int64_t block(const BlockGrid& grid) const {
    return int64_t{row_block} * grid.col_blocks + col_block;
  }

  __device__ int64_t transposed_block(const BlockGrid& grid) const {
    return int64_t{col_block} * grid.row_blocks + row_block;
  }

  __device__ bool whole() const { return height == 4 && width == 8; }
  __device__ bool has_tile(int tile) const { return height > 0 && width > 4 * tile; }

  // The mask of the entries of a tile that lie inside the matrix.
  __device__ uint32_t inside(int tile) const {
    if (whole()) return 0xffff;
    const int columns = max(min(width - 4 * tile, 4), 0);
    return ((1u << columns) - 1) * 0x1111 & ((1u << 4 * height) - 1);
  }
};

__device__ inline float& entry(Patch& patch, int r, int c) { return patch[c / 4][4 * r + c % 4]; }

__device__ inline void shift_left(Patch& patch) {
#pragma unroll
  for (int i = 0; i < 28; ++i) entry(patch, i / 7, i % 7) = entry(patch, i / 7, i % 7 + 1);
}

template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
  static constexpr int kWords = sizeof(T) * kCount / 4;
  uint32_t words[kWords];

  __device__ float get(int i) const {
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(words[i]);
    } else if constexpr (sizeof(T) == 1) {
      return __half2float(__nv_cvt_fp8_to_halfraw(words[i / 4] >> 8 * (i % 4), __NV_E4M3));
    } else {
      const float2 pair = widen_pair<T>(words[i / 2]);
      return i % 2 ? pair.y : pair.x;
    }
  }

  // Fills the vector with value(0), value(1) and so on.
  template <class Value>
  __device__ static Vector of(Value value) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (sizeof(T) == 4) {
        vector.words[i] = __float_as_uint(value(i));
      } else {
        vector.words[i] = round_pair<T>(value(2 * i), value(2 * i + 1));
      }
    }
    return vector;
  }
};

// A patch as it lies in memory, which takes half the registers, and whose loads nothing waits for
// yet. Its rows are whole vectors. Past the edge it is zero.
template <class T>
struct RawPatch {
  Vector<T, 8> rows[4] = {};

  __device__ RawPatch(const void* data, int64_t stride, const PatchPosition& at) {
    const T* origin = static_cast<const T*>(data) + at.row * stride + at.col;
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      if (data && r < at.height && at.width) {
        rows[r] = *reinterpret_cast<const Vector<T, 8>*>(origin + r * stride);
      }
    }
  }

  __device__ float operator[](int i) const { return rows[i / 8].get(i % 8); }
};

template <class T>
__device__ inline void load_patch(Patch& patch, const Strided<T>& matrix, const PatchPosition& at,
                                  float padding = 0.0f) {
  const T* origin = matrix.data + at.row * matrix.row_stride + at.col * matrix.col_stride;
  if (at.whole() && matrix.access == Access::kRowVectors) {
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const auto line = *reinterpret_cast<const Vector<T, 8>*>(origin + r * matrix.row_stride);
#pragma unroll
      for (int c = 0; c < 8; ++c) entry(patch, r, c) = line.get(c);
    }
  } else if (at.whole() && matrix.access == Access::kColumnVectors) {
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      const auto line = *reinterpret_cast<const Vector<T, 4>*>(origin + c * matrix.col_stride);
#pragma unroll
      for (int r = 0; r < 4; ++r) entry(patch, r, c) = line.get(r);
    }
  } else {
#pragma unroll
    for (int i = 0; i < 32; ++i) patch[i / 16][i % 16] = padding;
    // Columns pass through the patch one by one. Unrolled, their 32 addresses would set the
    // register count of the whole kernel.
#pragma unroll 1
    for (int c = 0; c < 8; ++c, origin += matrix.col_stride) {
      shift_left(patch);
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const bool inside = r < at.height && c < at.width;
        entry(patch, r, 7) = inside ? float(origin[r * matrix.row_stride]) : padding;
      }
    }
  }
}

// May overwrite `patch`.
template <class T>
__device__ inline void store_patch(Patch& patch, const Strided<T>& matrix,
                                   const PatchPosition& at) {
  T* origin = matrix.data + at.row * matrix.row_stride + at.col * matrix.col_stride;
  if (at.whole() && matrix.access == Access::kRowVectors) {
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      *reinterpret_cast<Vector<T, 8>*>(origin + r * matrix.row_stride) =
          Vector<T, 8>::of([&](int c) { return entry(patch, r, c); });
    }
  } else if (at.whole() && matrix.access == Access::kColumnVectors) {
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      *reinterpret_cast<Vector<T, 4>*>(origin + c * matrix.col_stride) =
          Vector<T, 4>::of([&](int r) { return entry(patch, r, c); });
    }
  } else {
#pragma unroll 1
    for (int c = 0; c < at.width; ++c, origin += matrix.col_stride) {
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        if (r < at.height) origin[r * matrix.row_stride] = T(entry(patch, r, 0));
      }
      shift_left(patch);
    }
  }
}

// A tile in FP8, one word for each row.
template <class T>
__device__ inline void quantize_tile(const Tile& tile, float multiplier, uint32_t* rows) {
  const auto pair = [&](int i) {
    return round_pair<T>(tile[i] * multiplier, tile[i + 1] * multiplier);
  };
#pragma unroll
  for (int r = 0; r < 4; ++r) rows[r] = pair(4 * r) | pair(4 * r + 2) << 16;
}

__device__ inline void transpose_bytes(const uint32_t* rows, uint32_t* columns) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t interleave = half ? 0x7362 : 0x5140;
    const uint32_t upper = __byte_perm(rows[0], rows[1], interleave);
    const uint32_t lower = __byte_perm(rows[2], rows[3], interleave);
    columns[2 * half] = __byte_perm(upper, lower, 0x5410);
    columns[2 * half + 1] = __byte_perm(upper, lower, 0x7632);
  }
}

}  // namespace sp24
