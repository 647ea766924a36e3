// The sparse GEMM for every GPU from compute capability 8.0 that has no kernel of its own.
//
// A CTA of 2 x 2 warps computes 128 x 128 outputs with mma.sp. Three cp.async stages hide the
// loads from global memory, and fit the 99 KiB of shared memory of the smallest of these GPUs.
// Fragments are loaded a quarter of a stage ahead of the MMAs that use them.
#include <climits>

#include "gemm/fragment.cuh"

namespace sp24 {
namespace {

constexpr int kBlockBytes = Format<2>::kBlockBytes;
constexpr int kThreads = 128;
constexpr int kTile = 2 * kBlock;
constexpr int kStages = 3;
constexpr int kBand = 16;  // m tiles that sweep n together, so that they stay in L2
constexpr int kPanelBytes = kBlock * kBlock * 2;
constexpr int kDenseBytes = 2 * kPanelBytes;
constexpr int kStageBytes = kDenseBytes + 2 * kBlockBytes;

// A panel holds 64 lines of eight 16-byte chunks, swizzled so that ldmatrix meets no conflicts.
__device__ inline int panel_offset(int line, int chunk) {
  return line * 128 + (chunk ^ line % 8) * 16;
}

// Copies `bytes` and fills the rest of the 16 with zeros.
__device__ inline void copy_async(uint32_t target, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(bytes)
               : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
__device__ inline void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// d[16, 8] += a[16, 32] b[8, 32]^T, where `a` is half kHalf of the columns of its metadata.
template <class T, int kHalf>
__device__ inline void mma_sparse(float (&d)[4], const SparseFragment& a, const uint32_t (&b)[4]) {
#define SP24_MMA(TYPE)                                                                        \
  asm volatile("mma.sp::ordered_metadata.sync.aligned.m16n8k32.row.col.f32." TYPE "." TYPE    \
               ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9,%10,%11}, {%0,%1,%2,%3}, %12, %13;" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                               \
               : "r"(a.values[0]), "r"(a.values[1]), "r"(a.values[2]), "r"(a.values[3]),      \
                 "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]), "r"(a.metadata), "n"(kHalf))
  if constexpr (std::is_same_v<T, bf16>) {
    SP24_MMA("bf16");
  } else {
    SP24_MMA("f16");
  }
#undef SP24_MMA
}

template <class T, bool kDenseTransposed>
class TileGemm {
 public:
  __device__ TileGemm(const Sp24GemmArgs& args, uint8_t* memory) : args_(args), memory_(memory) {
    const int m_tiles = ceil_div(args.m, kTile), n_tiles = ceil_div(args.n, kTile);
    const int band = blockIdx.x / (kBand * n_tiles), within = blockIdx.x % (kBand * n_tiles);
    const int height = min(kBand, m_tiles - band * kBand);
    first_m_ = (band * kBand + within % height) * kTile;
    first_n_ = within / height * kTile;
  }

  __device__ void run() {
    multiply();
    __syncthreads();  // the stages become output panels
    args_.out_transposed ? store<true>() : store<false>();
  }

 private:
  using SparseFragments = SparseFragment[4];  // 64 rows, 32 deep
  using DenseFragments = uint32_t[4][4];      // 32 columns, 32 deep

  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ static int warp_m() { return threadIdx.x / 64; }
  __device__ static int warp_n() { return threadIdx.x / 32 % 2; }
  __device__ uint32_t stage(int k) const {
    return shared_address(memory_) + k % kStages * kStageBytes;
  }

  __device__ void multiply() {
    SparseFragments first, second;
    DenseFragments left, right;
    for (int k = 0; k < kStages; ++k) fetch(k);
    wait_for_copies<kStages - 1>();
    __syncthreads();
    load(first, 0, 0);
    load(left, 0, 0, 0);
#pragma unroll 1
    for (int k = 0; k < k_blocks_; ++k) {
      load(right, k, 0, 1);
      accumulate<0, 0>(first, left);
      load(second, k, 1);
      load(left, k, 1, 0);
      accumulate<0, 1>(first, right);
      load(right, k, 1, 1);
      accumulate<1, 0>(second, left);
      wait_for_copies<kStages - 2>();
      __syncthreads();  // stage k + 1 has arrived, and every warp has finished reading stage k
      fetch(k + kStages);
      if (k + 1 < k_blocks_) {
        load(first, k + 1, 0);
        load(left, k + 1, 0, 0);
      }
      accumulate<1, 1>(second, right);
    }
  }

  // Commits a group even past the end, so that the count of pending groups stays constant.
  __device__ void fetch(int k) const {
    if (k < k_blocks_) {
      fetch_dense(k);
      fetch_sparse(k);
    }
    commit_copies();
  }

  __device__ void fetch_dense(int k) const {
    const int lines = kDenseTransposed ? args_.k : args_.n;
    const int length = kDenseTransposed ? args_.n : args_.k;
    const int chunk = threadIdx.x % 8;
#pragma unroll 2  // any more, and the addresses crowd out the sums
    for (int i = 0; i < 8; ++i) {
      const int panel = i / 4, line = i % 4 * 16 + threadIdx.x / 8;
      const int n = first_n_ + panel * kBlock;
      const int row = (kDenseTransposed ? k * kBlock : n) + line;
      const int col = (kDenseTransposed ? n : k * kBlock) + 8 * chunk;
      const int count = row < lines ? max(min(length - col, 8), 0) : 0;
      copy_async(stage(k) + panel * kPanelBytes + panel_offset(line, chunk),
                 static_cast<const T*>(args_.dense) + (count ? row * args_.dense_stride + col : 0),
                 2 * count);
    }
  }

  __device__ void fetch_sparse(int k) const {
    // Rows past the edge repeat the last block. The store drops their results.
    const int64_t row_block = min(first_m_ / kBlock + warp_m(), (int(args_.m) - 1) / kBlock);
    const auto* block =
        static_cast<const uint8_t*>(args_.packed) + (row_block * k_blocks_ + k) * kBlockBytes;
    const uint32_t target = stage(k) + kDenseBytes + warp_m() * kBlockBytes;
#pragma unroll
    for (int start = 0; start < kBlockBytes; start += 64 * 16) {
      const int offset = start + threadIdx.x % 64 * 16;
      if (offset < kBlockBytes) copy_async(target + offset, block + offset, 16);
    }
  }

  __device__ void load(SparseFragments& fragments, int k, int half) const {
    const uint32_t block = stage(k) + kDenseBytes + warp_m() * kBlockBytes;
#pragma unroll
    for (int slab = 0; slab < 4; ++slab) fragments[slab].load(block, offsets_, half, slab);
  }

  __device__ void load(DenseFragments& fragments, int k, int half, int side) const {
    const uint32_t panel = stage(k) + warp_n() * kPanelBytes;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int j = 4 * side + i;
      const int offset = kDenseTransposed ? panel_offset(lane(), j) + panel_offset(32 * half, 0)
                                          : panel_offset(lane() % 8, 4 * half + lane() / 8) +
                                                panel_offset(8 * j, 0);
      load_matrices<kDenseTransposed>(fragments[i], panel + offset);
    }
  }

  template <int kHalf, int kSide>
  __device__ void accumulate(const SparseFragments& sparse, const DenseFragments& dense) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      mma_sparse<T, kHalf>(sums_[i / 4][4 * kSide + i % 4], sparse[i / 4], dense[i % 4]);
    }
  }

  // Each warp gathers its 64 x 64 outputs in a panel of its own, then writes whole lines.
  template <bool kTranspose>
  __device__ void store() const {
    uint8_t* panel = memory_ + threadIdx.x / 32 * kPanelBytes;
    const int m = first_m_ + warp_m() * kBlock, n = first_n_ + warp_n() * kBlock;
    const int first_row = kTranspose ? n : m, first_col = kTranspose ? m : n;
    const int rows = kTranspose ? args_.n : args_.m, cols = kTranspose ? args_.m : args_.n;
#pragma unroll
    for (int i = 0; i < 128; ++i) {
      const int slab = i / 32, j = i / 4 % 8, e = i % 4;
      const int in_m = 16 * slab + lane() / 4 + e / 2 * 8, in_n = 8 * j + lane() % 4 * 2 + e % 2;
      const int row = kTranspose ? in_n : in_m, col = kTranspose ? in_m : in_n;
      float value = sums_[slab][j][e];
      if (args_.bias) {
        value += load_bias(args_.bias, args_.bias_dtype, first_col + col, cols);
      }
      reinterpret_cast<T*>(panel + panel_offset(row, col / 8))[col % 8] = T(value);
    }
    __syncwarp();
    // A line's stride is a multiple of eight, so a chunk that starts inside it fits whole.
    const int chunk = lane() % 8, col = first_col + 8 * chunk;
    for (int row = lane() / 8; row < kBlock && first_row + row < rows && col < cols; row += 4) {
      T* target = static_cast<T*>(args_.out) + (first_row + row) * args_.out_stride + col;
      *reinterpret_cast<uint4*>(target) =
          *reinterpret_cast<const uint4*>(panel + panel_offset(row, chunk));
    }
  }

  const Sp24GemmArgs& args_;
  uint8_t* const memory_;
  const int k_blocks_ = ceil_div(args_.k, kBlock);
  const FragmentOffsets<Format<2>> offsets_{0, lane()};
  int first_m_, first_n_;
  float sums_[4][8][4] = {};
};

template <class T, bool kDenseTransposed>
__global__ void __launch_bounds__(kThreads)
    sp24_gemm_sm80_kernel(const __grid_constant__ Sp24GemmArgs args) {
  extern __shared__ __align__(128) uint8_t memory[];
  TileGemm<T, kDenseTransposed>(args, memory).run();
}

}  // namespace

Status gemm_sm80(const Sp24GemmArgs& args) {
  const int64_t tiles = ceil_div(args.m, kTile) * ceil_div(args.n, kTile);
  if (tiles > INT_MAX) return "the GEMM is too large";
  if (args.out_dtype != args.dense_dtype) return "FP8 and fp32 results need a Hopper GPU";
  return with_16bit_type(args.dense_dtype, [&](auto type) {
    using T = decltype(type);
    const auto kernel =
        args.dense_transposed ? sp24_gemm_sm80_kernel<T, true> : sp24_gemm_sm80_kernel<T, false>;
    constexpr int kSharedBytes = kStages * kStageBytes;
    SP24_TRY(check(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes)));
    kernel<<<tiles, kThreads, kSharedBytes, static_cast<cudaStream_t>(args.queue.stream)>>>(args);
    return check(cudaGetLastError());
  });
}

}  // namespace sp24
