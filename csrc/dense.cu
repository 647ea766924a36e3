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

// Moves bits only, so `Bits` is an unsigned integer of the element's size.
template <class Bits>
__global__ void __launch_bounds__(kPatchThreads)
    sp24_unpack_kernel(BlockGrid grid, const uint8_t* packed, Bits* out) {
  using F = Format<sizeof(Bits)>;
  using Group = std::conditional_t<sizeof(Bits) == 2, uint64_t, uint32_t>;
  struct alignas(4 * sizeof(Bits)) Stored {
    Bits values[4];
  };
  struct alignas(2 * sizeof(Group)) Line {
    Group groups[2];
  };
  constexpr int kBits = 8 * sizeof(Bits);

  const PatchPosition at(grid);
  const uint8_t* block = packed + int64_t{blockIdx.x} * F::kBlockBytes;
  const auto* metadata = reinterpret_cast<const uint32_t*>(block + F::kValueBytes);
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    if (r >= at.height) break;
    const int row = 4 * at.tile_row + r;
    const auto stored = *reinterpret_cast<const Stored*>(block + F::value_offset(row, at.tile_col));
    const uint32_t positions =
        metadata[F::metadata_word(row, at.tile_col)] >> F::metadata_shift(row, at.tile_col);
    Line line = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      line.groups[i / 2] |= Group{stored.values[i]} << kBits * (positions >> 2 * i & 3);
    }

    Bits* target = out + (at.row + r) * grid.cols + at.col;
    if (at.whole() && grid.cols % 8 == 0) {
      *reinterpret_cast<Line*>(target) = line;
    } else {
      for (int c = 0; c < at.width; ++c) {
        target[c] = (c < 4 ? line.groups[0] : line.groups[1]) >> kBits * (c % 4);
      }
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
  const auto launch = [&](auto bits) {
    using Bits = decltype(bits);
    return BlockGrid(args.rows, args.cols, Format<sizeof(Bits)>::kBlocksPerStage)
        .launch(sp24_unpack_kernel<Bits>, args.queue, static_cast<const uint8_t*>(args.packed),
                static_cast<Bits*>(args.out));
  };
  return args.element_bytes == 1 ? launch(uint8_t{}) : launch(uint16_t{});
}

}  // namespace sp24
