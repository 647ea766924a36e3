// The Hopper sparse GEMM for few tokens, whose time is that of reading the weight once.
//
// Such a GEMM has too few tiles to keep enough loads in flight, so the CTAs of a cluster share
// one tile and split its sum. Each streams its run of packed blocks through a ring of stages. Then
// they deal out their parts, eight tokens at a time, and each adds up its share in a fixed order.
#pragma once

#include <cooperative_groups.h>

#include "gemm/launch_sm90.cuh"

namespace sp24::sm90::stream {

constexpr int kBlockBytes = Format<2>::kBlockBytes;
constexpr int kMaxSplits = 8;  // the largest portable cluster

// A CTA computes 64 rows for each warpgroup, times up to kTokens. One more warp feeds them.
template <int kTokens_, int kWarpgroups_, int kStages_>
struct Tile {
  static constexpr int kTokens = kTokens_, kWarpgroups = kWarpgroups_, kStages = kStages_;
  static constexpr int kRows = kWarpgroups * kBlock;
  static constexpr int kConsumerThreads = kWarpgroups * 128, kThreads = kConsumerThreads + 32;

  static constexpr int kDenseBytes = kTokens * kLineBytes;
  static constexpr int kStageBytes = kDenseBytes + kWarpgroups * kBlockBytes;
  static constexpr int kSharedBytes = kStages * (kStageBytes + 16) + 8;
  static_assert(kSharedBytes <= kSharedLimit);
  static constexpr bool kSharesSm = 2 * kSharedBytes < kSharedLimit;

  // A part is one CTA's sums for eight tokens. Those that a CTA is dealt take the stages' place.
  static constexpr int kParts = kTokens / 8, kPartBytes = kConsumerThreads * sizeof(float4);
  static_assert((kParts + kMaxSplits - 1) * kPartBytes <= kStages * kStageBytes);
};

template <class S, class T>
class TileGemm {
 public:
  // `tile_tokens` is the height of the map's box. What lies below it in a stage is never stored.
  __device__ TileGemm(const Sp24GemmArgs& args, const CUtensorMap& dense_map, int tile_tokens,
                      uint8_t* memory)
      : args_(args), dense_map_(dense_map), tile_tokens_(tile_tokens), memory_(memory) {
    const uint32_t tile = blockIdx.x / splits_;
    const uint32_t token_tiles = ceil_div(int(args.n), S::kTokens);
    first_row_ = tile / token_tiles * S::kRows;
    first_token_ = tile % token_tiles * tile_tokens;
    tokens_ = min(tile_tokens, int(args.n) - first_token_);
    first_step_ = rank_ * steps_ / splits_;
    end_step_ = (rank_ + 1) * steps_ / splits_;
  }

  __device__ void run() const {
    if (threadIdx.x == 0) set_up();
    __syncthreads();
    wait_for_previous_kernel();
    let_next_kernel_start();

    if (warp_ == 4 * S::kWarpgroups) {
      if (elect_one_lane()) produce();
      __syncwarp();
      if (splits_ > 1) cluster_sync();
      return;
    }
    Sums sums;
    start_from_bias(sums);
    multiply(sums);
    if (splits_ == 1) {
      for_each_part(sums, [&](int part, float4 values) { store(part, values); });
    } else {
      cluster_sync();  // no CTA reads its stages any more
      deal_out(sums);
      add_up();
    }
  }

 private:
  using Cluster = cooperative_groups::cluster_group;
  using Sums = float[S::kTokens / 2];  // laid out as the tiled GEMM's

  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ int parts() const { return ceil_div(tokens_, 8); }

  // The swizzled operand comes first, for its 1024-byte alignment.
  __device__ uint32_t dense(int stage) const {
    return shared_address(memory_) + stage * S::kDenseBytes;
  }
  __device__ uint32_t sparse(int stage, int warpgroup) const {
    return dense(S::kStages) + (stage * S::kWarpgroups + warpgroup) * kBlockBytes;
  }
  __device__ uint32_t full(int stage) const { return sparse(S::kStages, 0) + 8 * stage; }
  __device__ uint32_t empty(int stage) const { return full(S::kStages + stage); }
  __device__ uint32_t dealt() const { return empty(S::kStages); }
  // This thread's share of a part. Each round of dealing fills a slot for every sender.
  __device__ float4* slot(int index) const {
    return reinterpret_cast<float4*>(memory_) + index * S::kConsumerThreads + threadIdx.x;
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
    barrier_init(dealt(), 1);
    publish_barriers();
  }

  __device__ void produce() const {
    const int stage_bytes = tile_tokens_ * kLineBytes + S::kWarpgroups * kBlockBytes;
    RingCursor<S::kStages> ring;
#pragma unroll 1
    for (int step = first_step_; step < end_step_; ++step, ring.advance()) {
      const uint32_t arrived = full(ring.stage);
      barrier_wait(empty(ring.stage), ring.parity ^ 1);
      barrier_expect_bytes(arrived, stage_bytes);
#pragma unroll
      for (int i = 0; i < S::kWarpgroups; ++i) {
        load_bytes(sparse(ring.stage, i), block(i, step), kBlockBytes, arrived);
      }
      load_box<1>(dense(ring.stage), dense_map_, step * kBlock, first_token_, arrived);
    }
    if (splits_ > 1) {
      const int rounds = (parts() + splits_ - 1 - rank_) / splits_;
      barrier_expect_bytes(dealt(), rounds * splits_ * S::kPartBytes);
    }
  }

  __device__ void start_from_bias(Sums& sums) const {
    float upper = 0.0f, lower = 0.0f;
    if (args_.bias && rank_ == 0) {
      const int row = first_row_ + 16 * warp_ + lane() / 4;
      upper = load_bias(args_.bias, args_.bias_dtype, row, args_.m);
      lower = load_bias(args_.bias, args_.bias_dtype, row + 8, args_.m);
    }
#pragma unroll
    for (int i = 0; i < S::kTokens / 2; ++i) sums[i] = i / 2 % 2 ? lower : upper;
    pin(sums);
  }

  // CTAs that share an SM fill each other's gaps, so each hands a stage back as soon as it can.
  // One that is alone keeps an instruction in flight.
  __device__ void multiply(Sums& sums) const {
    const FragmentOffsets<Format<2>> offsets{warp_ % 4, lane()};
    RingCursor<S::kStages> ring;
    SparseFragment first, second;
    // With a way around the loop, the compiler would wait for each instruction.
    int step = first_step_;
#pragma unroll 1
    do {
      barrier_wait(full(ring.stage), ring.parity);
      issue<0>(sums, first, ring.stage, offsets);
      if constexpr (!S::kSharesSm) {
        wgmma_wait<1>();
        if (step > first_step_) barrier_arrive(empty(ring.previous()));
      }
      issue<1>(sums, second, ring.stage, offsets);
      wgmma_wait<S::kSharesSm ? 0 : 1>();
      if constexpr (S::kSharesSm) barrier_arrive(empty(ring.stage));
      ring.advance();
    } while (++step < end_step_);
    wgmma_wait<0>();
    pin(sums);
  }

  template <int kHalf>
  __device__ void issue(Sums& sums, SparseFragment& fragment, int stage,
                        FragmentOffsets<Format<2>> offsets) const {
    fragment.load(sparse(stage, warp_ / 4), offsets, kHalf);
    const uint64_t operand = swizzled_operand(dense(stage), kPanelBytes, kHalf * kLineBytes / 2);
    wgmma_fence();
    wgmma_sparse<T, T, S::kTokens, kHalf, false>(sums, fragment.values, fragment.metadata, operand,
                                                 true);
    wgmma_commit();
  }

  template <class Visit>
  __device__ void for_each_part(const Sums& sums, Visit visit) const {
#pragma unroll
    for (int part = 0; part < S::kParts; ++part) {
      const float* it = sums + 4 * part;
      if (part < parts()) visit(part, float4{it[0], it[1], it[2], it[3]});
    }
  }

  // A CTA waits for all that is sent to it, so none has left too early.
  __device__ void deal_out(const Sums& sums) const {
    int receiver = 0, index = rank_;
    for_each_part(sums, [&](int, float4 values) {
      send_floats(shared_address(slot(index)), values, dealt(), receiver);
      if (++receiver == splits_) receiver = 0, index += splits_;
    });
  }

  __device__ void add_up() const {
    barrier_wait(dealt(), 0);
#pragma unroll 2
    for (int part = rank_; part < parts(); part += splits_) {
      float4 sum = *slot(part - rank_);
#pragma unroll
      for (int sender = 1; sender < kMaxSplits; ++sender) {
        if (sender < splits_) {
          const float4 it = *slot(part - rank_ + sender);
          sum = {sum.x + it.x, sum.y + it.y, sum.z + it.z, sum.w + it.w};
        }
      }
      store(part, sum);
    }
  }

  // A thread has two tokens of two rows that lie eight apart. Transposed, and traded with its
  // neighbour, they become four adjacent rows of one token, and a quad writes a whole sector.
  __device__ void store(int part, float4 values) const {
    const uint32_t upper = transpose_matrix(round_pair<T>(values.x, values.y));
    const uint32_t lower = transpose_matrix(round_pair<T>(values.z, values.w));
    const bool is_odd = lane() % 2;
    const uint32_t traded = __shfl_xor_sync(0xffffffff, is_odd ? upper : lower, 1);
    const int token = 8 * part + lane() / 4;
    const int row = first_row_ + 16 * warp_ + 8 * is_odd + 2 * (lane() & 2);
    // A line's stride is a multiple of eight, so four rows that start inside it fit whole.
    if (token < tokens_ && row < args_.m) {
      T* target = static_cast<T*>(args_.out) + (first_token_ + token) * args_.out_stride + row;
      *reinterpret_cast<uint2*>(target) = is_odd ? uint2{traded, lower} : uint2{upper, traded};
    }
  }

  const Sp24GemmArgs& args_;
  const CUtensorMap& dense_map_;
  const int tile_tokens_;
  uint8_t* const memory_;
  // A shuffle tells the compiler that the value is uniform.
  const int warp_ = __shfl_sync(0xffffffff, threadIdx.x / 32, 0);
  const int splits_ = Cluster::num_blocks(), rank_ = Cluster::block_rank();
  const int steps_ = ceil_div(int(args_.k), kBlock);
  int first_row_, first_token_, tokens_, first_step_, end_step_;
};

template <class S, class T>
__global__ void __launch_bounds__(S::kThreads, S::kSharesSm ? 2 : 1)
    sp24_gemm_stream_kernel(const __grid_constant__ CUtensorMap dense_map,
                            const __grid_constant__ Sp24GemmArgs args, int tile_tokens) {
  extern __shared__ __align__(1024) uint8_t memory[];
  TileGemm<S, T>(args, dense_map, tile_tokens, memory).run();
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
  const int64_t token_tiles = ceil_div(args.n, S::kTokens);
  const int64_t ctas = ceil_div(args.m, S::kRows) * token_tiles * splits;
  if (ctas > INT_MAX) return "the GEMM is too large";

  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeClusterDimension;
  attributes[0].val.clusterDim = {unsigned(splits), 1, 1};
  attributes[1].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[1].val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {dim3(ctas),      dim3(S::kThreads),
                                     S::kSharedBytes, static_cast<cudaStream_t>(args.queue.stream),
                                     attributes,      2};
  // The tiles share the tokens evenly, as the copy engine is slow to fill rows past the edge.
  const int tile_tokens = ceil_div(args.n, token_tiles);
  CUtensorMap dense_map;
  SP24_TRY(map_matrix(dense_map, args.dense, 2, args.n, args.k, args.dense_stride, tile_tokens));
  return check(cudaLaunchKernelEx(&config, kernel, dense_map, args, tile_tokens));
}

}  // namespace sp24::sm90::stream
