// The Hopper GEMM's tile shapes and its shared memory.
#pragma once

#include "counters.cuh"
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
  static constexpr bool kHasHalves = kN == 256 && kCluster == 2;

  __device__ static int rank() { return kCluster > 1 ? cluster_rank() : 0; }
  __device__ static int first_block(int m_tile) {
    return (m_tile * kCluster + rank()) * kConsumers;
  }
};

// How S lies in memory. Only the grouped GEMM takes a dense one: cuBLASLt has the plain case.
enum class Form { kPacked, kRows, kColumns };

// The axis that is divided into groups.
enum class Groups { kNone, kAlongM, kAlongN, kAlongK };

template <class S, class Sparse_, class Dense_, bool kDenseTransposed_ = false,
          bool kPromote_ = false, Groups kGroups_ = Groups::kNone, Form kForm_ = Form::kPacked>
struct Config : S {
  using Sparse = Sparse_;
  using Dense = Dense_;
  using F = Format<sizeof(Sparse)>;
  static constexpr bool kDenseTransposed = kDenseTransposed_, kPromote = kPromote_;
  static constexpr Groups kGroups = kGroups_;
  static constexpr Form kForm = kForm_;
  static constexpr bool kFp8 = sizeof(Sparse) == 1;

  static constexpr int kDepth = kLineBytes / sizeof(Dense);
  // A consumer's part of S.
  static constexpr int kSlotBytes =
      kForm == Form::kPacked ? F::kBlocksPerStage * F::kBlockBytes : kPanelBytes;
  static constexpr int kDenseBytes = S::kN * kLineBytes;
  static constexpr int kStageBytes = kDenseBytes + kConsumers * kSlotBytes;
  static constexpr int kOutputBytes = kConsumers * kPanelBytes;
  static constexpr int kBarrierBytes = 512;
  static constexpr int kStages = (kSharedLimit - kOutputBytes - kBarrierBytes) / kStageBytes;
  static constexpr int kSharedBytes = kOutputBytes + kStages * kStageBytes + kBarrierBytes;
  static_assert(32 * kStages + 12 <= kBarrierBytes);
};

struct Problem {
  Sp24GemmArgs args;
  Counters* counters;
  int m_blocks, k_steps;
  int m_tiles, n_tiles;  // in whole clusters, and without the half tiles
  int band;              // m tiles that sweep n together, so that they stay in L2
  int steps_per_split;
  uint32_t whole_tiles, tiles;  // of all splits

  const int32_t* ends;
  int groups;
  int group_row_blocks, group_k_blocks;  // from one matrix of the stack to the next
  uint32_t blocks_per_row;               // of a packed S, all groups together
};

struct Maps {
  CUtensorMap dense, out, unpacked;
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
  // Set when the stage is a tile's first.
  __device__ uint32_t assignment(int stage) const { return sparse(C::kStages, 0) + 16 * stage; }
  __device__ uint32_t full(int stage) const { return assignment(C::kStages) + 8 * stage; }
  __device__ uint32_t empty(int stage) const { return full(C::kStages + stage); }
  __device__ uint32_t mail_barrier() const { return empty(C::kStages); }
  __device__ uint32_t mail() const { return mail_barrier() + 8; }
};

template <int kStages>
struct RingCursor {
  int stage = 0;
  uint32_t parity = 0;

  __device__ int previous() const { return (stage == 0 ? kStages : stage) - 1; }

  __device__ void advance() {
    if (++stage == kStages) {
      stage = 0;
      parity ^= 1;
    }
  }
};

}  // namespace sp24::sm90
