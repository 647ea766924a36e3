// Choosing a mask without packing, and optionally writing the pruned matrix in dense form.
#include "pack/select.cuh"

namespace sp24 {
namespace {

template <class Source, Sp24Rule kRule>
__global__ void __launch_bounds__(kPatchThreads, 4)
    sp24_prune_kernel(BlockGrid grid, Strided<Source> source, const Sp24SparsifyArgs args) {
  const PatchPosition at(grid, blockIdx.x);
  Patch patch;
  load_patch(patch, source, at, padding_for(kRule));
#pragma unroll
  for (int t = 0; t < 2; ++t) {
    const float amax = amax_of(patch[t]);
    const uint32_t mask = decide_tile<Source, kRule>(patch[t], t, amax, at, args.mask);
    if (args.masked) clean_tile(patch[t], mask, amax);
  }
  const auto store_as = [&](auto type) {
    const Strided<decltype(type)> out({args.masked, grid.cols, 1});
    store_patch(patch, out, at);
  };
  if (!args.masked) return;
  if (args.packed_dtype == SP24_BF16) store_as(bf16{});
  if (args.packed_dtype == SP24_FP16) store_as(fp16{});
  if (args.packed_dtype == SP24_FP32) store_as(float{});
}

}  // namespace

Status prune(const Sp24SparsifyArgs& args) {
  return with_type(args.source_dtype, [&](auto type) {
    using Source = decltype(type);
    return with_rule<SP24_CAUSAL>(args.rule, [&](auto rule) {
      return BlockGrid(args.rows, args.cols)
          .launch(sp24_prune_kernel<Source, rule()>, args.queue, Strided<Source>(args.source),
                  args);
    });
  });
}

}  // namespace sp24
