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

// A tile's assignment travels to the consumers with its first stage.
template <class C>
__device__ inline void produce(const Problem& p, const CUtensorMap& dense_map, Shared<C> shared) {
  TileClaims<C> claims(p, shared);
  RingCursor<C::kStages> ring;
  claims.request();
  for (uint32_t index; (index = claims.next()) < p.tiles;) {
    const Tile<C> tile(p, index);
    barrier_wait(shared.empty(ring.stage), ring.parity ^ 1);
    Assignment{tile.end_step - tile.first_step, tile.split, tile.first_block, tile.first_n,
               tile.is_half}
        .store(shared.assignment(ring.stage));
#pragma unroll 1
    for (int step = tile.first_step; step < tile.end_step; ++step, ring.advance()) {
      if (step == tile.end_step - 1) claims.request();
      barrier_wait(shared.empty(ring.stage), ring.parity ^ 1);
      fill_stage(p, dense_map, shared, tile, step, ring.stage);
    }
  }
  barrier_wait(shared.empty(ring.stage), ring.parity ^ 1);
  Assignment{}.store(shared.assignment(ring.stage));
  barrier_arrive(shared.full(ring.stage));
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
      const auto tile = Assignment::load(shared_.assignment(ring_.stage));
      if (tile.steps == 0) return epilogue_.finish(p_.counters);
      if (!tile.is_half) {
        compute<C::kN>(tile);
      } else if constexpr (C::kHasHalves) {
        compute<C::kN / 2>(tile);
      }
    }
  }

 private:
  __device__ static int lane() { return threadIdx.x % 32; }

  template <int kWidth>
  __device__ void compute(const Assignment& tile) {
    float sums[kWidth / 2];
    if constexpr (C::kPromote) {
      multiply_promoting(sums, tile.steps);
    } else if constexpr (C::kFp8) {
      multiply_carrying(sums, tile.steps);
    } else {
      multiply(sums, tile.steps);
    }
    // The epilogue borrows the last stage, and `multiply` gives it back during the next tile.
    has_borrowed_ = true;
    epilogue_.write(sums, tile.split, (tile.first_block + index_) * kBlock, tile.first_n,
                    shared_.dense(ring_.previous()));
  }

  // Each half of a stage has its own fragment, loaded while the other half is being multiplied.
  // The last stage is left to the caller to release.
  template <bool kContinues = false, int kSums>
  __device__ void multiply(float (&sums)[kSums], int steps) {
    SparseFragment first, second;
    const auto multiply_stage = [&](bool is_first) {
      barrier_wait(shared_.full(ring_.stage), ring_.parity);
      issue<0>(sums, first, kContinues || !is_first);
      wgmma_wait<1>();
      if (!is_first) release(ring_.previous());
      issue<1>(sums, second, true);
      wgmma_wait<1>();
      ring_.advance();
    };
    // Outside the loop, the compiler sees that the first stage overwrites the sums. Otherwise it
    // keeps those of both widths alive from tile to tile, and spills.
    const int borrowed = ring_.previous();
    multiply_stage(true);
    int step = 1;
    if constexpr (!kContinues) {
      if (step++ < steps) multiply_stage(false);  // which gives the stores time to drain
      epilogue_.wait_for_borrowed();
      if (has_borrowed_) release(borrowed);
      has_borrowed_ = false;
    }
#pragma unroll 1
    for (; step < steps; ++step) multiply_stage(false);
    wgmma_wait<0>();
    pin(sums);
  }

  // FP8 instructions cut each term off some 14 bits below the running sum, which shrinks a long
  // sum. A second fp32 sum does not fit in registers. So the leading bits are carried to one of 16
  // bits, and the remainder stays. The consumers take turns at that, to keep the tensor cores fed.
  template <int kSums>
  __device__ void multiply_carrying(float (&sums)[kSums], int steps) {
    // A sparse e5m2 operand is a gradient's estimate, and all of wgrad's terms may agree in sign.
    constexpr bool kIsWgrad = std::is_same_v<typename C::Sparse, e5m2>;
    constexpr int kRunSteps = kIsWgrad ? 8 : 16;
    int done = steps <= kRunSteps ? steps : kRunSteps - index_ * (kRunSteps / 2);
    if (kIsWgrad) done = min(steps, kRunSteps / 2 + 1 - index_ * (kRunSteps / 2));
    multiply(sums, done);
#pragma unroll 1
    for (; done < steps; done += kRunSteps) {
      release(ring_.previous());
      const int run = min(steps - done, kRunSteps);
      // Carrying half of the next run ahead of time keeps that run's sum around zero.
      const float ahead = 1.0f + __fdividef(0.5f * run, done);
      uint32_t leading[kSums / 2];
#pragma unroll
      for (int i = 0; i < kSums / 2; ++i) {
        const int low = lower_of_pair(i);
        leading[i] =
            __byte_perm(__float_as_uint(sums[low]), __float_as_uint(sums[low + 2]), 0x7632);
      }
      add_leading(sums, leading, -ahead);
      pin(sums);
      multiply<true>(sums, run);
      add_leading(sums, leading, ahead);
    }
  }

  // A pair shares its column, so no token's rounding depends on another token.
  __device__ static constexpr int lower_of_pair(int pair) { return pair / 2 * 4 + pair % 2; }

  // Volatile, or the compiler keeps the result for the way back, in registers that it lacks.
  __device__ static float widen_low_half(uint32_t pair) {
    float wide;
    asm volatile("shl.b32 %0, %1, 16;" : "=f"(wide) : "r"(pair));
    return wide;
  }

  // The upper half needs no mask: what the lower adds to it is taken off and put back alike.
  template <int kSums>
  __device__ static void add_leading(float (&sums)[kSums], const uint32_t* leading, float factor) {
#pragma unroll
    for (int i = 0; i < kSums / 2; ++i) {
      const int low = lower_of_pair(i);
      sums[low] = fmaf(factor, widen_low_half(leading[i]), sums[low]);
      sums[low + 2] = fmaf(factor, __uint_as_float(leading[i]), sums[low + 2]);
    }
  }

  // The same at every stage, which costs less with a second sum in fp32 and a narrow tile.
  template <int kSums>
  __device__ void multiply_promoting(float (&sums)[kSums], int steps) {
#pragma unroll
    for (float& sum : sums) sum = 0.0f;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      float stage[kSums];
      multiply(stage, 1);
      if (step + 1 < steps) release(ring_.previous());
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums[i] += stage[i];
    }
  }

  template <int kHalf, int kSums>
  __device__ void issue(float (&sums)[kSums], SparseFragment& fragment, bool accumulate) {
    fragment.load(shared_.sparse(ring_.stage, index_), offsets_, kHalf);
    constexpr int kHalfBytes = C::kDenseTransposed ? kPanelBytes / 2 : kLineBytes / 2;
    const uint64_t dense = swizzled_operand(shared_.dense(0), kPanelBytes,
                                            ring_.stage * C::kDenseBytes + kHalf * kHalfBytes);
    wgmma_fence();
    wgmma_sparse<typename C::Sparse, typename C::Dense, 2 * kSums, kHalf, C::kDenseTransposed>(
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
  bool has_borrowed_ = false;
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
