// The Hopper GEMM's way from a consumer's accumulators to the result.
#pragma once

#include "gemm/fragment.cuh"
#include "gemm/layout_sm90.cuh"

namespace sp24::sm90 {

// 16-bit results leave through 64x64 panels of shared memory, which drain more slowly than they
// fill. A consumer owns one panel and borrows more from the ring, so that most of a tile drains
// during the next one's main loop. More panels of its own would cost a stage.
template <class C>
class Epilogue {
 public:
  __device__ Epilogue(const Sp24GemmArgs& args, const CUtensorMap& out_map, uint32_t panel,
                      int consumer)
      : args_(args), out_map_(out_map), panel_(panel), consumer_(consumer) {}

  // Writes the outputs at (m, n). A thread's sum i is at row first_row() + 8 * (i / 2 % 2), and at
  // column first_col() + 8 * (i / 4) + i % 2. `spare` is the dense part of the tile's last stage.
  template <int kSums>
  __device__ void write(float (&sums)[kSums], int split, int m, int n, uint32_t spare) {
    m_ = m;
    n_ = n;
    group_ = split;
    if constexpr (std::is_same_v<typename C::Sparse, e4m3_by_row>) {
      scale_by_row(sums);
    } else if constexpr (C::kFp8) {
#pragma unroll
      for (float& sum : sums) sum *= scale_;
    }
    if (args_.bias && split == 0) add_bias(sums);
    if (args_.out_dtype == SP24_FP32) return store_fp32(sums, split);
    const auto store_as = [&](auto type) {
      using Out = decltype(type);
      args_.out_transposed ? store<Out, true>(sums, spare) : store<Out, false>(sums, spare);
    };
    if constexpr (C::kFp8) {
      args_.out_dtype == SP24_BF16 ? store_as(bf16{}) : store_as(fp16{});
    } else {
      store_as(typename C::Dense{});
    }
  }

  // Once every thread has returned from this, the `spare` of the last `write` is free.
  __device__ static void wait_for_borrowed() { wait_for_stores<1>(); }

  __device__ static void finish() {
    if (is_leader()) wait_for_stores();  // shared memory must outlive the stores that read it
  }

 private:
  static constexpr int kBorrowedPanels = C::kDenseBytes / kPanelBytes / kConsumers;

  __device__ static bool is_leader() { return threadIdx.x % 128 == 0; }
  __device__ static int warp() { return threadIdx.x / 32 % 4; }
  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ int first_row() const { return m_ + 16 * warp() + lane() / 4; }
  __device__ int first_col() const { return n_ + 2 * (lane() % 4); }

  // Past an edge, the last scale is repeated. The store drops those results.
  template <int kSums>
  __device__ void scale_by_row(float (&sums)[kSums]) const {
    const int m = args_.m, n = args_.n;
    const float* of_rows = args_.sparse_scale + (C::kGroups == Groups::kAlongN ? group_ * m : 0);
    const float upper = of_rows[min(first_row(), m - 1)];
    const float lower = of_rows[min(first_row() + 8, m - 1)];
    // A warp loads 32 scales at once, and each lane then fetches the eight that it needs.
    float loaded[kSums / 16];
#pragma unroll
    for (int i = 0; i < kSums / 16; ++i) {
      loaded[i] = args_.dense_scale[min(n_ + 32 * i + lane(), n - 1)];
    }
#pragma unroll
    for (int j = 0; j < kSums / 2; ++j) {
      const int source = 8 * (j / 2 % 4) + 2 * (lane() % 4) + j % 2, i = 4 * (j / 2) + j % 2;
      const float of_column = __shfl_sync(0xffffffff, loaded[j / 8], source);
      sums[i] = sums[i] * upper * of_column;
      sums[i + 2] = sums[i + 2] * lower * of_column;
    }
  }

  template <int kSums>
  __device__ void add_bias(float (&sums)[kSums]) const {
    if (args_.out_transposed) {
      const float upper = load_bias(args_.bias, args_.bias_dtype, first_row(), args_.m);
      const float lower = load_bias(args_.bias, args_.bias_dtype, first_row() + 8, args_.m);
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums[i] += i / 2 % 2 ? lower : upper;
      return;
    }
    // A warp loads 32 values at once, and each lane then fetches the eight that it needs.
#pragma unroll
    for (int first = 0; first < 2 * kSums; first += 32) {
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
  template <int kSums>
  __device__ void store_fp32(const float (&sums)[kSums], int split) const {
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
      for (int j = 0; j < kSums / 4; ++j, target += 8 * n_stride) {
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

  // The own panel goes first and, in a tile with more than the borrowed ones can take, last.
  template <class Out, bool kTranspose, int kSums>
  __device__ void store(const float (&sums)[kSums], uint32_t spare) {
    constexpr int kPanels = 2 * kSums / kBlock;
#pragma unroll
    for (int index = 0; index < kPanels; ++index) {
      uint32_t pairs[16];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        pairs[i] = round_pair<Out>(sums[32 * index + 2 * i], sums[32 * index + 2 * i + 1]);
      }
      uint32_t panel = panel_;
      if (index == 0 || index > kBorrowedPanels) {
        index == 0 ? wait_for_stores() : wait_for_stores<kBorrowedPanels>();
        warpgroup_sync(consumer_);
      } else {
        if (index == 1) warpgroups_sync<kConsumers>();  // both have to be done with the stage
        panel = spare + (consumer_ * kBorrowedPanels + index - 1) * kPanelBytes;
      }
      fill_panel<kTranspose>(panel, pairs);
      fence_for_copy_engine();
      warpgroup_sync(consumer_);
      const int n = n_ + index * kBlock;
      if (is_leader()) {
        store_box(out_map_, kTranspose ? m_ : n, out_row<kTranspose>(kTranspose ? n : m_), panel);
      }
    }
    // The last store may still be pending when the stage goes back, so it must not read from there.
    if (kPanels <= 1 + kBorrowedPanels && is_leader()) store_nothing();
  }

  // A row past its group's result must miss the next one too.
  template <bool kTranspose>
  __device__ int out_row(int row) const {
    if constexpr (C::kGroups != Groups::kAlongK) return row;
    const int height = kTranspose ? args_.n : args_.m;
    return row < height ? group_ * height + row : args_.splits * height;
  }

  template <bool kTranspose>
  __device__ static void fill_panel(uint32_t panel, const uint32_t* pairs) {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      // The 8x8 matrix that this lane addresses, in units of eight rows and columns.
      const int m_eighth = 2 * warp() + lane() / 8 % 2, n_eighth = 2 * step + lane() / 16;
      const int line = 8 * (kTranspose ? n_eighth : m_eighth) + lane() % 8;
      const int chunk = (kTranspose ? m_eighth : n_eighth) ^ lane() % 8;
      store_matrices<kTranspose>(panel + line * kLineBytes + chunk * 16, pairs + 4 * step);
    }
  }

  const Sp24GemmArgs& args_;
  const CUtensorMap& out_map_;
  const uint32_t panel_;
  const int consumer_;
  const float scale_ = C::kFp8 ? *args_.sparse_scale * *args_.dense_scale : 1.0f;
  int m_ = 0, n_ = 0, group_ = 0;
};

}  // namespace sp24::sm90
