// Gathering a packed block in shared memory, so that it leaves in whole 16-byte pieces.
#pragma once

#include "pack/patch.cuh"

namespace sp24 {

// The padding after each core and each row of cores spreads the writes of both orientations over
// the banks.
template <class T>
struct StagedBlock {
  using F = Format<sizeof(T)>;
  static constexpr int kCoreStride = kCoreBytes + 16;
  static constexpr int kCoreRowStride = F::kCores * kCoreStride + 16;

  alignas(16) uint8_t values[8 * kCoreRowStride];
  alignas(8) uint16_t tile_metadata[16][20];  // a nibble for each row of the tile

  __device__ uint8_t* group(unsigned row, unsigned group) {
    return values + F::value_offset(row, group, kCoreStride, kCoreRowStride);
  }

  // Stages the rows of a patch's two tiles. The low half of `metadata` is the left tile's.
  __device__ void put_rows(unsigned tile_row, unsigned tile_col, const uint32_t* left,
                           const uint32_t* right, uint32_t metadata) {
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      uint8_t* target = group(4 * tile_row + r, tile_col);
      if constexpr (sizeof(T) == 2) {
        *reinterpret_cast<uint2*>(target) = {left[r], right[r]};
      } else {
        *reinterpret_cast<uint32_t*>(target) = __byte_perm(left[r], right[r], 0x5410);
      }
    }
    *reinterpret_cast<uint32_t*>(&tile_metadata[tile_row][tile_col]) = metadata;
  }

  // Stages the four columns of a tile as rows of the transposed block.
  __device__ void put_columns(unsigned tile_row, unsigned tile_col, const uint32_t* groups,
                              uint32_t metadata) {
    using Pair = std::conditional_t<sizeof(T) == 2, uint32_t, uint16_t>;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      *reinterpret_cast<Pair*>(group(4 * tile_col + c, tile_row)) = groups[c];
    }
    tile_metadata[tile_col][tile_row] = metadata;
  }

  __device__ void write_to(uint8_t* block) {
    const unsigned thread = threadIdx.x;
#pragma unroll
    for (int i = 0; i < F::kValueBytes / 16 / kPatchThreads; ++i) {
      const unsigned chunk = i * kPatchThreads + thread, core = chunk / 8;
      reinterpret_cast<uint4*>(block)[chunk] = *reinterpret_cast<uint4*>(
          group(core / F::kCores * 8 + chunk % 8, core % F::kCores * F::kGroupsPerCore));
    }
    const unsigned row = thread / 32 * 16 + thread / 4 % 8, q = thread % 4;
    reinterpret_cast<uint32_t*>(block + F::kValueBytes)[thread] =
        sizeof(T) == 2 ? nibbles(row, q) | nibbles(row + 8, q) << 16
                       : nibbles(row + q % 2 * 8, q & 2) | nibbles(row + q % 2 * 8, q | 1) << 16;
  }

 private:
  // The metadata of groups 4 * quarter onward in one row.
  __device__ uint32_t nibbles(unsigned row, unsigned quarter) const {
    const uint2 tiles = *reinterpret_cast<const uint2*>(&tile_metadata[row / 4][4 * quarter]);
    const int shift = row % 4 * 4;
    const uint32_t spread = (tiles.x >> shift & 0x000f000f) | (tiles.y >> shift & 0x000f000f) << 8;
    return (spread | spread >> 12) & 0xffff;
  }
};

}  // namespace sp24
