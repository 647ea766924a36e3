// The Hopper sparse GEMM: a persistent, warp-specialised kernel.
//
// One thread feeds a ring of shared-memory stages through the copy engine, each 64 deep in k.
// Consumer warpgroups move the sparse operand on to registers, multiply with wgmma.sp, and send
// the result out through shared memory, transposing it on the way if asked.
#pragma once

#include "fragment.cuh"
#include "ptx_sm90.cuh"

namespace sp24::sm90 {

constexpr int kSharedLimit = 227 * 1024;
constexpr int kLineBytes = 128;                   // 64 elements: the span of the swizzle
constexpr int kPanelBytes = kBlock * kLineBytes;  // 64 x 64 elements

// A CTA computes kM x kN outputs. CTAs of a cluster that share an operand each load a part of it
// and multicast, since sparse instructions consume data faster than L2 serves it to every SM.
template <int kBlocksEach_, int kN_, int kClusterM_, int kClusterN_, int kPanels_>
struct Config {
  static constexpr int kConsumers = 2;              // warpgroups
  static constexpr int kBlocksEach = kBlocksEach_;  // 64-row blocks per consumer
  static constexpr int kN = kN_;
  static constexpr int kClusterM = kClusterM_, kClusterN = kClusterN_;
  static constexpr int kPanels = kPanels_;  // output buffers per consumer

  static constexpr int kBlocks = kConsumers * kBlocksEach;
  static constexpr int kM = kBlocks * kBlock;
  static constexpr int kCluster = kClusterM * kClusterN;
  static constexpr int kThreads = (kConsumers + 1) * 128;
  static constexpr int kProducerRegisters = kBlocksEach * kN > 256 ? 24 : 40;
  static constexpr int kConsumerRegisters = kBlocksEach * kN > 256 ? 240 : 232;

  static constexpr int kDenseBytes = kN * kLineBytes;
  static constexpr int kSparseBytes = kBlocks * kBlockBytes;
  static constexpr int kStageBytes = kDenseBytes + kSparseBytes;
  static constexpr int kOutputBytes = kConsumers * kPanels * kPanelBytes;
  static constexpr int kBarrierBytes = 256;
  static constexpr int kStages = (kSharedLimit - kOutputBytes - kBarrierBytes) / kStageBytes;
  static constexpr int kSharedBytes = kOutputBytes + kStages * kStageBytes + kBarrierBytes;

  static_assert(kBlocks % kClusterN == 0 && 16 * kStages <= kBarrierBytes);
};

struct Problem {
  const uint8_t* packed;
  const void* bias;
  int m, n;
  int m_blocks, k_blocks;
  int m_tiles, n_tiles;  // in whole clusters
  int band;              // m tiles that sweep n together, so that they stay in L2
  bool bias_is_fp32;
  bool out_transposed;
};

// Addresses in shared memory. Whatever is swizzled comes first, for its 1024-byte alignment.
template <class C>
struct Shared {
  uint32_t base;

  __device__ uint32_t panel(int consumer, int index) const {
    return base + (consumer * C::kPanels + index) * kPanelBytes;
  }
  __device__ uint32_t dense(int stage) const {
    return base + C::kOutputBytes + stage * C::kDenseBytes;
  }
  __device__ uint32_t sparse(int stage) const {
    return dense(C::kStages) + stage * C::kSparseBytes;
  }
  __device__ uint32_t full(int stage) const { return sparse(C::kStages) + 8 * stage; }
  __device__ uint32_t empty(int stage) const { return full(C::kStages + stage); }
};

template <int kStages>
struct RingCursor {
  int stage = 0;
  uint32_t parity = 0;

  __device__ void advance() {
    if (++stage == kStages) {
      stage = 0;
      parity ^= 1;
    }
  }
};

// This CTA's sequence of output tiles.
template <class C>
struct TileWalk {
  uint32_t index = blockIdx.x / C::kCluster;
  int rank_m = C::kCluster > 1 ? cluster_rank() % C::kClusterM : 0;
  int rank_n = C::kCluster > 1 ? cluster_rank() / C::kClusterM : 0;
  int first_block, first_n;

  __device__ bool next(const Problem& p) {
    if (index >= p.m_tiles * p.n_tiles) return false;
    const uint32_t band_tiles = p.band * p.n_tiles;
    const uint32_t band = index / band_tiles, within = index % band_tiles;
    const uint32_t height = min(p.band, p.m_tiles - int(band) * p.band);
    // Odd bands sweep backward, and so start on dense tiles that are still in L2.
    const int n_tile = band % 2 ? p.n_tiles - 1 - within / height : within / height;
    const int m_tile = band * p.band + within % height;
    first_block = (m_tile * C::kClusterM + rank_m) * C::kBlocks;
    first_n = (n_tile * C::kClusterN + rank_n) * C::kN;
    index += gridDim.x / C::kCluster;
    return true;
  }
};

template <class C, bool kDenseTransposed>
__device__ inline void produce(const Problem& p, const CUtensorMap& dense_map, Shared<C> shared) {
  constexpr int kOwnBlocks = C::kBlocks / C::kClusterN;
  TileWalk<C> tile;
  const uint16_t same_n = ((1 << C::kClusterM) - 1) << tile.rank_n * C::kClusterM;
  uint16_t same_m = 0;
#pragma unroll
  for (int i = 0; i < C::kClusterN; ++i) same_m |= 1 << (i * C::kClusterM + tile.rank_m);

  RingCursor<C::kStages> ring;
  while (tile.next(p)) {
#pragma unroll 1
    for (int k = 0; k < p.k_blocks; ++k, ring.advance()) {
      const uint32_t full = shared.full(ring.stage);
      barrier_wait(shared.empty(ring.stage), ring.parity ^ 1);
      barrier_expect_bytes(full, C::kStageBytes);

      if constexpr (kDenseTransposed) {
        const int line = tile.rank_m * (kBlock / C::kClusterM);
#pragma unroll
        for (int panel = 0; panel < C::kN / kBlock; ++panel) {
          load_box<(C::kClusterM > 1)>(
              shared.dense(ring.stage) + panel * kPanelBytes + line * kLineBytes, dense_map,
              tile.first_n + panel * kBlock, k * kBlock + line, full, same_n);
        }
      } else {
        const int line = tile.rank_m * (C::kN / C::kClusterM);
        load_box<(C::kClusterM > 1)>(shared.dense(ring.stage) + line * kLineBytes, dense_map,
                                     k * kBlock, tile.first_n + line, full, same_n);
      }
#pragma unroll
      for (int i = 0; i < kOwnBlocks; ++i) {
        const int slot = tile.rank_n * kOwnBlocks + i;
        // Rows past the edge repeat the last block. The store drops their results.
        const uint32_t block = min(tile.first_block + slot, p.m_blocks - 1) * p.k_blocks + k;
        load_bytes<(C::kClusterN > 1)>(shared.sparse(ring.stage) + slot * kBlockBytes,
                                       p.packed + uint64_t{block} * kBlockBytes, kBlockBytes, full,
                                       same_m);
      }
    }
  }
}

template <class T, class C, bool kDenseTransposed>
class Consumer {
 public:
  __device__ Consumer(Shared<C> shared, int index) : shared_(shared), index_(index) {}

  __device__ void run(const Problem& p, const CUtensorMap& out_map) {
    TileWalk<C> tile;
    while (tile.next(p)) {
      const int first_m = (tile.first_block + index_ * C::kBlocksEach) * kBlock;
      multiply(p.k_blocks);
      if (p.bias) add_bias(p, first_m, tile.first_n);
      if (p.out_transposed) {
        store<true>(out_map, first_m, tile.first_n);
      } else {
        store<false>(out_map, first_m, tile.first_n);
      }
    }
    if (is_leader()) wait_for_stores<0>();
  }

 private:
  __device__ static bool is_leader() { return threadIdx.x % 128 == 0; }
  __device__ static int warp() { return threadIdx.x / 32 % 4; }
  __device__ static int lane() { return threadIdx.x % 32; }

  // Each half of a stage has its own fragments, loaded while the other half is being multiplied.
  __device__ void multiply(int k_blocks) {
    SparseFragment first[C::kBlocksEach], second[C::kBlocksEach];
    int previous = 0;
#pragma unroll 1
    for (int k = 0; k < k_blocks; ++k, ring_.advance()) {
      barrier_wait(shared_.full(ring_.stage), ring_.parity);
      issue<0>(first, k > 0);
      wgmma_wait<1>();
      if (k > 0) release(previous);
      issue<1>(second, true);
      wgmma_wait<1>();
      previous = ring_.stage;
    }
    wgmma_wait<0>();
    release(previous);
#pragma unroll
    for (auto& block : sums_) pin(block);
  }

  template <int kHalf>
  __device__ void issue(SparseFragment (&fragments)[C::kBlocksEach], bool accumulate) {
    const uint32_t blocks = shared_.sparse(ring_.stage) + index_ * C::kBlocksEach * kBlockBytes;
#pragma unroll
    for (int b = 0; b < C::kBlocksEach; ++b) {
      fragments[b].load(blocks + b * kBlockBytes, offsets_, kHalf);
    }
    constexpr int kHalfBytes = kDenseTransposed ? kPanelBytes / 2 : kLineBytes / 2;
    const uint64_t dense = swizzled_operand(shared_.dense(0), kPanelBytes,
                                            ring_.stage * C::kDenseBytes + kHalf * kHalfBytes);
    wgmma_fence();
#pragma unroll
    for (int b = 0; b < C::kBlocksEach; ++b) {
      wgmma_sparse<T, C::kN, kHalf, kDenseTransposed>(sums_[b], fragments[b].values,
                                                      fragments[b].metadata, dense, accumulate);
    }
    wgmma_commit();
  }

  // Every CTA of the cluster may write to this stage, so each must learn that it is free.
  __device__ void release(int stage) {
    if constexpr (C::kCluster > 1) {
      if (lane() < C::kCluster) barrier_arrive_at(shared_.empty(stage), lane());
    } else {
      if (lane() == 0) barrier_arrive(shared_.empty(stage));
    }
  }

  // Sum i of a thread is at row lane / 4 + 8 * (i / 2 % 2) of its warp's 16 rows, and at column
  // 8 * (i / 4) + 2 * (lane % 4) + i % 2.
  __device__ void add_bias(const Problem& p, int first_m, int first_n) {
    if (p.out_transposed) {
#pragma unroll
      for (int b = 0; b < C::kBlocksEach; ++b) {
        const int row = first_m + b * kBlock + 16 * warp() + lane() / 4;
        const float upper = load_bias<T>(p.bias, p.bias_is_fp32, row, p.m);
        const float lower = load_bias<T>(p.bias, p.bias_is_fp32, row + 8, p.m);
#pragma unroll
        for (int i = 0; i < C::kN / 2; ++i) sums_[b][i] += i / 2 % 2 ? lower : upper;
      }
    } else {
#pragma unroll
      for (int j = 0; j < C::kN / 4; ++j) {
        const int col = first_n + 8 * (j / 2) + 2 * (lane() % 4) + j % 2;
        const float bias = load_bias<T>(p.bias, p.bias_is_fp32, col, p.n);
#pragma unroll
        for (auto& block : sums_) {
          block[4 * (j / 2) + j % 2] += bias;
          block[4 * (j / 2) + j % 2 + 2] += bias;
        }
      }
    }
  }

  // Sends the sums out one 64x64 panel at a time. The stores drain during the next tile.
  template <bool kTranspose>
  __device__ void store(const CUtensorMap& out_map, int first_m, int first_n) {
#pragma unroll
    for (int b = 0; b < C::kBlocksEach; ++b) {
#pragma unroll
      for (int column = 0; column < C::kN / kBlock; ++column) {
        const uint32_t panel = shared_.panel(index_, panel_);
        panel_ = panel_ + 1 == C::kPanels ? 0 : panel_ + 1;
        if (is_leader()) wait_for_stores<C::kPanels - 1>();
        warpgroup_sync(index_);
        fill_panel<kTranspose>(panel, sums_[b] + 32 * column);
        fence_for_copy_engine();
        warpgroup_sync(index_);
        if (is_leader()) {
          const int m = first_m + b * kBlock, n = first_n + column * kBlock;
          store_box(out_map, kTranspose ? m : n, kTranspose ? n : m, panel);
        }
      }
    }
  }

  template <bool kTranspose>
  __device__ static void fill_panel(uint32_t panel, const float* sums) {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pairs[i] = round_pair<T>(sums[8 * step + 2 * i], sums[8 * step + 2 * i + 1]);
      }
      // The 8x8 matrix that this lane addresses, in units of eight rows and columns.
      const int m_eighth = 2 * warp() + lane() / 8 % 2, n_eighth = 2 * step + lane() / 16;
      const int line = 8 * (kTranspose ? n_eighth : m_eighth) + lane() % 8;
      const int chunk = (kTranspose ? m_eighth : n_eighth) ^ lane() % 8;
      store_matrices<kTranspose>(panel + line * kLineBytes + chunk * 16, pairs);
    }
  }

  const Shared<C> shared_;
  const int index_;
  const FragmentOffsets offsets_{warp(), lane()};
  RingCursor<C::kStages> ring_;
  int panel_ = 0;
  float sums_[C::kBlocksEach][C::kN / 2];
};

template <class T, class C, bool kDenseTransposed>
__global__ void __launch_bounds__(C::kThreads, 1)
    sp24_gemm_sm90_kernel(const __grid_constant__ CUtensorMap dense_map,
                          const __grid_constant__ CUtensorMap out_map, const Problem p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  // A shuffle tells the compiler that a value is uniform, and stops it from recomputing it.
  const Shared<C> shared{__shfl_sync(0xffffffff, shared_address(memory), 0)};
  const int warp = __shfl_sync(0xffffffff, threadIdx.x / 32, 0), warpgroup = warp / 4;

  if (threadIdx.x == 0) {
    prefetch_map(dense_map);
    prefetch_map(out_map);
    for (int stage = 0; stage < C::kStages; ++stage) {
      barrier_init(shared.full(stage), 1);
      barrier_init(shared.empty(stage), 4 * C::kConsumers * C::kCluster);
    }
    publish_barriers();
  }
  C::kCluster > 1 ? cluster_sync() : __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();

  if (warpgroup == C::kConsumers) {
    shrink_registers<C::kProducerRegisters>();
    if (warp % 4 == 0 && elect_one_lane()) produce<C, kDenseTransposed>(p, dense_map, shared);
    __syncwarp();
  } else {
    grow_registers<C::kConsumerRegisters>();
    Consumer<T, C, kDenseTransposed>(shared, warpgroup).run(p, out_map);
  }
  // A CTA must outlive the arrivals that its neighbours send to it.
  if constexpr (C::kCluster > 1) cluster_sync();
}

}  // namespace sp24::sm90
