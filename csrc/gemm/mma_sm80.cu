// The sparse GEMM for every GPU from compute capability 8.0 that has no kernel of its own.
//
// Each warp computes 64 x 64 outputs with mma.sp, from cp.async stages. L2's bandwidth is the
// limit, so a CTA has 4 x 2 warps where its stages fit and there are tiles for every SM. Otherwise
// it has 2 x 2, which fit the 99 KiB of shared memory of the smallest of these GPUs.
// Fragments are loaded a quarter of a stage ahead of the MMAs that use them.
#include <climits>

#include "gemm/fragment.cuh"

namespace sp24 {
namespace {

constexpr int kBlockBytes = Format<2>::kBlockBytes;
constexpr int kTileN = 2 * kBlock;
constexpr int kBandRows = 2048;  // which sweep n together, so that they stay in L2
constexpr int kPanelBytes = kBlock * kBlock * 2;
constexpr int kDenseBytes = 2 * kPanelBytes;

template <int kWarpsM, int kStages_>
struct Shape {
  static constexpr int kStages = kStages_, kThreads = 64 * kWarpsM, kTileM = kWarpsM * kBlock;
  static constexpr int kStageBytes = kDenseBytes + kWarpsM * kBlockBytes;
  static constexpr int kSharedBytes = kStages * kStageBytes;

  static int64_t tiles(const Sp24GemmArgs& args) {
    return ceil_div(args.m, kTileM) * ceil_div(args.n, kTileN);
  }
};

using Small = Shape<2, 3>;
using Large = Shape<4, 3>;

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

template <class S, class T, bool kDenseTransposed>
class TileGemm {
  static constexpr int kStages = S::kStages, kBand = kBandRows / S::kTileM;

 public:
  __device__ TileGemm(const Sp24GemmArgs& args, uint8_t* memory) : args_(args), memory_(memory) {
    const int m_tiles = ceil_div(args.m, S::kTileM), n_tiles = ceil_div(args.n, kTileN);
    const int band = blockIdx.x / (kBand * n_tiles), within = blockIdx.x % (kBand * n_tiles);
    const int height = min(kBand, m_tiles - band * kBand);
    first_m_ = (band * kBand + within % height) * S::kTileM;
    first_n_ = within / height * kTileN;
    // Rows past the edge repeat the last block. The store drops their results.
    const int64_t row_block = min(first_m_ / kBlock + warp_m(), (int(args.m) - 1) / kBlock);
    sparse_ = static_cast<const uint8_t*>(args.packed) + row_block * k_blocks_ * kBlockBytes +
              threadIdx.x % 64 * 16;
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
    return shared_address(memory_) + k % kStages * S::kStageBytes;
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
    constexpr int kLinesAtOnce = S::kThreads / 8, kPasses = kBlock / kLinesAtOnce;
    const int line = threadIdx.x / 8, chunk = threadIdx.x % 8;
    const int row = (kDenseTransposed ? k * kBlock : first_n_) + line;
    const int col = (kDenseTransposed ? first_n_ : k * kBlock) + 8 * chunk;
    const int rows_left = int(kDenseTransposed ? args_.k : args_.n) - row;
    const int cols_left = int(kDenseTransposed ? args_.n : args_.k) - col;
    const T* source = static_cast<const T*>(args_.dense) + row * args_.dense_stride + col;
    const uint32_t target = stage(k) + panel_offset(line, chunk);
#pragma unroll
    for (int i = 0; i < 2 * kPasses; ++i) {
      const int right = kDenseTransposed ? i / kPasses * kBlock : 0;
      const int down = i * kLinesAtOnce - right;
      const int count = down < rows_left ? max(min(cols_left - right, 8), 0) : 0;
      copy_async(target + i * kLinesAtOnce * 128,
                 count ? source + down * args_.dense_stride + right : args_.dense, 2 * count);
    }
  }

  __device__ void fetch_sparse(int k) const {
    const uint8_t* source = sparse_ + int64_t{k} * kBlockBytes;
    const int own = threadIdx.x % 64 * 16;
    const uint32_t target = stage(k) + kDenseBytes + warp_m() * kBlockBytes + own;
#pragma unroll
    for (int start = 0; start < kBlockBytes; start += 64 * 16) {
      if (start + own < kBlockBytes) copy_async(target + start, source + start, 16);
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
    const auto bias_at = [&](int col) {
      return args_.bias ? load_bias(args_.bias, args_.bias_dtype, first_col + col, cols) : 0.0f;
    };
    // Each 8x8 matrix of sums is a pair in every lane.
#pragma unroll
    for (int i = 0; i < 64; ++i) {
      const int slab = i / 16, lower = i / 8 % 2, j = i % 8, in_m = 16 * slab + 8 * lower;
      const float* sums = sums_[slab][j] + 2 * lower;
      const int biased = kTranspose ? in_m + lane() / 4 : 8 * j + lane() % 4 * 2;
      uint32_t pair =
          round_pair<T>(sums[0] + bias_at(biased), sums[1] + bias_at(biased + !kTranspose));
      if (kTranspose) asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
      const int row = (kTranspose ? 8 * j : in_m) + lane() / 4;
      reinterpret_cast<uint32_t*>(panel +
                                  panel_offset(row, kTranspose ? in_m / 8 : j))[lane() % 4] = pair;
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
  const uint8_t* sparse_;
  float sums_[4][8][4] = {};
};

template <class S, class T, bool kDenseTransposed>
__global__ void __launch_bounds__(S::kThreads)
    sp24_gemm_sm80_kernel(const __grid_constant__ Sp24GemmArgs args) {
  extern __shared__ __align__(128) uint8_t memory[];
  TileGemm<S, T, kDenseTransposed>(args, memory).run();
}

template <class S>
Status launch(const Sp24GemmArgs& args) {
  if (S::tiles(args) > INT_MAX) return "the GEMM is too large";
  return with_16bit_type(args.dense_dtype, [&](auto type) {
    using T = decltype(type);
    const auto kernel = args.dense_transposed ? sp24_gemm_sm80_kernel<S, T, true>
                                              : sp24_gemm_sm80_kernel<S, T, false>;
    SP24_TRY(check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                        S::kSharedBytes)));
    kernel<<<S::tiles(args), S::kThreads, S::kSharedBytes,
             static_cast<cudaStream_t>(args.queue.stream)>>>(args);
    return check(cudaGetLastError());
  });
}

}  // namespace

Status gemm_sm80(const Sp24GemmArgs& args) {
  if (args.out_dtype != args.dense_dtype) return "FP8 and fp32 results need a Hopper GPU";
  int multiprocessors = 0, shared_bytes = 0;
  SP24_TRY(count_multiprocessors(args.queue, multiprocessors));
  SP24_TRY(check(cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin,
                                        args.queue.device)));
  const bool is_large =
      shared_bytes >= Large::kSharedBytes && Large::tiles(args) >= multiprocessors;
  return is_large ? launch<Large>(args) : launch<Small>(args);
}

}  // namespace sp24
