// Reading a packed block from shared memory into the registers of the sparse instructions.
#pragma once

#include "format.cuh"

namespace sp24 {

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

template <bool kTranspose = false>
__device__ inline void load_matrices(uint32_t (&m)[4], uint32_t address) {
#define SP24_LOAD(MODIFIER)                                                                   \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" MODIFIER ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])                               \
               : "r"(address)                                                                 \
               : "memory")
  if constexpr (kTranspose) {
    SP24_LOAD(".trans");
  } else {
    SP24_LOAD("");
  }
#undef SP24_LOAD
}

// Hides a value's origin, so that it stays in a register instead of being recomputed in a hot loop.
__device__ inline uint32_t computed_once(uint32_t value) {
  return __shfl_sync(0xffffffff, value, threadIdx.x % 32);
}

// Where in a block a lane finds rows 16 * slab onward.
template <class F>
struct FragmentOffsets {
  uint32_t values, metadata;

  __device__ FragmentOffsets(int slab, int lane)
      : values(
            computed_once(F::value_offset(16 * slab + lane % 16, lane / 16 * F::kGroupsPerCore))),
        metadata(computed_once(F::kValueBytes + 4 * (32 * slab + lane))) {}
};

// A warp's part of one instruction's sparse operand: 16 rows, half a stage deep.
struct SparseFragment {
  uint32_t values[4];
  uint32_t metadata;

  // Loads one half of the stage that starts at `blocks`, `slabs` times 16 rows below `at`.
  template <class F>
  __device__ void load(uint32_t blocks, FragmentOffsets<F> at, int half, int slabs = 0) {
    const uint32_t block = blocks + (F::kBlocksPerStage == 2 ? half * F::kBlockBytes : 0);
    const int group = F::kBlocksPerStage == 2 ? 0 : 8 * half;
    load_matrices(values, block + at.values + F::value_offset(16 * slabs, group));
    asm volatile("ld.shared.u32 %0, [%1];"
                 : "=r"(metadata)
                 : "r"(block + at.metadata + 4 * F::metadata_word(16 * slabs, 0))
                 : "memory");
  }
};

// The bias has a dtype of its own, which spares autocast a cast.
__device__ inline float load_bias(const void* bias, Sp24Dtype dtype, int index, int size) {
  if (index >= size) return 0.0f;
  if (dtype == SP24_FP32) return static_cast<const float*>(bias)[index];
  const uint32_t bits = static_cast<const uint16_t*>(bias)[index];
  return dtype == SP24_BF16 ? widen_pair<bf16>(bits).x : widen_pair<fp16>(bits).x;
}

}  // namespace sp24
