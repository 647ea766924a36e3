// The Hopper sparse GEMM: a persistent, warp-specialised kernel.
//
// One thread feeds a ring of shared-memory stages through the copy engine. Two consumer warpgroups
// move the sparse operand on to registers, multiply with wgmma.sp, and hand over to the epilogue.
// A grouped GEMM differs in its order of tiles, and may take a dense S in place of the packed one.
#pragma once

#include "gemm/epilogue_sm90.cuh"
#include "gemm/producer_sm90.cuh"

namespace sp24::sm90 {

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
      if (tile.steps == 0) return epilogue_.finish();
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
    if (C::kGroups == Groups::kAlongK && tile.is_empty) {
#pragma unroll
      for (float& sum : sums) sum = 0.0f;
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
    const bool is_wgrad =
        C::kGroups == Groups::kNone ? p_.args.is_wgrad : C::kGroups == Groups::kAlongK;
    const int run_steps = is_wgrad ? 8 : 16;
    int done = steps <= run_steps ? steps : run_steps - index_ * (run_steps / 2);
    if (is_wgrad) done = min(steps, run_steps / 2 + 1 - index_ * (run_steps / 2));
    multiply(sums, done);
#pragma unroll 1
    for (; done < steps; done += run_steps) {
      release(ring_.previous());
      const int run = min(steps - done, run_steps);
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
    using Sparse = typename C::Sparse;
    using Dense = typename C::Dense;
    if constexpr (C::kForm == Form::kPacked) {
      fragment.load(shared_.sparse(ring_.stage, index_), offsets_, kHalf);
      const uint64_t dense = dense_operand(2 * kHalf);
      wgmma_fence();
      wgmma_sparse<Sparse, Dense, 2 * kSums, kHalf, C::kDenseTransposed>(
          sums, fragment.values, fragment.metadata, dense, accumulate);
    } else {
      constexpr bool kTransposed = C::kForm == Form::kColumns;
      wgmma_fence();
#pragma unroll
      for (int quarter = 2 * kHalf; quarter < 2 * kHalf + 2; ++quarter) {
        const uint64_t unpacked =
            operand<kTransposed>(shared_.sparse(0, index_), kConsumers * C::kSlotBytes, quarter);
        wgmma_dense<Sparse, Dense, 2 * kSums, kTransposed, C::kDenseTransposed>(
            sums, unpacked, dense_operand(quarter), accumulate || quarter % 2);
      }
    }
    wgmma_commit();
  }

  // From a quarter of the current stage's depth onward.
  template <bool kTransposed>
  __device__ uint64_t operand(uint32_t first_stage, int stage_bytes, int quarter) const {
    constexpr int kQuarterBytes = (kTransposed ? kPanelBytes : kLineBytes) / 4;
    return swizzled_operand(first_stage, kPanelBytes,
                            ring_.stage * stage_bytes + quarter * kQuarterBytes);
  }

  __device__ uint64_t dense_operand(int quarter) const {
    return operand<C::kDenseTransposed>(shared_.dense(0), C::kDenseBytes, quarter);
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
    sp24_gemm_sm90_kernel(const __grid_constant__ Maps maps, const __grid_constant__ Problem p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  // A shuffle tells the compiler that a value is uniform, and stops it from recomputing it.
  const Shared<C> shared{__shfl_sync(0xffffffff, shared_address(memory), 0)};
  const int warp = __shfl_sync(0xffffffff, threadIdx.x / 32, 0), warpgroup = warp / 4;

  if (threadIdx.x == 0) {
    prefetch_map(maps.dense);
    if (p.args.out_dtype != SP24_FP32) prefetch_map(maps.out);
    if (C::kForm != Form::kPacked) prefetch_map(maps.unpacked);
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
    if (warp % 4 == 0) {
      TileOrder<C> order(p);
      if (elect_one_lane()) produce(p, maps, shared, order);
    }
    __syncwarp();
  } else {
    grow_registers<kConsumerRegisters>();
    Consumer<C>(p, maps.out, shared, warpgroup).run();
  }
  // A CTA must outlive the arrivals that its neighbours send to it.
  if constexpr (C::kCluster > 1) cluster_sync();
}

}  // namespace sp24::sm90
