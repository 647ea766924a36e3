// One pass over a dense matrix: choose the mask, cast, and pack both orientations.
#include "pack/select.cuh"
#include "pack/staging.cuh"

namespace sp24 {
namespace {

// A tile's kept values: one group for each row, then one for each column.
struct PackedTile {
  uint32_t groups[8];
  uint32_t metadata;  // nibble i belongs to groups[i]
};

// Unlike __byte_perm, the bare instruction does not spend an operation masking the selector.
__device__ inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

template <class Packed>
__device__ inline void pick_16bit(const Tile& tile, PackedTile& packed) {
  // The selector for 16-bit position p is the byte 0x22 * p + 0x10. Four fit in a word.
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
    packed.groups[i] = permute_bytes(lines[i][0], lines[i][1], selector);
  }
}

// Leaves junk in the high half of each group.
template <class Packed>
__device__ inline void pick_8bit(const Tile& tile, float multiplier, PackedTile& packed) {
  uint32_t lines[8];
  quantize_tile<Packed>(tile, multiplier, lines);
  transpose_bytes(lines, lines + 4);
#pragma unroll
  for (int parity = 0; parity < 2; ++parity) {
    const uint32_t nibbles = packed.metadata >> 4 * parity;
    const uint32_t selectors = (nibbles & 0x03030303) | (nibbles << 2 & 0x30303030);
#pragma unroll
    for (int i = parity; i < 8; i += 2) {
      packed.groups[i] = permute_bytes(lines[i], 0, selectors >> 8 * (i / 2));
    }
  }
}

template <class Source, class Packed, Sp24Rule kRule>
__global__ void __launch_bounds__(kPatchThreads, kRule <= SP24_ROWWISE_ABS ? 5 : 4)
    sp24_sparsify_kernel(BlockGrid grid, Strided<Source> source, const Sp24SparsifyArgs out) {
  __shared__ StagedBlock<Packed> staged, staged_t;
  const PatchPosition at(grid, blockIdx.x);
  Patch patch;
  load_patch(patch, source, at, padding_for(kRule));

  PackedTile tiles[2];
#pragma unroll
  for (int t = 0; t < 2; ++t) {
    const float amax = amax_of(patch[t]);
    const uint32_t mask = decide_tile<Source, kRule>(patch[t], t, amax, at, out.mask);
    // With eight kept entries no group is short, so nothing pruned can be picked up.
    if (__popc(mask) < 8 || !is_finite(amax)) clean_tile(patch[t], mask, amax);
    tiles[t].metadata = encode_groups(mask | transpose_tile_mask(mask) << 16);
    if constexpr (sizeof(Packed) == 2) {
      pick_16bit<Packed>(patch[t], tiles[t]);
    } else {
      pick_8bit<Packed>(patch[t], out.scale ? 1.0f / *out.scale : 1.0f, tiles[t]);
    }
  }

  if (out.packed) {
    staged.put_rows(at.tile_row, at.tile_col, tiles[0].groups, tiles[1].groups,
                    __byte_perm(tiles[0].metadata, tiles[1].metadata, 0x5410));
  }
  if (out.packed_t) {
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      staged_t.put_columns(at.tile_row, at.tile_col + t, tiles[t].groups + 4,
                           tiles[t].metadata >> 16);
    }
  }
  __syncthreads();

  constexpr int kBlockBytes = Format<sizeof(Packed)>::kBlockBytes;
  if (out.packed) staged.write_to(out.packed + int64_t{blockIdx.x} * kBlockBytes);
  if (out.packed_t) staged_t.write_to(out.packed_t + at.transposed_block(grid) * kBlockBytes);
}

template <class Source, class Packed>
Status launch(const Sp24SparsifyArgs& args) {
  // The other rules are not offered in FP8, and so not compiled for it.
  constexpr Sp24Rule kLastRule = sizeof(Packed) == 2 ? SP24_CAUSAL : SP24_ROWWISE_ABS;
  return with_rule<kLastRule>(args.rule, [&](auto rule) {
    return BlockGrid(args.rows, args.cols, Format<sizeof(Packed)>::kBlocksPerStage)
        .launch(sp24_sparsify_kernel<Source, Packed, rule()>, args.queue,
                Strided<Source>(args.source), args);
  });
}

}  // namespace

Status sparsify(const Sp24SparsifyArgs& args) {
  if (!args.packed && !args.packed_t) return prune(args);
  return with_type(args.source_dtype, [&](auto source) -> Status {
    using Source = decltype(source);
    if (args.packed_dtype == SP24_E4M3) return launch<Source, e4m3>(args);
    if constexpr (sizeof(Source) == 2) {
      return args.packed_dtype == args.source_dtype ? launch<Source, Source>(args)
                                                    : "unsupported dtypes";
    } else {
      return with_16bit_type(args.packed_dtype,
                             [&](auto packed) { return launch<Source, decltype(packed)>(args); });
    }
  });
}

}  // namespace sp24
