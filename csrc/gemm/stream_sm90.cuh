// The Hopper sparse GEMM for few tokens, whose time is that of reading the weight once.
//
// Such a GEMM has too few tiles to keep enough loads in flight, so the CTAs of a cluster share
// one tile and split its sum. Each streams its run of packed blocks through a ring of stages, and
// then they add up their parts in a fixed order through distributed shared memory.
#pragma once

#include <cooperative_groups.h>

#include "gemm/launch_sm90.cuh"

namespace sp24::sm90::stream {

constexpr int kBlockBytes = Format<2>::kBlockBytes;
constexpr int kMaxSplits = 8;  // the largest portable cluster

// A CTA computes 64 rows for each warpgroup, times kTokens. One more warp feeds them.
template <int kTokens_, int kWarpgroups_, int kStages_>
struct Tile {
  static constexpr int kTokens = kTokens_, kWarpgroups = kWarpgroups_, kStages = kStages_;
  static constexpr int kRows = kWarpgroups * kBlock;
  static constexpr int kConsumerThreads = kWarpgroups * 128, kThreads = kConsumerThreads + 32;

  static constexpr int kDenseBytes = kTokens * kLineBytes;
  static constexpr int kStageBytes = kDenseBytes + kWarpgroups * kBlockBytes;
  static constexpr int kSharedBytes = kStages * (kStageBytes + 16);
  // The partial sums, a line for each token, take the stages' place. The padding spreads the banks.
  static constexpr int kLineFloats = kRows + 4;
  static_assert(kTokens * kLineFloats * sizeof(float) <= kStages * kStageBytes);
  static_assert(kSharedBytes <= kSharedLimit);
};

template <class S, class T>
class TileGemm {
 public:
  __device__ TileGemm(const Sp24GemmArgs& args, const CUtensorMap& dense_map, uint8_t* memory)
      : args_(args), dense_map_(dense_map), memory_(memory) {
    const uint32_t tile = blockIdx.x / splits_;
    const uint32_t token_tiles = ceil_div(int(args.n), S::kTokens);
    first_row_ = tile / token_tiles * S::kRows;
    first_token_ = tile % token_tiles * S::kTokens;
    first_step_ = rank_ * steps_ / splits_;
    end_step_ = (rank_ + 1) * steps_ / splits_;
  }

  __device__ void run() const {
    // A shuffle tells the compiler that the value is uniform.
    const int warp = __shfl_sync(0xffffffff, threadIdx.x / 32, 0);
    const bool is_consumer = warp < 4 * S::kWarpgroups;
    if (threadIdx.x == 0) set_up();
    __syncthreads();
    wait_for_previous_kernel();
    let_next_kernel_start();

    if (is_consumer) {
      Sums sums;
      start_from_bias(sums, warp);
      multiply(sums, warp);
      consumer_sync();  // the stages become partial sums
      publish(sums, warp);
    } else {
      if (elect_one_lane()) produce();
      __syncwarp();
    }
    splits_ > 1 ? Cluster::sync() : __syncthreads();
    if (is_consumer) add_up();
    if (splits_ > 1) cluster_sync();  // a CTA must outlive its neighbours' reads
  }

 private:
  using Cluster = cooperative_groups::cluster_group;
  using Sums = float[S::kTokens / 2];          // laid out as the tiled GEMM's
  static constexpr int kQuads = S::kRows / 4;  // a thread adds up four neighbouring rows

  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ static void consumer_sync() {
    asm volatile("bar.sync 1, %0;" ::"n"(S::kConsumerThreads) : "memory");
  }

  // The swizzled operand comes first, for its 1024-byte alignment.
  __device__ uint32_t dense(int stage) const {
    return shared_address(memory_) + stage * S::kDenseBytes;
  }
  __device__ uint32_t sparse(int stage, int warpgroup) const {
    return dense(S::kStages) + (stage * S::kWarpgroups + warpgroup) * kBlockBytes;
  }
  __device__ uint32_t full(int stage) const { return sparse(S::kStages, 0) + 8 * stage; }
  __device__ uint32_t empty(int stage) const { return full(S::kStages + stage); }
  __device__ float* partial_sums(int token) const {
    return reinterpret_cast<float*>(memory_) + token * S::kLineFloats;
  }

  // Rows past the edge repeat the last block. The store drops their results.
  __device__ const uint8_t* block(int warpgroup, int step) const {
    const int64_t row_block = min(first_row_ / kBlock + warpgroup, (int(args_.m) - 1) / kBlock);
    return static_cast<const uint8_t*>(args_.packed) + (row_block * steps_ + step) * kBlockBytes;
  }

  // Runs while the previous kernel drains.
  __device__ void set_up() const {
    prefetch_map(dense_map_);
    for (int stage = 0; stage < S::kStages; ++stage) {
      barrier_init(full(stage), 1);
      barrier_init(empty(stage), S::kConsumerThreads);
    }
    publish_barriers();
  }

  __device__ void produce() const {
    RingCursor<S::kStages> ring;
#pragma unroll 1
    for (int step = first_step_; step < end_step_; ++step, ring.advance()) {
      const uint32_t arrived = full(ring.stage);
      barrier_wait(empty(ring.stage), ring.parity ^ 1);
      barrier_expect_bytes(arrived, S::kStageBytes);
#pragma unroll
      for (int i = 0; i < S::kWarpgroups; ++i) {
        load_bytes(sparse(ring.stage, i), block(i, step), kBlockBytes, arrived);
      }
      load_box<1>(dense(ring.stage), dense_map_, step * kBlock, first_token_, arrived);
    }
  }

  __device__ void start_from_bias(Sums& sums, int warp) const {
    float upper = 0.0f, lower = 0.0f;
    if (args_.bias && rank_ == 0) {
      const int row = first_row_ + 16 * warp + lane() / 4;
      upper = load_bias(args_.bias, args_.bias_dtype, row, args_.m);
      lower = load_bias(args_.bias, args_.bias_dtype, row + 8, args_.m);
    }
#pragma unroll
    for (int i = 0; i < S::kTokens / 2; ++i) sums[i] = i / 2 % 2 ? lower : upper;
    pin(sums);
  }

  // The tensor cores have time to spare, so a stage is finished and handed back at once.
  __device__ void multiply(Sums& sums, int warp) const {
    const FragmentOffsets<Format<2>> offsets{warp % 4, lane()};
    RingCursor<S::kStages> ring;
#pragma unroll 1
    for (int step = first_step_; step < end_step_; ++step, ring.advance()) {
      barrier_wait(full(ring.stage), ring.parity);
      issue<0>(sums, sparse(ring.stage, warp / 4), dense(ring.stage), offsets);
      // Beside so many sums, the registers of two CTAs leave room for one fragment only.
      if constexpr (S::kTokens > 64) wgmma_wait<0>();
      issue<1>(sums, sparse(ring.stage, warp / 4), dense(ring.stage), offsets);
      wgmma_wait<0>();
      barrier_arrive(empty(ring.stage));
    }
    pin(sums);
  }

  template <int kHalf>
  __device__ static void issue(Sums& sums, uint32_t block, uint32_t tokens,
                               FragmentOffsets<Format<2>> offsets) {
    SparseFragment fragment;
    fragment.load(block, offsets, kHalf);
    const uint64_t operand = swizzled_operand(tokens, kPanelBytes, kHalf * kLineBytes / 2);
    wgmma_fence();
    wgmma_sparse<T, T, S::kTokens, kHalf, false>(sums, fragment.values, fragment.metadata, operand,
                                                 true);
    wgmma_commit();
  }

  __device__ void publish(const Sums& sums, int warp) const {
#pragma unroll
    for (int i = 0; i < S::kTokens / 2; ++i) {
      const int token = 8 * (i / 4) + 2 * (lane() % 4) + i % 2;
      partial_sums(token)[16 * warp + lane() / 4 + 8 * (i / 2 % 2)] = sums[i];
    }
  }

  // The CTAs take turns, kTurn tokens at a time.
  __device__ void add_up() const {
    constexpr int kTurn = S::kConsumerThreads / kQuads;
    const int tokens = min(S::kTokens, int(args_.n) - first_token_);
    const int quad = threadIdx.x % kQuads, row = first_row_ + 4 * quad;
    // A line's stride is a multiple of eight, so four rows that start inside it fit whole.
    if (row >= args_.m) return;
    for (int token = rank_ * kTurn + threadIdx.x / kQuads; token < tokens;
         token += splits_ * kTurn) {
      auto* own = reinterpret_cast<float4*>(partial_sums(token)) + quad;
      float4 parts[kMaxSplits] = {}, sum = {};
#pragma unroll
      for (int rank = 0; rank < kMaxSplits; ++rank) {
        if (rank < splits_)
          parts[rank] = *(splits_ > 1 ? Cluster::map_shared_rank(own, rank) : own);
      }
#pragma unroll
      for (const float4& part : parts) {
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
      T* target = static_cast<T*>(args_.out) + (first_token_ + token) * args_.out_stride + row;
      *reinterpret_cast<uint2*>(target) = {round_pair<T>(sum.x, sum.y),
                                           round_pair<T>(sum.z, sum.w)};
    }
  }

  const Sp24GemmArgs& args_;
  const CUtensorMap& dense_map_;
  uint8_t* const memory_;
  const int splits_ = Cluster::num_blocks(), rank_ = Cluster::block_rank();
  const int steps_ = ceil_div(int(args_.k), kBlock);
  int first_row_, first_token_, first_step_, end_step_;
};

template <class S, class T>
__global__ void __launch_bounds__(S::kThreads, 2)
    sp24_gemm_stream_kernel(const __grid_constant__ CUtensorMap dense_map,
                            const __grid_constant__ Sp24GemmArgs args) {
  extern __shared__ __align__(1024) uint8_t memory[];
  TileGemm<S, T>(args, dense_map, memory).run();
}

template <class S>
int64_t tile_count(const Sp24GemmArgs& args) {
  return ceil_div(args.m, S::kRows) * ceil_div(args.n, S::kTokens);
}

// `splits` is at most kMaxSplits, and at most the number of blocks along k.
template <class S, class T>
Status launch(const Sp24GemmArgs& args, int splits) {
  const auto kernel = sp24_gemm_stream_kernel<S, T>;
  static std::atomic<bool> configured[kMaxDevices];
  if (args.queue.device >= kMaxDevices) return "the device index is too large";
  if (!configured[args.queue.device]) {
    SP24_TRY(check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                        S::kSharedBytes)));
    configured[args.queue.device] = true;
  }
  const int64_t ctas = tile_count<S>(args) * splits;
  if (ctas > INT_MAX) return "the GEMM is too large";

  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeClusterDimension;
  attributes[0].val.clusterDim = {unsigned(splits), 1, 1};
  attributes[1].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[1].val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {dim3(ctas),      dim3(S::kThreads),
                                     S::kSharedBytes, static_cast<cudaStream_t>(args.queue.stream),
                                     attributes,      2};
  CUtensorMap dense_map;
  SP24_TRY(map_matrix(dense_map, args.dense, 2, args.n, args.k, args.dense_stride, S::kTokens));
  return check(cudaLaunchKernelEx(&config, kernel, dense_map, args));
}

}  // namespace sp24::sm90::stream
