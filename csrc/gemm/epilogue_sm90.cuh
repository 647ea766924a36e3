// The Hopper GEMM's way from a consumer's accumulators to the result.
#pragma once

#include "gemm/fragment.cuh"
#include "gemm/layout_sm90.cuh"

namespace sp24::sm90 {

// Sum i of a thread is at row lane / 4 + 8 * (i / 2 % 2) of its warp's 16 rows, and at column
// 8 * (i / 4) + 2 * (lane % 4) + i % 2.
template <class C>
using Sums = float[C::kN / 2];

template <class C>
class Epilogue {
 public:
  __device__ Epilogue(const Sp24GemmArgs& args, const CUtensorMap& out_map, uint32_t panel,
                      int consumer)
      : args_(args), out_map_(out_map), panel_(panel), consumer_(consumer) {}

  // Writes the 64 x kN outputs at (m, n).
  __device__ void write(Sums<C>& sums, int split, int m, int n) {
    m_ = m;
    n_ = n;
    if constexpr (C::kFp8) {
      const float scale = *args_.sparse_scale * *args_.dense_scale;
#pragma unroll
      for (float& sum : sums) sum *= scale;
    }
    if (args_.bias && split == 0) add_bias(sums);

    const auto store_as = [&](auto type) {
      using Out = decltype(type);
      args_.out_transposed ? store<Out, true>(sums) : store<Out, false>(sums);
    };
    if (args_.out_dtype == SP24_FP32) {
      store_fp32(sums, split);
    } else if constexpr (C::kFp8) {
      args_.out_dtype == SP24_BF16 ? store_as(bf16{}) : store_as(fp16{});
    } else {
      store_as(typename C::Dense{});
    }
  }

  // Shared memory must outlive the stores that read it.
  __device__ static void finish() {
    if (is_leader()) wait_for_stores();
  }

 private:
  __device__ static bool is_leader() { return threadIdx.x % 128 == 0; }
  __device__ static int warp() { return threadIdx.x / 32 % 4; }
  __device__ static int lane() { return threadIdx.x % 32; }

  __device__ void add_bias(Sums<C>& sums) const {
    if (args_.out_transposed) {
      const int row = m_ + 16 * warp() + lane() / 4;
      const float upper = load_bias(args_.bias, args_.bias_dtype, row, args_.m);
      const float lower = load_bias(args_.bias, args_.bias_dtype, row + 8, args_.m);
#pragma unroll
      for (int i = 0; i < C::kN / 2; ++i) sums[i] += i / 2 % 2 ? lower : upper;
      return;
    }
    // A warp loads 32 values at once, and each lane then fetches the eight that it needs.
#pragma unroll
    for (int first = 0; first < C::kN; first += 32) {
      const float loaded = load_bias(args_.bias, args_.bias_dtype, n_ + first + lane(), args_.n);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const float bias = __shfl_sync(0xffffffff, loaded, 8 * (j / 2) + 2 * (lane() % 4) + j % 2);
        sums[first / 2 + 4 * (j / 2) + j % 2] += bias;
        sums[first / 2 + 4 * (j / 2) + j % 2 + 2] += bias;
      }
    }
  }

  // Straight from registers: an fp32 result is a weight gradient, whose long sums dwarf this.
  __device__ void store_fp32(const Sums<C>& sums, int split) const {
    const bool transposed = args_.out_transposed;
    const int64_t m_stride = transposed ? 1 : args_.out_stride;
    const int64_t n_stride = transposed ? args_.out_stride : 1;
    float* out = static_cast<float*>(args_.out) +
                 split * (transposed ? args_.n : args_.m) * args_.out_stride;
    const int col = n_ + 2 * (lane() % 4), cols_left = int(args_.n) - col;
    const bool in_pairs = !transposed && args_.out_stride % 2 == 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = m_ + 16 * warp() + lane() / 4 + 8 * half;
      if (row >= args_.m) continue;
      float* target = out + row * m_stride + col * n_stride;
#pragma unroll
      for (int j = 0; j < C::kN / 8; ++j, target += 8 * n_stride) {
        const float2 pair = {sums[4 * j + 2 * half], sums[4 * j + 2 * half + 1]};
        if (in_pairs) {
          if (8 * j < cols_left) *reinterpret_cast<float2*>(target) = pair;
        } else {
          if (8 * j < cols_left) target[0] = pair.x;
          if (8 * j + 1 < cols_left) target[n_stride] = pair.y;
        }
      }
    }
  }

  // One 64x64 panel at a time. Spreading the panels over the next tile's main loop is slower, and
  // so is a second panel at the price of a stage.
  template <class Out, bool kTranspose>
  __device__ void store(const Sums<C>& sums) const {
#pragma unroll
    for (int panel = 0; panel < C::kN / kBlock; ++panel) {
      if (is_leader()) wait_for_stores();
      warpgroup_sync(consumer_);
      fill_panel<Out, kTranspose>(sums + 32 * panel);
      fence_for_copy_engine();
      warpgroup_sync(consumer_);
      const int n = n_ + panel * kBlock;
      if (is_leader()) store_box(out_map_, kTranspose ? m_ : n, kTranspose ? n : m_, panel_);
    }
  }

  template <class Out, bool kTranspose>
  __device__ void fill_panel(const float* sums) const {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pairs[i] = round_pair<Out>(sums[8 * step + 2 * i], sums[8 * step + 2 * i + 1]);
      }
      // The 8x8 matrix that this lane addresses, in units of eight rows and columns.
      const int m_eighth = 2 * warp() + lane() / 8 % 2, n_eighth = 2 * step + lane() / 16;
      const int line = 8 * (kTranspose ? n_eighth : m_eighth) + lane() % 8;
      const int chunk = (kTranspose ? m_eighth : n_eighth) ^ lane() % 8;
      store_matrices<kTranspose>(panel_ + line * kLineBytes + chunk * 16, pairs);
    }
  }

  const Sp24GemmArgs& args_;
  const CUtensorMap& out_map_;
  const uint32_t panel_;
  const int consumer_;
  int m_ = 0, n_ = 0;
};

}  // namespace sp24::sm90
