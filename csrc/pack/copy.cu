// Kernels that write a dense matrix: casting it, applying a mask, and unpacking.
#include "pack/patch.cuh"

namespace sp24 {
namespace {

// Multiplying rather than selecting lets a non-finite value at a pruned position show as NaN.
template <class Source, class Out>
__global__ void __launch_bounds__(kPatchThreads)
    sp24_copy_kernel(BlockGrid grid, Strided<Source> source, Strided<Out> out, const float* scale,
                     const uint16_t* masks, float kept, float pruned) {
  const PatchPosition at(grid, blockIdx.x);
  Patch values;
  load_patch(values, source, at);
#pragma unroll
  for (int t = 0; t < 2; ++t) {
    const uint32_t mask = masks && at.has_tile(t) ? masks[at.mask_index + t] : 0;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (scale) values[t][i] *= *scale;
      // Adding zero turns the -0 of a pruned negative entry into 0.
      if (masks) values[t][i] = __fadd_rn(values[t][i] * (mask >> i & 1 ? kept : pruned), 0.0f);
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

  const PatchPosition at(grid, blockIdx.x);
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

Status copy(const Sp24CopyArgs& args) {
  const auto from = [&](auto source) {
    using Source = decltype(source);
    return with_type(args.out_dtype, [&](auto out) {
      using Out = decltype(out);
      return BlockGrid(args.rows, args.cols)
          .launch(sp24_copy_kernel<Source, Out>, args.queue, Strided<Source>(args.source),
                  Strided<Out>(args.out), args.scale, args.mask, float(args.kept),
                  float(args.pruned));
    });
  };
  return args.source_dtype == SP24_E4M3 ? from(e4m3{}) : with_type(args.source_dtype, from);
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
