// The whole C interface. lightning_sp24/backends/library.py mirrors these structs, so any change
// to them, to an enum or to the packed format must raise SP24_INTERFACE_VERSION in both files.
//
// Every field is 8 bytes wide, which leaves no padding to agree on. Strides count elements.
// Functions that launch work return null on success and a static message otherwise. They allocate
// nothing and never synchronise, so they can be captured in a CUDA graph.
#pragma once

#include <stdint.h>

#define SP24_INTERFACE_VERSION 3
#define SP24_EXPORT extern "C" __attribute__((visibility("default")))

enum Sp24Dtype : int64_t { SP24_BF16, SP24_FP16, SP24_FP32, SP24_E4M3, SP24_E5M2 };

enum Sp24Rule : int64_t {
  SP24_GIVEN_MASK,
  SP24_OPTIMAL,
  SP24_ROWWISE_ABS,
  SP24_ROWWISE_SIGNED,
  SP24_GREEDY_ABS,
  SP24_GREEDY_SIGNED,
  SP24_CAUSAL,
};

enum Sp24Kernel : int64_t {
  SP24_ANY_KERNEL = -1,        // chosen by device and shape
  SP24_STREAMING_KERNEL = -2,  // Hopper's for few tokens: 16-bit D S^T only, from rows of D
};

struct Sp24Queue {
  int64_t device;
  void* stream;
};

struct Sp24Matrix {
  void* data;
  int64_t row_stride, col_stride;
};

struct Sp24SparsifyArgs {
  Sp24Queue queue;
  int64_t rows, cols;
  Sp24Dtype source_dtype, packed_dtype;
  Sp24Rule rule;
  Sp24Matrix source;
  uint16_t* mask;              // read under SP24_GIVEN_MASK, written otherwise
  uint8_t *packed, *packed_t;  // either may be null
  void* masked;                // only without those, and may be null: the pruned matrix, contiguous
  const float* scale;          // may be null; FP8 values are divided by it
};

// Outputs may be null. FP8 values are divided by `scale`, and FP8 lines are zero-padded to 16.
struct Sp24PrepareArgs {
  Sp24Queue queue;
  int64_t rows, cols;
  Sp24Dtype source_dtype, dtype;
  Sp24Matrix source;
  const float* scale;
  uint64_t* noise_key;  // raised by one after an estimate
  uint8_t* cast;        // FP8, [rows, cols]
  uint8_t* cast_t;      // FP8, [cols, rows]
  uint8_t* estimate;    // packed, [cols, rows]
  float* column_sums;
  float* block_sums;  // their workspace, with one row for every 64 of the source
};

// out = source * (M ? kept : pruned) + (M ? 0 : decay * weight). `out` may be `source`.
struct Sp24ApplyMaskArgs {
  Sp24Queue queue;
  int64_t rows, cols;
  Sp24Dtype dtype;
  Sp24Matrix source, weight, out;  // weight.data may be null
  const uint16_t* mask;
  double kept, pruned, decay;
};

struct Sp24UnpackArgs {
  Sp24Queue queue;
  int64_t rows, cols;
  int64_t element_bytes;
  const void* packed;
  void* out;  // row-major and contiguous
};

// The product of a packed [m, k] matrix S and a dense [n, k] matrix D: out = S D^T as [m, n], or
// with `out_transposed` out = D S^T as [n, m]. The bias runs along the last axis of `out`.
// `dense` and a 16-bit `out` start on 16 bytes, and so does each of their lines in memory.
// FP8 operands and an fp32 `out` need Hopper.
struct Sp24GemmArgs {
  Sp24Queue queue;
  int64_t m, n, k;
  Sp24Dtype sparse_dtype, dense_dtype, out_dtype;
  const void* packed;
  const void* dense;
  int64_t dense_stride;
  int64_t dense_transposed;  // D lies in memory as [k, n]; not for FP8
  void* out;
  int64_t out_stride;
  int64_t out_transposed;
  const void* bias;  // may be null
  Sp24Dtype bias_dtype;
  const float *sparse_scale, *dense_scale;  // FP8 only: both multiply the product
  int64_t promote;  // FP8 only: move the tensor cores' short sums to fp32 every 128 terms
  int64_t splits;   // an fp32 `out` holds this many partial sums, one matrix after another
  // An Sp24Kernel, or 0 for the mma.sp kernel, or one of Hopper's tiled kernels, which follow it up
  // to sp24_gemm_kernel_count().
  int64_t kernel;
};

SP24_EXPORT int sp24_interface_version();
SP24_EXPORT int sp24_gemm_kernel_count();
SP24_EXPORT const char* sp24_sparsify(const Sp24SparsifyArgs* args);
SP24_EXPORT const char* sp24_prepare(const Sp24PrepareArgs* args);
SP24_EXPORT const char* sp24_apply_mask(const Sp24ApplyMaskArgs* args);
SP24_EXPORT const char* sp24_unpack(const Sp24UnpackArgs* args);
SP24_EXPORT const char* sp24_gemm(const Sp24GemmArgs* args);
