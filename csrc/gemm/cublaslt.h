// The part of cuBLASLt that we call, from the copy that torch has loaded. Its own header would add
// a 400 MB package to the build. Each constant is named as there, and a test compares them.
#pragma once

#include <cuda_runtime.h>
#include <dlfcn.h>
#include <library_types.h>

#include <cstdint>

namespace sp24::lt {

constexpr int CUBLAS_OP_N = 0;
constexpr int CUBLAS_OP_T = 1;
constexpr int CUBLAS_COMPUTE_32F = 68;
constexpr int CUBLASLT_EPILOGUE_BIAS = 4;
constexpr int CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE = 2;
constexpr int CUBLASLT_MATMUL_DESC_TRANSA = 3;
constexpr int CUBLASLT_MATMUL_DESC_TRANSB = 4;
constexpr int CUBLASLT_MATMUL_DESC_EPILOGUE = 7;
constexpr int CUBLASLT_MATMUL_DESC_BIAS_POINTER = 8;
constexpr int CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET = 15;
constexpr int CUBLASLT_MATMUL_DESC_A_SCALE_POINTER = 17;
constexpr int CUBLASLT_MATMUL_DESC_B_SCALE_POINTER = 18;
constexpr int CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES = 1;
constexpr int CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK = 3;
constexpr int CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = 5;
constexpr int CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES = 6;
constexpr int CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES = 7;
constexpr int CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES = 8;

using Handle = void*;  // of the library, or of any descriptor

struct Heuristic {
  uint64_t algorithm[8];
  size_t workspace_bytes;
  int rest[6];
};

// Each gives a status, of which 0 is success. All are null if the library is not loaded.
struct Library {
  void* file = dlopen("libcublasLt.so.13", RTLD_LAZY | RTLD_NOLOAD)
                   ?: dlopen("libcublasLt.so.12", RTLD_LAZY | RTLD_NOLOAD);

#define SP24_LT(name, ...)   \
  int (*name)(__VA_ARGS__) = \
      reinterpret_cast<int (*)(__VA_ARGS__)>(file ? dlsym(file, "cublasLt" #name) : nullptr)
  SP24_LT(Create, Handle*);
  SP24_LT(MatmulDescCreate, Handle*, int, cudaDataType);
  SP24_LT(MatmulDescSetAttribute, Handle, int, const void*, size_t);
  SP24_LT(MatmulDescDestroy, Handle);
  SP24_LT(MatrixLayoutCreate, Handle*, cudaDataType, uint64_t, uint64_t, int64_t);
  SP24_LT(MatrixLayoutDestroy, Handle);
  SP24_LT(MatmulPreferenceCreate, Handle*);
  SP24_LT(MatmulPreferenceSetAttribute, Handle, int, const void*, size_t);
  SP24_LT(MatmulPreferenceDestroy, Handle);
  SP24_LT(MatmulAlgoGetHeuristic, Handle, Handle, Handle, Handle, Handle, Handle, Handle, int,
          Heuristic*, int*);
  SP24_LT(Matmul, Handle, Handle, const float*, const void*, Handle, const void*, Handle,
          const float*, const void*, Handle, void*, Handle, const uint64_t*, void*, size_t,
          cudaStream_t);
#undef SP24_LT
};

}  // namespace sp24::lt
