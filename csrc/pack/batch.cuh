// One launch over many weights.
//
// blockIdx.y names the weight, and the CTAs along x take its blocks in turn. The weights' addresses
// travel as kernel parameters, so nothing is copied to the device or kept there.
#pragma once

#include <algorithm>

#include "pack/patch.cuh"

namespace sp24 {

constexpr int kWeightsPerLaunch = 128;
constexpr int kMostSlices = 4096;
constexpr int kTallySlices = 256;

struct Batch {
  Sp24WeightsArgs args;
  Sp24Weight weights[kWeightsPerLaunch];
};

template <class T, class Body>
__device__ inline void for_each_patch(const Sp24Weight& weight, Body body) {
  const BlockGrid grid(weight.rows, weight.cols);
  for (uint32_t block = blockIdx.x; block < grid.blocks(); block += gridDim.x) {
    const PatchPosition at(grid, block);
    Patch values;
    load_patch(values, Strided<T>(weight.values), at);
    body(values, at);
  }
}

inline Status launch(void (*kernel)(Batch), const Sp24WeightsArgs& args) {
  Batch batch = {args};
  for (int64_t first = 0; first < args.count; first += kWeightsPerLaunch) {
    const int count = std::min<int64_t>(args.count - first, kWeightsPerLaunch);
    int64_t blocks = 1;
    for (int i = 0; i < count; ++i) {
      const Sp24Weight& weight = batch.weights[i] = args.weights[first + i];
      blocks = std::max(blocks, BlockGrid(weight.rows, weight.cols).blocks());
    }
    if (blocks > INT_MAX) return "a weight is too large";
    if (args.tallies) batch.args.tallies = args.tallies + 4 * kTallySlices * first;
    const int slices = args.tallies ? kTallySlices : std::min<int64_t>(blocks, kMostSlices);
    SP24_TRY(enqueue(kernel, dim3(slices, count), kPatchThreads, args.queue, batch));
  }
  return nullptr;
}

}  // namespace sp24
