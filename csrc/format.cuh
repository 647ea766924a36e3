// The packed format and the compact mask.
//
// Mask: one 16-bit word per 4x4 tile, tiles in row-major order. Bit 4r + c is set where entry
// (r, c) is kept. Entries past the edge of the matrix are never set.
//
// Packed matrix: 64x64 blocks in row-major order, zero-padded at the edges. A block is one bulk
// copy for the GEMM, and lies in the order in which the sparse tensor-core instructions read it:
//
//   values    A group (four neighbours in a row) stores two 16-bit values in one word. Eight rows
//             of four groups form a 128-byte core, which is what ldmatrix loads. The block has
//             8 x 4 cores in row-major order.
//   metadata  A nibble per group holds the positions of its two values, the lower in the low bits.
//             Word 32w + 4g + q covers core column q of rows 16w + g (low half) and 16w + g + 8,
//             so thread t of a warpgroup needs word t and nothing else.
//
// A group that keeps fewer than two entries stores zeros in the spare slots.
#pragma once

#include "common.cuh"

namespace sp24 {

constexpr int kBlock = 64;
constexpr int kCoreBytes = 128;
constexpr int kCoreRowBytes = 4 * kCoreBytes;
constexpr int kValueBytes = 8 * kCoreRowBytes;
constexpr int kMetadataBytes = 512;
constexpr int kBlockBytes = kValueBytes + kMetadataBytes;

// Byte offset of a group's two values in a block whose cores lie at the given strides.
template <int kCoreStride = kCoreBytes, int kCoreRowStride = kCoreRowBytes>
__device__ constexpr int value_offset(int row, int group) {
  return row / 8 * kCoreRowStride + group / 4 * kCoreStride + row % 8 * 16 + group % 4 * 4;
}

__device__ constexpr int metadata_word(int row, int group) {
  return row / 16 * 32 + row % 8 * 4 + group / 4;
}

__device__ constexpr int metadata_shift(int row, int group) {
  return row / 8 % 2 * 16 + group % 4 * 4;
}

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
