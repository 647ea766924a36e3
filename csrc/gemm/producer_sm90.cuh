// The thread that feeds the Hopper GEMM's ring of stages through the copy engine.
#pragma once

#include "gemm/scheduler_sm90.cuh"

namespace sp24::sm90 {

template <class C>
__device__ inline void load_dense(const Problem& p, const CUtensorMap& map, uint32_t target,
                                  const Tile& tile, int step, uint32_t full) {
  const int group = C::kGroups == Groups::kAlongM ? tile.split : 0;
  const int n = tile.first_n + group * p.group_row_blocks * kBlock;
  const int k = step * C::kDepth + group * p.group_k_blocks * kBlock;
  const int line = C::rank() * ((C::kDenseTransposed ? kBlock : C::kN) / C::kCluster);
  if constexpr (C::kDenseTransposed) {
#pragma unroll
    for (int panel = 0; panel < C::kN / kBlock; ++panel) {
      if (tile.is_half && panel >= C::kN / kBlock / 2) break;
      load_box<C::kCluster>(target + panel * kPanelBytes + line * kLineBytes, map,
                            n + panel * kBlock, k + line, full);
    }
  } else if (!tile.is_half) {
    load_box<C::kCluster>(target + line * kLineBytes, map, k, n + line, full);
  } else if (C::rank() == step % 2) {
    load_box<C::kCluster>(target, map, k, n, full);
  }
}

// One consumer's 64 rows of S. Rows past the edge repeat the last block, and the store drops their
// results. Terms past the end of a group's k meet zeros in the other operand.
template <class C>
__device__ inline void load_slot(const Problem& p, const CUtensorMap& map, uint32_t target,
                                 int block, int group, int step, uint32_t full) {
  constexpr bool kIsStacked = C::kGroups == Groups::kAlongN;
  const int row_block = min(block, p.m_blocks - 1) + (kIsStacked ? group * p.group_row_blocks : 0);
  const int first_col_block = kIsStacked ? group * p.group_k_blocks : 0;
  if constexpr (C::kForm != Form::kPacked) {
    const int m = row_block * kBlock, k = first_col_block * kBlock + step * C::kDepth;
    C::kForm == Form::kRows ? load_box<1>(target, map, k, m, full)
                            : load_box<1>(target, map, m, k, full);
  } else {
    constexpr int kBytes = C::F::kBlockBytes;
    const uint32_t first = row_block * p.blocks_per_row + first_col_block;
    const auto* source = static_cast<const uint8_t*>(p.args.packed) +
                         uint64_t{first + step * C::F::kBlocksPerStage} * kBytes;
    if (kIsStacked && C::kFp8 && step * C::kDepth + kBlock == p.args.k) {
      // The group has no second block here, and the last group has nothing after it.
      load_bytes(target, source, kBytes, full);
      load_bytes(target + kBytes, source, kBytes, full);
    } else {
      load_bytes(target, source, C::kSlotBytes, full);
    }
  }
}

template <class C>
__device__ inline void fill_stage(const Problem& p, const Maps& maps, Shared<C> shared,
                                  const Tile& tile, int step, int stage) {
  const uint32_t full = shared.full(stage);
  barrier_expect_bytes(full, C::kStageBytes - (tile.is_half ? C::kDenseBytes / 2 : 0));
  load_dense<C>(p, maps.dense, shared.dense(stage), tile, step, full);
#pragma unroll
  for (int consumer = 0; consumer < kConsumers; ++consumer) {
    load_slot<C>(p, maps.unpacked, shared.sparse(stage, consumer), tile.first_block + consumer,
                 tile.split, step, full);
  }
}

// A tile's assignment travels to the consumers with its first stage.
template <class C>
__device__ inline void produce(const Problem& p, const Maps& maps, Shared<C> shared,
                               TileOrder<C>& order) {
  TileClaims<C> claims(p.counters, order.count(), shared);
  RingCursor<C::kStages> ring;
  claims.request();
  for (uint32_t index; (index = claims.next()) < order.count();) {
    const Tile tile = order.at(index);
    barrier_wait(shared.empty(ring.stage), ring.parity ^ 1);
    Assignment::of(tile).store(shared.assignment(ring.stage));
#pragma unroll 1
    for (int step = tile.first_step; step < tile.end_step; ++step, ring.advance()) {
      if (step == tile.end_step - 1) claims.request();
      barrier_wait(shared.empty(ring.stage), ring.parity ^ 1);
      fill_stage(p, maps, shared, tile, step, ring.stage);
    }
  }
  barrier_wait(shared.empty(ring.stage), ring.parity ^ 1);
  Assignment{}.store(shared.assignment(ring.stage));
  barrier_arrive(shared.full(ring.stage));
}

}  // namespace sp24::sm90
