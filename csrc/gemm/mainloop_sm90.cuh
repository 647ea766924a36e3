// The Hopper sparse GEMM: a persistent, warp-specialised kernel.
//
// One thread feeds a ring of shared-memory stages through the copy engine. Two consumer warpgroups
// move the sparse operand on to registers, multiply with wgmma.sp, and hand over to the epilogue.
#pragma once

#include "gemm/epilogue_sm90.cuh"
#include "gemm/scheduler_sm90.cuh"

namespace sp24::sm90 {

template <class C>
__device__ inline void fill_stage(const Problem& p, const CUtensorMap& dense_map, Shared<C> shared,
                                  const Tile<C>& tile, int step, int stage) {
  const uint32_t full = shared.full(stage), dense = shared.dense(stage);
  barrier_expect_bytes(full, C::kStageBytes - (tile.is_half ? C::kDenseBytes / 2 : 0));

  const int line = C::rank() * ((C::kDenseTransposed ? kBlock : C::kN) / C::kCluster);
  if constexpr (C::kDenseTransposed) {
#pragma unroll
    for (int panel = 0; panel < C::kN / kBlock; ++panel) {
      if (tile.is_half && panel >= C::kN / kBlock / 2) break;
      load_box<C::kCluster>(dense + panel * kPanelBytes + line * kLineBytes, dense_map,
                            tile.first_n + panel * kBlock, step * C::kDepth + line, full);
    }
  } else if (!tile.is_half) {
    load_box<C::kCluster>(dense + line * kLineBytes, dense_map, step * C::kDepth,
                          tile.first_n + line, full);
  } else if (C::rank() == step % 2) {
    load_box<C::kCluster>(dense, dense_map, step * C::kDepth, tile.first_n, full);
  }
#pragma unroll
  for (int consumer = 0; consumer < kConsumers; ++consumer) {
    // Rows past the edge repeat the last block. The store drops their results.
    const int64_t row_block = min(tile.first_block + consumer, p.m_blocks - 1);
    const auto* slot =
        static_cast<const uint8_t*>(p.args.packed) + (row_block * p.k_steps + step) * C::kSlotBytes;
    load_bytes(shared.sparse(stage, consumer), slot, C::kSlotBytes, full);
  }
}

// A tile's index travels to the consumers with its first stage. An empty stage ends their work.
template <class C>
__device__ inline void produce(const Problem& p, const CUtensorMap& dense_map, Shared<C> shared) {
  TileClaims<C> claims(p, shared);
  RingCursor<C::kStages> ring;
  while (true) {
    const uint32_t index = claims.next();
    barrier_wait(shared.empty(ring.stage), ring.parity ^ 1);
    store_word(shared.tile_index(ring.stage), index);
    if (index >= p.tiles) return barrier_arrive(shared.full(ring.stage));
    const Tile<C> tile(p, index);
#pragma unroll 1
    for (int step = tile.first_step; step < tile.end_step; ++step, ring.advance()) {
      barrier_wait(shared.empty(ring.stage), ring.parity ^ 1);
      fill_stage(p, dense_map, shared, tile, step, ring.stage);
    }
  }
}

template <class C>
class Consumer {
 public:
  __device__ Consumer(const Problem& p, const CUtensorMap& out_map, Shared<C> shared, int index)
      : p_(p),
        shared_(shared),
        index_(index),
        epilogue_(p.args, out_map, shared.panel(index), index) {}

  __device__ void run() {
    while (true) {
      barrier_wait(shared_.full(ring_.stage), ring_.parity);
      // A reduction lands in a uniform register, and with it all that follows from the index.
      const uint32_t index =
          __reduce_max_sync(0xffffffff, load_word(shared_.tile_index(ring_.stage)));
      if (index >= p_.tiles) return epilogue_.finish(p_.counters);
      const Tile<C> tile(p_, index);
      const int steps = tile.end_step - tile.first_step;
      Sums<C> sums;
      if (!tile.is_half) {
        add_up<C::kN>(sums, steps);
      } else if constexpr (C::kHasHalves) {
        add_up<C::kN / 2>(sums, steps);
      }
      epilogue_.write(sums, tile.split, (tile.first_block + index_) * kBlock, tile.first_n,
                      tile.is_half ? C::kN / 2 : C::kN);
    }
  }

 private:
  __device__ static int lane() { return threadIdx.x % 32; }

  template <int kWidth>
  __device__ void add_up(Sums<C>& sums, int steps) {
    if constexpr (C::kPromote) {
      multiply_promoting(sums, steps);
    } else if constexpr (C::kFp8) {
      multiply_carrying<kWidth>(sums, steps);
    } else {
      multiply<kWidth>(sums, steps);
    }
  }

  // Each half of a stage has its own fragment, loaded while the other half is being multiplied.
  template <int kWidth>
  __device__ void multiply(Sums<C>& sums, int steps, bool continues = false) {
    SparseFragment first, second;
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring_.advance()) {
      barrier_wait(shared_.full(ring_.stage), ring_.parity);
      issue<0, kWidth>(sums, first, continues || step > 0);
      wgmma_wait<1>();
      if (step > 0) release(previous);
      issue<1, kWidth>(sums, second, true);
      wgmma_wait<1>();
      previous = ring_.stage;
    }
    wgmma_wait<0>();
    release(previous);
    pin(sums);
  }

  // FP8 instructions cut each term off some 14 bits below the running sum, which shrinks a long
  // sum. A second fp32 sum does not fit in registers. So the leading bits are carried to one in
  // bf16, and the exact remainder stays. The consumers take turns at that, to keep the tensor cores
  // fed.
  template <int kWidth>
  __device__ void multiply_carrying(Sums<C>& sums, int steps) {
    // A sparse e5m2 operand is a gradient's estimate, and all of wgrad's terms may agree in sign.
    constexpr bool kIsWgrad = std::is_same_v<typename C::Sparse, e5m2>;
    constexpr int kCarrySteps = kIsWgrad ? 8 : 16;
    uint32_t leading[kWidth / 4] = {};
    int run = steps <= kCarrySteps ? steps : kCarrySteps - index_ * (kCarrySteps / 2);
    if (kIsWgrad) run = min(steps, 5 - 4 * index_);
#pragma unroll 1
    for (int done = 0;;) {
      multiply<kWidth>(sums, run, done > 0);
      if (done > 0) add_pairs<kWidth>(sums, leading, 1.0f);
      if ((done += run) == steps) return;
      run = min(steps - done, kCarrySteps);
      // Carrying half of the next run ahead of time keeps that run's sum around zero.
      const float ahead = 1.0f + __fdividef(0.5f * run, done);
#pragma unroll
      for (int i = 0; i < kWidth / 4; ++i) {
        leading[i] = round_pair<bf16>(ahead * sums[2 * i], ahead * sums[2 * i + 1]);
      }
      add_pairs<kWidth>(sums, leading, -1.0f);
      pin(sums);
    }
  }

  template <int kWidth>
  __device__ static void add_pairs(Sums<C>& sums, const uint32_t* pairs, float sign) {
#pragma unroll
    for (int i = 0; i < kWidth / 4; ++i) {
      const float2 pair = widen_pair<bf16>(pairs[i]);
      sums[2 * i] += sign * pair.x;
      sums[2 * i + 1] += sign * pair.y;
    }
  }

  // The same at every stage, which costs less with a second sum in fp32 and a narrow tile.
  __device__ void multiply_promoting(Sums<C>& sums, int steps) {
#pragma unroll
    for (float& sum : sums) sum = 0.0f;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      Sums<C> stage;
      multiply<C::kN>(stage, 1);
#pragma unroll
      for (int i = 0; i < C::kN / 2; ++i) sums[i] += stage[i];
    }
  }

  template <int kHalf, int kWidth>
  __device__ void issue(Sums<C>& sums, SparseFragment& fragment, bool accumulate) {
    fragment.load(shared_.sparse(ring_.stage, index_), offsets_, kHalf);
    constexpr int kHalfBytes = C::kDenseTransposed ? kPanelBytes / 2 : kLineBytes / 2;
    const uint64_t dense = swizzled_operand(shared_.dense(0), kPanelBytes,
                                            ring_.stage * C::kDenseBytes + kHalf * kHalfBytes);
    wgmma_fence();
    wgmma_sparse<typename C::Sparse, typename C::Dense, kWidth, kHalf, C::kDenseTransposed>(
        sums, fragment.values, fragment.metadata, dense, accumulate);
    wgmma_commit();
  }

  // Every CTA of the cluster may write to this stage, so each must learn that it is free.
  __device__ void release(int stage) {
    static_assert(C::kCluster <= 2);
    // Each lane vouches for its own reads, which only this CTA's copies overwrite.
    barrier_arrive(shared_.empty(stage));
    if (lane() == 0) {
      if constexpr (C::kCluster == 2) barrier_arrive_at(shared_.empty(stage), cluster_rank() ^ 1);
    }
  }

  const Problem& p_;
  const Shared<C> shared_;
  const int index_;
  Epilogue<C> epilogue_;
  const FragmentOffsets<typename C::F> offsets_{int(threadIdx.x / 32 % 4), lane()};
  RingCursor<C::kStages> ring_;
};

template <class C>
__global__ void __launch_bounds__(kThreads, 1)
    sp24_gemm_sm90_kernel(const __grid_constant__ CUtensorMap dense_map,
                          const __grid_constant__ CUtensorMap out_map,
                          const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  // A shuffle tells the compiler that a value is uniform, and stops it from recomputing it.
  const Shared<C> shared{__shfl_sync(0xffffffff, shared_address(memory), 0)};
  const int warp = __shfl_sync(0xffffffff, threadIdx.x / 32, 0), warpgroup = warp / 4;

  if (threadIdx.x == 0) {
    prefetch_map(dense_map);
    if (p.args.out_dtype != SP24_FP32) prefetch_map(out_map);
    for (int stage = 0; stage < C::kStages; ++stage) {
      barrier_init(shared.full(stage), 1);
      barrier_init(shared.empty(stage), 4 * kConsumers * (31 + C::kCluster));
    }
    barrier_init(shared.mail_barrier(), 1);
    publish_barriers();
  }
  __syncthreads();
  if constexpr (C::kCluster > 1) cluster_sync();
  wait_for_previous_kernel();
  let_next_kernel_start();

  if (warpgroup == kConsumers) {
    shrink_registers<kProducerRegisters>();
    if (warp % 4 == 0 && elect_one_lane()) produce(p, dense_map, shared);
    __syncwarp();
  } else {
    grow_registers<kConsumerRegisters>();
    Consumer<C>(p, out_map, shared, warpgroup).run();
  }
  // A CTA must outlive the arrivals that its neighbours send to it.
  if constexpr (C::kCluster > 1) cluster_sync();
}

}  // namespace sp24::sm90
