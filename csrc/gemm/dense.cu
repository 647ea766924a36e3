// The dense GEMMs of a layer, by cuBLASLt, so that they need no call of their own from Python.
//
// The library is column-major, so it computes out^T = R L^T: its A is our right operand.
#include <array>
#include <map>
#include <mutex>

#include "common.cuh"
#include "gemm/cublaslt.h"

namespace sp24 {
namespace {

using namespace lt;

constexpr size_t kMostShapes = 1 << 14;
constexpr cudaDataType kTypes[] = {CUDA_R_16BF, CUDA_R_16F, CUDA_R_32F, CUDA_R_8F_E4M3,
                                   CUDA_R_8F_E5M2};

struct Descriptor {
  int (*destroy)(Handle);
  Handle handle = nullptr;
  ~Descriptor() { handle&& destroy(handle); }
};

// Up to the 256 bytes that the library can make use of.
uint32_t alignment(const void* data) { return 1u << __builtin_ctzl(uintptr_t(data) | 256); }

// Calls after a failed one do nothing, so that `failed` needs checking only once.
struct Gemm {
  const Library& lt;
  const Sp24DenseGemmArgs& args;
  Descriptor operation{lt.MatmulDescDestroy};
  Descriptor a{lt.MatrixLayoutDestroy}, b{lt.MatrixLayoutDestroy}, out{lt.MatrixLayoutDestroy};
  bool failed = lt.MatmulDescCreate(&operation.handle, CUBLAS_COMPUTE_32F, CUDA_R_32F);

  void call(auto function, auto... arguments) { failed = failed || function(arguments...); }

  void describe() {
    const auto set = [&](int attribute, auto value) {
      call(lt.MatmulDescSetAttribute, operation.handle, attribute, &value, sizeof(value));
    };
    const auto lay_out = [&](Descriptor& layout, const Sp24DenseOperand& it, int64_t size) {
      call(lt.MatrixLayoutCreate, &layout.handle, kTypes[it.dtype], it.transposed ? size : args.k,
           it.transposed ? args.k : size, it.stride);
    };
    lay_out(a, args.right, args.n);
    lay_out(b, args.left, args.m);
    call(lt.MatrixLayoutCreate, &out.handle, kTypes[args.out_dtype], args.n, args.m, args.n);
    set(CUBLASLT_MATMUL_DESC_TRANSA, args.right.transposed ? CUBLAS_OP_N : CUBLAS_OP_T);
    set(CUBLASLT_MATMUL_DESC_TRANSB, args.left.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (args.right.scale) set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, args.right.scale);
    if (args.left.scale) set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, args.left.scale);
    if (args.bias) set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    if (args.bias) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, args.bias);
    if (int count; args.queue.reserved_sms && !count_multiprocessors(args.queue, count)) {
      set(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, count);
    }
  }

  // The library's first choice, which depends on no timing.
  Heuristic choose(Handle library) {
    Descriptor wishes{lt.MatmulPreferenceDestroy};
    call(lt.MatmulPreferenceCreate, &wishes.handle);
    const auto wish = [&](int attribute, auto value) {
      call(lt.MatmulPreferenceSetAttribute, wishes.handle, attribute, &value, sizeof(value));
    };
    wish(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, args.workspace_bytes);
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(args.right.data));
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(args.left.data));
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment(args.out));
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment(args.out));
    if (args.out_dtype != SP24_FP32) {  // no partial sum is rounded to 16 bits
      wish(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    }
    Heuristic best = {};
    int found = 0;
    call(lt.MatmulAlgoGetHeuristic, library, operation.handle, a.handle, b.handle, out.handle,
         out.handle, wishes.handle, 1, &best, &found);
    failed |= found == 0;
    return best;
  }
};

// All that the choice of an algorithm depends on.
using Shape = std::array<int64_t, 17>;

Shape shape_of(const Sp24DenseGemmArgs& args) {
  const Sp24DenseOperand &l = args.left, &r = args.right;
  return {args.queue.device,
          args.queue.reserved_sms,
          args.m,
          args.n,
          args.k,
          args.workspace_bytes,
          args.bias != nullptr,
          l.stride,
          l.transposed,
          l.dtype,
          alignment(l.data),
          r.stride,
          r.transposed,
          r.dtype,
          alignment(r.data),
          args.out_dtype,
          alignment(args.out)};
}

}  // namespace

Status dense_gemm(const Sp24DenseGemmArgs& args) {
  static const Library lt;
  if (!lt.Matmul) return "torch has not loaded libcublasLt.so.13 or .12; install an official build";
  Gemm gemm{lt, args};
  gemm.describe();

  static std::mutex mutex;
  static std::map<int64_t, Handle> by_device;
  static std::map<Shape, Heuristic> by_shape;
  std::unique_lock lock(mutex);
  Handle& library = by_device[args.queue.device];
  if (!library) gemm.call(lt.Create, &library);
  if (by_shape.size() == kMostShapes) by_shape.clear();
  const auto known = by_shape.find(shape_of(args));
  const Heuristic chosen = known == by_shape.end() ? gemm.choose(library) : known->second;
  if (gemm.failed) return "cuBLASLt has no algorithm for this GEMM";
  if (known == by_shape.end()) by_shape[shape_of(args)] = chosen;
  lock.unlock();

  const float alpha = 1, beta = args.accumulates;
  gemm.call(lt.Matmul, library, gemm.operation.handle, &alpha, args.right.data, gemm.a.handle,
            args.left.data, gemm.b.handle, &beta, args.out, gemm.out.handle, args.out,
            gemm.out.handle, chosen.algorithm, args.workspace, size_t(args.workspace_bytes),
            static_cast<cudaStream_t>(args.queue.stream));
  return gemm.failed ? "cuBLASLt could not launch a GEMM" : nullptr;
}

}  // namespace sp24
