// The packed format and the compact mask.
//
// Mask: one 16-bit word per 4x4 tile, tiles in row-major order. Bit 4r + c is set where entry
// (r, c) is kept. Entries past the edge of the matrix are never set.
//
// Packed matrix: 64x64 blocks in row-major order, zero-padded at the edges. The GEMM fetches them
// with plain bulk copies, and each lies in the order in which the sparse instructions read it:
//
//   values    A group (four neighbours in a row) stores its two values side by side. Eight rows of
//             16 bytes form a core, which is what ldmatrix loads. Cores are in row-major order.
//   metadata  A nibble per group holds the positions of its two values, the lower in the low bits.
//             Thread t = 32w + 4g + q of a warpgroup needs word t and nothing else. With 16-bit
//             values that word covers groups 4q onward of rows 16w + g (low half) and 16w + g + 8.
//             With FP8 it covers groups 8 (q / 2) onward of row 16w + g + 8 (q % 2).
//
// An FP8 matrix is padded to an even number of blocks both ways, as the GEMM takes two at a time.
// Readers need that only along a row, and a matrix that is packed for inference has no more.
// A group that keeps fewer than two entries stores zeros in the spare slots.
#pragma once

#include "common.cuh"

namespace sp24 {

constexpr int kBlock = 64;
constexpr int kCoreBytes = 128;

template <int kElementBytes>
struct Format {
  static constexpr int kGroupsPerCore = 8 / kElementBytes;
  static constexpr int kCores = 16 / kGroupsPerCore;  // across a block
  static constexpr int kValueBytes = 8 * kCores * kCoreBytes;
  static constexpr int kBlockBytes = kValueBytes + 512;
  static constexpr int kBlocksPerStage = 2 / kElementBytes;  // along 128 bytes of a dense line

  // Byte offset of a group's two values in a block whose cores lie at the given strides.
  __device__ static constexpr int value_offset(unsigned row, unsigned group,
                                               int core_stride = kCoreBytes,
                                               int core_row_stride = kCores * kCoreBytes) {
    return row / 8 * core_row_stride + group / kGroupsPerCore * core_stride + row % 8 * 16 +
           group % kGroupsPerCore * 2 * kElementBytes;
  }

  __device__ static constexpr int metadata_word(unsigned row, unsigned group) {
    const int q = kElementBytes == 2 ? group / 4 : group / 8 * 2 + row / 8 % 2;
    return row / 16 * 32 + row % 8 * 4 + q;
  }

  __device__ static constexpr int metadata_shift(unsigned row, unsigned group) {
    return kElementBytes == 2 ? row / 8 % 2 * 16 + group % 4 * 4 : group % 8 * 4;
  }
};

__device__ constexpr uint32_t transpose_tile_mask(uint32_t mask) {
  uint32_t swap = (mask ^ (mask >> 3)) & 0x0a0a;
  mask ^= swap ^ (swap << 3);
  swap = (mask ^ (mask >> 6)) & 0x00cc;
  return mask ^ swap ^ (swap << 6);
}

// Turns eight mask nibbles into eight metadata nibbles. The instructions need two distinct,
// ascending positions, so a short group borrows position 3, then position 0.
__device__ constexpr uint32_t encode_groups(uint32_t masks) {
  constexpr uint32_t kLow = 0x11111111;
  const uint32_t m0 = masks, m1 = masks >> 1, m2 = masks >> 2;
  const uint32_t first_is_1 = ~m0 & m1 & kLow;
  const uint32_t first_is_2 = ~m0 & ~m1 & m2 & kLow;
  const uint32_t second_is_1 = m0 & m1 & kLow;
  const uint32_t second_is_2 = (m0 | m1) & m2 & kLow;
  return 0xcccccccc + first_is_1 + 2 * first_is_2 - 4 * second_is_2 - 8 * second_is_1;
}

}  // namespace sp24
