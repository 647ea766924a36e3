// Moving the pruned values into a whole model's masked weights and out again, for the optimizer.
//
// A non-zero at a pruned place has been written there by other code, and wins over the held value.
#include "pack/batch.cuh"
#include "pack/select.cuh"

namespace sp24 {
namespace {

// A patch's masks, and the values that they prune.
template <class T>
class Pruned {
 public:
  uint32_t masks[2] = {};

  __device__ Pruned(const Sp24Weight& weight, const PatchPosition& at)
      : at_(at), memory_(static_cast<Vector<T, 8>*>(weight.pruned)) {
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      if (at.has_tile(t)) masks[t] = weight.mask[at.mask_index + t];
    }
  }

  __device__ void load() {
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      if (memory_ && at_.has_tile(t)) held_[t] = memory_[at_.mask_index + t];
    }
  }

  __device__ void store() const {
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      if (memory_ && at_.has_tile(t)) memory_[at_.mask_index + t] = held_[t];
    }
  }

  __device__ bool has_strays(const Patch& patch, int t) const {
    return nonzeros(patch[t]) & ~masks[t];
  }

  __device__ void merge_into(Patch& patch, int t) const {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int first = i / 4 * 2;
      const float held = holds(t, i, 0)   ? held_[t].get(first)
                         : holds(t, i, 1) ? held_[t].get(first + 1)
                                          : 0.0f;
      if (patch[t][i] == 0.0f) patch[t][i] = held;
    }
  }

  __device__ void split_from(Patch& patch, int t) {
    float values[8] = {};
#pragma unroll
    for (int i = 0; i < 16; ++i) {
#pragma unroll
      for (int slot = 0; slot < 2; ++slot) {
        if (holds(t, i, slot)) values[i / 4 * 2 + slot] = patch[t][i];
      }
      if (!(masks[t] >> i & 1)) patch[t][i] = 0.0f;
    }
    held_[t] = Vector<T, 8>::of([&](int i) { return values[i]; });
  }

 private:
  // Whether entry `i` is the first or the second pruned one of its row. Subtracting one from all
  // four rows at once borrows from none, as each row has at least two pruned entries.
  __device__ bool holds(int t, int i, int slot) const {
    uint32_t places = ~masks[t];
    if (slot == 1) places &= places - 0x1111;
    return (places & ~(places - 0x1111)) >> i & 1;
  }

  const PatchPosition& at_;
  Vector<T, 8>* memory_;
  Vector<T, 8> held_[2] = {};
};

// Unless the rule is SP24_GIVEN_MASK, a tile whose mask would drop what was written gets a new one.
template <class T, Sp24Rule kRule>
__global__ void __launch_bounds__(kPatchThreads, 4)
    sp24_merge_kernel(const __grid_constant__ Batch batch) {
  const Sp24Weight& weight = batch.weights[blockIdx.y];
  for_each_patch<T>(weight, [&](Patch& patch, const PatchPosition& at) {
    Pruned<T> pruned(weight, at);
    pruned.load();
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      if (kRule != SP24_GIVEN_MASK && pruned.has_strays(patch, t)) {
        decide_tile<T, kRule>(patch[t], t, amax_of(patch[t]), at, weight.mask);
      }
      if (weight.pruned) pruned.merge_into(patch, t);
    }
    if (weight.pruned) store_patch(patch, Strided<T>(weight.values), at);
  });
}

template <class T>
__global__ void __launch_bounds__(kPatchThreads, 4)
    sp24_split_kernel(const __grid_constant__ Batch batch) {
  const Sp24Weight& weight = batch.weights[blockIdx.y];
  for_each_patch<T>(weight, [&](Patch& patch, const PatchPosition& at) {
    Pruned<T> pruned(weight, at);
    const bool changes = pruned.has_strays(patch, 0) || pruned.has_strays(patch, 1);
    if (!changes && !weight.pruned) return;
#pragma unroll
    for (int t = 0; t < 2; ++t) pruned.split_from(patch, t);
    pruned.store();
    if (changes) store_patch(patch, Strided<T>(weight.values), at);
  });
}

// Merges, chooses new masks and splits, and writes only the patches in which something changes.
template <class T, Sp24Rule kRule>
__global__ void __launch_bounds__(kPatchThreads, 4)
    sp24_refresh_kernel(const __grid_constant__ Batch batch) {
  const Sp24Weight& weight = batch.weights[blockIdx.y];
  for_each_patch<T>(weight, [&](Patch& patch, const PatchPosition& at) {
    Pruned<T> pruned(weight, at);
    pruned.load();
    bool changes = false;
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      const uint32_t previous = pruned.masks[t];
      if (at.has_tile(t)) weight.previous_mask[at.mask_index + t] = previous;
      changes |= pruned.has_strays(patch, t);
      pruned.merge_into(patch, t);
      pruned.masks[t] = decide_tile<T, kRule>(patch[t], t, amax_of(patch[t]), at, weight.mask);
      changes |= pruned.masks[t] != previous;
    }
    if (!changes) return;
#pragma unroll
    for (int t = 0; t < 2; ++t) pruned.split_from(patch, t);
    pruned.store();
    store_patch(patch, Strided<T>(weight.values), at);
  });
}

}  // namespace

Status merge(const Sp24WeightsArgs& args) {
  return with_type(args.dtype, [&](auto type) {
    return with_rule<SP24_ROWWISE_ABS>(args.rule, [&](auto rule) {
      return launch(sp24_merge_kernel<decltype(type), rule()>, args);
    });
  });
}

Status split(const Sp24WeightsArgs& args) {
  return with_type(args.dtype,
                   [&](auto type) { return launch(sp24_split_kernel<decltype(type)>, args); });
}

Status refresh(const Sp24WeightsArgs& args) {
  return with_type(args.dtype, [&](auto type) {
    return with_rule<SP24_ROWWISE_ABS>(args.rule, [&](auto rule) {
      return launch(sp24_refresh_kernel<decltype(type), rule()>, args);
    });
  });
}

}  // namespace sp24
