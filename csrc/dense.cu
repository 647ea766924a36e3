// Kernels that write a dense matrix: applying a mask, and unpacking.
#include "patch.cuh"

namespace sp24 {
namespace {

// Multiplying rather than selecting lets a non-finite value at a pruned position show as NaN.
template <class T>
__global__ void __launch_bounds__(kPatchThreads)
    sp24_apply_mask_kernel(BlockGrid grid, Strided<T> source, Strided<T> weight, Strided<T> out,
                           const uint16_t* masks, float kept, float pruned, float decay) {
  const PatchPosition at(grid);
  Patch values, weights = {};
  load_patch(values, source, at);
  if (weight.data) load_patch(weights, weight, at);
#pragma unroll
  for (int t = 0; t < 2; ++t) {
    const uint32_t mask = at.has_tile(t) ? masks[at.mask_index + t] : 0;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const bool is_kept = mask >> i & 1;
      // Separate roundings, as in the reference back end.
      values[t][i] = __fadd_rn(__fmul_rn(values[t][i], is_kept ? kept : pruned),
                               is_kept ? 0.0f : __fmul_rn(decay, weights[t][i]));
    }
  }
  store_patch(values, out, at);
}

// Moves bits only, so one kernel serves bf16 and fp16.
__global__ void __launch_bounds__(kPatchThreads)
    sp24_unpack_kernel(BlockGrid grid, const uint8_t* packed, uint16_t* out) {
  const PatchPosition at(grid);
  const uint8_t* block = packed + int64_t{blockIdx.x} * kBlockBytes;
  const auto* metadata = reinterpret_cast<const uint32_t*>(block + kValueBytes);
  const bool vectors = at.whole() && grid.cols % 8 == 0;

#pragma unroll
  for (int r = 0; r < 4; ++r) {
    if (r >= at.height) break;
    const int row = 4 * at.tile_row + r;
    const uint2 pairs = *reinterpret_cast<const uint2*>(block + value_offset(row, at.tile_col));
    const uint32_t nibbles =
        metadata[metadata_word(row, at.tile_col)] >> metadata_shift(row, at.tile_col);
    const auto expand = [](uint32_t pair, uint32_t nibble) {
      return uint64_t{pair & 0xffff} << 16 * (nibble & 3) | uint64_t{pair >> 16}
                                                                << 16 * (nibble >> 2 & 3);
    };
    const ulonglong2 line = {expand(pairs.x, nibbles), expand(pairs.y, nibbles >> 4)};

    uint16_t* target = out + (at.row + r) * grid.cols + at.col;
    if (vectors) {
      *reinterpret_cast<ulonglong2*>(target) = line;
    } else {
      for (int c = 0; c < at.width; ++c) target[c] = (c < 4 ? line.x : line.y) >> 16 * (c % 4);
    }
  }
}

}  // namespace

Status apply_mask(const Sp24ApplyMaskArgs& args) {
  return with_type(args.dtype, [&](auto type) {
    using T = decltype(type);
    return BlockGrid(args.rows, args.cols)
        .launch(sp24_apply_mask_kernel<T>, args.queue, Strided<T>(args.source),
                Strided<T>(args.weight), Strided<T>(args.out), args.mask, float(args.kept),
                float(args.pruned), float(args.decay));
  });
}

Status unpack(const Sp24UnpackArgs& args) {
  return BlockGrid(args.rows, args.cols)
      .launch(sp24_unpack_kernel, args.queue, static_cast<const uint8_t*>(args.packed), args.out);
}

}  // namespace sp24
