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
struct FragmentOffsets {
  uint32_t values, metadata;

  __device__ FragmentOffsets(int slab, int lane)
      : values(computed_once(value_offset(16 * slab + lane % 16, lane / 16 * 4))),
        metadata(computed_once(kValueBytes + 4 * (32 * slab + lane))) {}
};

// A warp's share of the sparse operand: 16 rows by 32 columns.
struct SparseFragment {
  uint32_t values[4];
  uint32_t metadata;

  // Loads columns 32 * half onward of a block, `slabs` times 16 rows below `at`.
  __device__ void load(uint32_t block, FragmentOffsets at, int half, int slabs = 0) {
    load_matrices(values, block + at.values + value_offset(16 * slabs, 8 * half));
    asm volatile("ld.shared.u32 %0, [%1];"
                 : "=r"(metadata)
                 : "r"(block + at.metadata + 4 * metadata_word(16 * slabs, 0))
                 : "memory");
  }
};

// The bias may be fp32 whatever T is, which spares autocast a cast.
template <class T>
__device__ inline float load_bias(const void* bias, bool is_fp32, int index, int size) {
  if (index >= size) return 0.0f;
  return is_fp32 ? static_cast<const float*>(bias)[index]
                 : float(static_cast<const T*>(bias)[index]);
}

}  // namespace sp24
