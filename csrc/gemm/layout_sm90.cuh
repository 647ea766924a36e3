// The Hopper GEMM's tile shapes, its shared memory, and the order of its tiles.
#pragma once

#include "format.cuh"
#include "ptx/sm90.cuh"

namespace sp24::sm90 {

constexpr int kSharedLimit = 227 * 1024;
constexpr int kLineBytes = 128;                   // the span of the swizzle, and a stage's depth
constexpr int kPanelBytes = kBlock * kLineBytes;  // 64 lines
constexpr int kConsumers = 2;                     // warpgroups, with 64 sparse rows each
constexpr int kM = kConsumers * kBlock;
constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;
constexpr int kThreads = (kConsumers + 1) * 128;

// A CTA computes kM x kN outputs. The CTAs of a cluster lie along m, and each loads a part of their
// dense tile and multicasts it, since sparse instructions consume data faster than L2 serves it.
template <int kN_, int kCluster_>
struct Shape {
  static constexpr int kN = kN_, kCluster = kCluster_;
};

template <class S, class Sparse_, class Dense_, bool kDenseTransposed_ = false,
          bool kPromote_ = false>
struct Config : S {
  using Sparse = Sparse_;
  using Dense = Dense_;
  using F = Format<sizeof(Sparse)>;
  static constexpr bool kDenseTransposed = kDenseTransposed_, kPromote = kPromote_;
  static constexpr bool kFp8 = sizeof(Sparse) == 1;

  static constexpr int kDepth = kLineBytes / sizeof(Dense);
  static constexpr int kSlotBytes = F::kBlocksPerStage * F::kBlockBytes;  // a consumer's part
  static constexpr int kDenseBytes = S::kN * kLineBytes;
  static constexpr int kStageBytes = kDenseBytes + kConsumers * kSlotBytes;
  static constexpr int kOutputBytes = kConsumers * kPanelBytes;
  static constexpr int kBarrierBytes = 256;
  static constexpr int kStages = (kSharedLimit - kOutputBytes - kBarrierBytes) / kStageBytes;
  static constexpr int kSharedBytes = kOutputBytes + kStages * kStageBytes + kBarrierBytes;
  static_assert(16 * kStages <= kBarrierBytes);
};

struct Problem {
  Sp24GemmArgs args;
  int m_blocks, k_steps;
  int m_tiles, n_tiles;  // in whole clusters
  int band;              // m tiles that sweep n together, so that they stay in L2
  int steps_per_split;
  uint32_t tiles;  // of all splits
};

// Addresses in shared memory. Whatever is swizzled comes first, for its 1024-byte alignment.
template <class C>
struct Shared {
  uint32_t base;

  __device__ uint32_t panel(int consumer) const { return base + consumer * kPanelBytes; }
  __device__ uint32_t dense(int stage) const { return panel(kConsumers) + stage * C::kDenseBytes; }
  __device__ uint32_t sparse(int stage, int consumer) const {
    return dense(C::kStages) + (stage * kConsumers + consumer) * C::kSlotBytes;
  }
  __device__ uint32_t full(int stage) const { return sparse(C::kStages, 0) + 8 * stage; }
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
  int rank = C::kCluster > 1 ? cluster_rank() : 0;
  int first_block, first_n;
  int split, first_step, end_step;

  __device__ bool next(const Problem& p) {
    if (index >= p.tiles) return false;
    const uint32_t split_tiles = p.m_tiles * p.n_tiles, band_tiles = p.band * p.n_tiles;
    split = index / split_tiles;
    first_step = split * p.steps_per_split;
    end_step = min(first_step + p.steps_per_split, p.k_steps);

    const uint32_t tile = index - split * split_tiles;
    const uint32_t band = tile / band_tiles, within = tile % band_tiles;
    const uint32_t height = min(p.band, p.m_tiles - int(band) * p.band);
    // Odd bands sweep backward, and so start on dense tiles that are still in L2.
    const int n_tile = band % 2 ? p.n_tiles - 1 - within / height : within / height;
    const int m_tile = band * p.band + within % height;
    first_block = (m_tile * C::kCluster + rank) * kConsumers;
    first_n = n_tile * C::kN;
    index += gridDim.x / C::kCluster;
    return true;
  }
};

}  // namespace sp24::sm90
