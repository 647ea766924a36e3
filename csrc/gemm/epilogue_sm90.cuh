// The Hopper GEMM's way from a consumer's accumulators to the result.
#pragma once

#include "gemm/fragment.cuh"
#include "gemm/layout_sm90.cuh"

namespace sp24::sm90 {

template <class C>
using Sums = float[C::kN / 2];

// It takes one 64x64 panel at a time. Spreading the panels over the next tile's main loop is
// slower, and so is a second panel of shared memory at the price of a stage.
template <class C>
class Epilogue {
 public:
  __device__ Epilogue(const Sp24GemmArgs& args, const CUtensorMap& out_map, uint32_t panel,
                      int consumer)
      : args_(args), out_map_(out_map), panel_(panel), consumer_(consumer) {}

  // Writes the 64 x `width` outputs at (m, n).
  __device__ void write(const Sums<C>& sums, int split, int m, int n, int width) {
    m_ = m;
    const bool has_bias = args_.bias && split == 0, by_row = has_bias && args_.out_transposed;
    float row_bias[2] = {};
    if (by_row) {
      row_bias[0] = load_bias(args_.bias, args_.bias_dtype, first_row(), args_.m);
      row_bias[1] = load_bias(args_.bias, args_.bias_dtype, first_row() + 8, args_.m);
    }
#pragma unroll
    for (int first = 0; first < C::kN / 2; first += 32) {
      n_ = n + 2 * first;
      if (2 * first >= width || n_ >= args_.n) return;
      Panel values;
#pragma unroll
      for (int i = 0; i < 32; ++i) values[i] = fmaf(sums[first + i], scale_, row_bias[i / 2 % 2]);
      if (has_bias && !by_row) add_column_bias(values);

      if (args_.out_dtype == SP24_FP32) {
        store_fp32(values, split);
      } else if constexpr (C::kFp8) {
        args_.out_dtype == SP24_BF16 ? store<bf16>(values) : store<fp16>(values);
      } else {
        store<typename C::Dense>(values);
      }
    }
  }

  __device__ void finish(Counters* counters) const {
    if (C::kFp8 && args_.largest) {
      const uint32_t own = max(largest_pair_ & 0x7fff, largest_pair_ >> 16 & 0x7fff);
      uint32_t bits = __reduce_max_sync(0xffffffff, own);
      if (lane() == 0 && pool_largest(counters, gridDim.x * 4 * kConsumers, bits)) {
        const bool is_bf16 = args_.out_dtype == SP24_BF16;
        *args_.largest = is_bf16 ? widen_pair<bf16>(bits).x : widen_pair<fp16>(bits).x;
      }
    }
    if (is_leader()) wait_for_stores();  // shared memory must outlive the stores that read it
  }

 private:
  // A thread's value i is at row first_row() + 8 * (i / 2 % 2), and at column
  // first_col() + 8 * (i / 4) + i % 2.
  using Panel = float[32];

  __device__ static bool is_leader() { return threadIdx.x % 128 == 0; }
  __device__ static int warp() { return threadIdx.x / 32 % 4; }
  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ int first_row() const { return m_ + 16 * warp() + lane() / 4; }
  __device__ int first_col() const { return n_ + 2 * (lane() % 4); }

  // A warp loads 32 values at once, and each lane then fetches the eight that it needs.
  __device__ void add_column_bias(Panel& values) const {
#pragma unroll
    for (int first = 0; first < kBlock; first += 32) {
      const float loaded = load_bias(args_.bias, args_.bias_dtype, n_ + first + lane(), args_.n);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const float bias = __shfl_sync(0xffffffff, loaded, 8 * (j / 2) + 2 * (lane() % 4) + j % 2);
        values[first / 2 + 4 * (j / 2) + j % 2] += bias;
        values[first / 2 + 4 * (j / 2) + j % 2 + 2] += bias;
      }
    }
  }

  // Straight from registers: an fp32 result is a weight gradient, whose long sums dwarf this.
  __device__ void store_fp32(const Panel& values, int split) const {
    const bool transposed = args_.out_transposed;
    const int64_t m_stride = transposed ? 1 : args_.out_stride;
    const int64_t n_stride = transposed ? args_.out_stride : 1;
    float* out = static_cast<float*>(args_.out) +
                 split * (transposed ? args_.n : args_.m) * args_.out_stride;
    const int cols_left = int(args_.n) - first_col();
    const bool in_pairs = !transposed && args_.out_stride % 2 == 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row() + 8 * half;
      if (row >= args_.m) continue;
      float* target = out + row * m_stride + first_col() * n_stride;
#pragma unroll
      for (int j = 0; j < 8; ++j, target += 8 * n_stride) {
        const float2 pair = {values[4 * j + 2 * half], values[4 * j + 2 * half + 1]};
        if (in_pairs) {
          if (8 * j < cols_left) *reinterpret_cast<float2*>(target) = pair;
        } else {
          if (8 * j < cols_left) target[0] = pair.x;
          if (8 * j + 1 < cols_left) target[n_stride] = pair.y;
        }
      }
    }
  }

  template <class Out>
  __device__ void store(const Panel& values) {
    uint32_t pairs[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) pairs[i] = round_pair<Out>(values[2 * i], values[2 * i + 1]);
    if (C::kFp8 && args_.largest) note_largest<Out>(pairs);

    const bool transposed = args_.out_transposed;
    if (is_leader()) wait_for_stores();
    warpgroup_sync(consumer_);
    transposed ? fill_panel<true>(pairs) : fill_panel<false>(pairs);
    fence_for_copy_engine();
    warpgroup_sync(consumer_);
    if (is_leader()) store_box(out_map_, transposed ? m_ : n_, transposed ? n_ : m_, panel_);
  }

  template <class Out>
  __device__ void note_largest(uint32_t (&pairs)[16]) {
    if (m_ + kBlock > args_.m || n_ + kBlock > args_.n) {  // what lies past the edge is no result
      const int rows_left = args_.m - first_row(), cols_left = args_.n - first_col();
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int inside = 8 * (i % 2) < rows_left ? cols_left - 8 * (i / 2) : 0;
        if (inside < 2) pairs[i] &= inside == 1 ? 0xffff : 0;
      }
    }
#pragma unroll
    for (const uint32_t pair : pairs) largest_pair_ = larger_magnitudes<Out>(largest_pair_, pair);
  }

  template <bool kTranspose>
  __device__ void fill_panel(const uint32_t* pairs) const {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      // The 8x8 matrix that this lane addresses, in units of eight rows and columns.
      const int m_eighth = 2 * warp() + lane() / 8 % 2, n_eighth = 2 * step + lane() / 16;
      const int line = 8 * (kTranspose ? n_eighth : m_eighth) + lane() % 8;
      const int chunk = (kTranspose ? m_eighth : n_eighth) ^ lane() % 8;
      store_matrices<kTranspose>(panel_ + line * kLineBytes + chunk * 16, pairs + 4 * step);
    }
  }

  const Sp24GemmArgs& args_;
  const CUtensorMap& out_map_;
  const uint32_t panel_;
  const int consumer_;
  const float scale_ = C::kFp8 ? *args_.sparse_scale * *args_.dense_scale : 1.0f;
  int m_ = 0, n_ = 0;
  uint32_t largest_pair_ = 0;
};

}  // namespace sp24::sm90
