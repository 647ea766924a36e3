// One pass over a dense matrix: choose the mask, cast, and pack both orientations.
#include <math_constants.h>

#include "select.cuh"

namespace sp24 {
namespace {

// One orientation of a block on its way out. The padding after each core and each row of cores
// spreads the writes of both orientations over all banks.
struct StagedBlock {
  static constexpr int kCoreStride = kCoreBytes + 16;
  static constexpr int kCoreRowStride = 4 * kCoreStride + 16;

  alignas(16) uint8_t values[8 * kCoreRowStride];
  alignas(8) uint16_t tile_metadata[16][20];  // a nibble for each row of the tile

  __device__ uint8_t* group(int row, int group) {
    return values + value_offset<kCoreStride, kCoreRowStride>(row, group);
  }

  // The nibbles of one row in the four tiles under a core column.
  __device__ uint32_t row_metadata(int row, int core) const {
    const uint2 tiles = *reinterpret_cast<const uint2*>(&tile_metadata[row / 4][4 * core]);
    const int shift = row % 4 * 4;
    const uint32_t spread = (tiles.x >> shift & 0x000f000f) | (tiles.y >> shift & 0x000f000f) << 8;
    return (spread | spread >> 12) & 0xffff;
  }

  __device__ void write_to(uint8_t* block) {
    const int thread = threadIdx.x;
#pragma unroll
    for (int chunk = thread; chunk < kValueBytes / 16; chunk += kPatchThreads) {
      const int row = chunk / 32 * 8 + chunk % 8, core = chunk / 8 % 4;
      reinterpret_cast<uint4*>(block)[chunk] = *reinterpret_cast<uint4*>(group(row, 4 * core));
    }
    const int row = thread / 32 * 16 + thread / 4 % 8, core = thread % 4;
    reinterpret_cast<uint32_t*>(block + kValueBytes)[thread] =
        row_metadata(row, core) | row_metadata(row + 8, core) << 16;
  }
};

// A tile's kept values: one word for each row, then one for each column.
struct PackedTile {
  uint32_t groups[8];
  uint32_t metadata;  // nibble i belongs to groups[i]
};

template <class Packed>
__device__ inline PackedTile pack_tile(const Tile& tile, uint32_t mask) {
  PackedTile packed;
  packed.metadata = encode_groups(mask | transpose_tile_mask(mask) << 16);

  // The byte-permute selector for 16-bit position p is 0x22 * p + 0x10. Four fit in a word.
  uint32_t selectors[2][2];  // [parity of the group][slot]
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    selectors[i / 2][i % 2] = (packed.metadata >> 2 * i & 0x03030303) * 0x22 + 0x10101010;
  }

  uint32_t lines[8][2];
#pragma unroll
  for (int i = 0; i < 8; ++i)
    lines[i / 2][i % 2] = round_pair<Packed>(tile[2 * i], tile[2 * i + 1]);
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    const uint32_t halves = c % 2 ? 0x7632 : 0x5410;
    lines[4 + c][0] = __byte_perm(lines[0][c / 2], lines[1][c / 2], halves);
    lines[4 + c][1] = __byte_perm(lines[2][c / 2], lines[3][c / 2], halves);
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint32_t selector =
        __byte_perm(selectors[i % 2][0], selectors[i % 2][1], 0x40 + 0x11 * (i / 2));
    // Unlike __byte_perm, the bare instruction does not spend an operation masking the selector.
    asm("prmt.b32 %0, %1, %2, %3;"
        : "=r"(packed.groups[i])
        : "r"(lines[i][0]), "r"(lines[i][1]), "r"(selector));
  }
  return packed;
}

// Zeroes what a short group would otherwise pick up, and keeps an overflow visible: a tile that
// would lose all of its non-finite entries keeps NaNs instead.
__device__ inline void clean_tile(Tile& tile, uint32_t mask, float largest) {
  if (!is_finite(largest) && !(mask & mask_where(tile, [](float x) { return !is_finite(x); }))) {
#pragma unroll
    for (int i = 0; i < 16; ++i) tile[i] = CUDART_NAN_F;
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) tile[i] = mask >> i & 1 ? tile[i] : 0.0f;
}

template <class Source, class Packed, Sp24Rule kRule>
__global__ void __launch_bounds__(kPatchThreads, 4)
    sp24_sparsify_kernel(BlockGrid grid, Strided<Source> source, uint16_t* masks, uint8_t* packed,
                         uint8_t* packed_t) {
  __shared__ StagedBlock staged, staged_t;
  const PatchPosition at(grid);

  uint32_t mask[2];
  if constexpr (kRule == SP24_GIVEN_MASK) {
#pragma unroll
    for (int t = 0; t < 2; ++t) mask[t] = at.has_tile(t) ? masks[at.mask_index + t] : 0;
  }
  Patch patch;
  load_patch(patch, source, at, ranks_by_sign(kRule) ? -FLT_MAX : 0.0f);

  PackedTile tiles[2];
#pragma unroll
  for (int t = 0; t < 2; ++t) {
    const float largest = largest_magnitude(patch[t]);
    if constexpr (kRule != SP24_GIVEN_MASK) {
      mask[t] = select_entries<Source, kRule>(patch[t], largest) & at.inside(t);
      if (at.has_tile(t)) masks[at.mask_index + t] = mask[t];
    }
    if (__popc(mask[t]) < 8 || !is_finite(largest)) clean_tile(patch[t], mask[t], largest);
    tiles[t] = pack_tile<Packed>(patch[t], mask[t]);
  }

  if (packed) {
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      *reinterpret_cast<uint2*>(staged.group(4 * at.tile_row + r, at.tile_col)) = {
          tiles[0].groups[r], tiles[1].groups[r]};
    }
    *reinterpret_cast<uint32_t*>(&staged.tile_metadata[at.tile_row][at.tile_col]) =
        __byte_perm(tiles[0].metadata, tiles[1].metadata, 0x5410);
  }
  if (packed_t) {
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      *reinterpret_cast<uint32_t*>(staged_t.group(4 * at.tile_col + c, at.tile_row)) =
          tiles[c / 4].groups[4 + c % 4];
    }
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      staged_t.tile_metadata[at.tile_col + t][at.tile_row] = tiles[t].metadata >> 16;
    }
  }
  __syncthreads();

  if (packed) staged.write_to(packed + int64_t{blockIdx.x} * kBlockBytes);
  if (packed_t) {
    const int64_t block = int64_t{at.col_block} * grid.row_blocks + at.row_block;
    staged_t.write_to(packed_t + block * kBlockBytes);
  }
}

template <class Source, class Packed, Sp24Rule kRule = SP24_GIVEN_MASK>
Status launch(const Sp24SparsifyArgs& args) {
  if (args.rule == kRule) {
    return BlockGrid(args.rows, args.cols)
        .launch(sp24_sparsify_kernel<Source, Packed, kRule>, args.queue,
                Strided<Source>(args.source), args.mask, static_cast<uint8_t*>(args.packed),
                static_cast<uint8_t*>(args.packed_t));
  }
  if constexpr (kRule < SP24_CAUSAL) return launch<Source, Packed, Sp24Rule(kRule + 1)>(args);
  return "unknown selection rule";
}

}  // namespace

Status sparsify(const Sp24SparsifyArgs& args) {
  return with_type(args.source_dtype, [&](auto source) {
    return with_16bit_type(args.packed_dtype, [&](auto packed) {
      return launch<decltype(source), decltype(packed)>(args);
    });
  });
}

}  // namespace sp24
