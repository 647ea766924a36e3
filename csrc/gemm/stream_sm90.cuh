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
  static_assert(kStages % 2 == 0, "two sets of registers take turns");
  static constexpr bool kSharesSm = 2 * kSharedBytes < kSharedLimit;

  // A part is one CTA's sums for eight tokens. Those that a CTA is dealt take the stages' place.
  static constexpr int kParts = kTokens / 8, kPartBytes = kConsumerThreads * sizeof(float4);
  static_assert((kParts + kMaxSplits - 1) * kPartBytes <= kStages * kStageBytes);
};

// What the host has divided, as a CTA's start is much of a small GEMM's time.
struct Shares {
  int tokens;         // of a tile: the height of the map's box, below which nothing is stored
  int steps, longer;  // of a split, and how many splits take one more
};

// The grid has a cluster for each tile, with rows along x and tokens along y.
template <class S, class T>
class TileGemm {
 public:
  __device__ TileGemm(const Sp24GemmArgs& args, const CUtensorMap& dense_map, Shares shares,
                      uint8_t* memory)
      : args_(args), dense_map_(dense_map), tile_tokens_(shares.tokens), memory_(memory) {
    first_row_ = __clusterIdx().x * S::kRows;
    first_token_ = blockIdx.y * tile_tokens_;
    tokens_ = min(tile_tokens_, int(args.n) - first_token_);
    first_step_ = rank_ * shares.steps + min(rank_, shares.longer);
    own_steps_ = shares.steps + (rank_ < shares.longer);
  }

  __device__ void run() const {
    if (threadIdx.x == 0) set_up();
    __syncthreads();
    if (warp_ == 4 * S::kWarpgroups) {
      if (elect_one_lane()) produce();
      __syncwarp();
      if (splits_ > 1) cluster_sync();
      return;
    }
    wait_for_previous_kernel();
    let_next_kernel_start();
    Sums sums;
    start_from_bias(sums);
    multiply(sums);
    if (splits_ == 1) {
      store_all(sums);
    } else {
      cluster_sync();  // no CTA reads its stages any more
      deal_out(sums);
      add_up();
    }
  }

 private:
  using Cluster = cooperative_groups::cluster_group;
  using Ring = RingCursor<S::kStages>;
  using Sums = float[S::kTokens / 2];  // laid out as the tiled GEMM's

  // A shuffle tells the compiler that a value is uniform, and stops it from working it out again.
  __device__ static int uniform(int value) { return __shfl_sync(0xffffffff, value, 0); }
  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ int parts() const { return ceil_div(tokens_, 8); }

  // The swizzled operand comes first, for its 1024-byte alignment.
  __device__ uint32_t dense(int stage) const { return base_ + stage * S::kDenseBytes; }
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
  __device__ const uint8_t* first_block(int warpgroup) const {
    const int64_t row_block = min(first_row_ / kBlock + warpgroup, (int(args_.m) - 1) / kBlock);
    const int64_t block = row_block * steps_ + first_step_;
    return static_cast<const uint8_t*>(args_.packed) + block * kBlockBytes;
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

  // Two at a time. No other warp fills a lone one's gaps, so whatever this loop works out adds to a
  // small tile's time.
  template <class Visit>
  __device__ void for_each_step(Visit visit) const {
    Ring ring;
    int left = own_steps_;
    // With a way around the loop, the compiler would wait for each instruction.
#pragma unroll 1
    do {
      visit(ring, false);
      if (left == 1) break;
      ++ring.stage;
      visit(ring, true);
      ring.advance();
    } while (left -= 2);
  }

  __device__ void produce() const {
    const int stage_bytes = tile_tokens_ * kLineBytes + S::kWarpgroups * kBlockBytes;
    const uint8_t* blocks[S::kWarpgroups];
    for (int i = 0; i < S::kWarpgroups; ++i) blocks[i] = first_block(i);
    int column = first_step_ * kBlock;
    wait_for_previous_kernel();
    for_each_step([&](Ring ring, bool) {
      const auto [stage, parity] = ring;
      barrier_wait(empty(stage), parity ^ 1);
      barrier_expect_bytes(full(stage), stage_bytes);
#pragma unroll
      for (int i = 0; i < S::kWarpgroups; ++i) {
        load_bytes(sparse(stage, i), blocks[i], kBlockBytes, full(stage));
        blocks[i] += kBlockBytes;
      }
      load_box<1>(dense(stage), dense_map_, column, first_token_, full(stage));
      column += kBlock;
    });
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

  // One step's instructions run while the next one's operands are read.
  __device__ void multiply(Sums& sums) const {
    const FragmentOffsets<Format<2>> offsets{warp_ % 4, lane()};
    SparseFragment fragments[2][2];
    int previous = -1;
    for_each_step([&](Ring ring, bool is_odd) {
      const auto [stage, parity] = ring;
      auto& [first, second] = fragments[is_odd];
      barrier_wait(full(stage), parity);
      first.load(sparse(stage, warp_ / 4), offsets, 0);
      second.load(sparse(stage, warp_ / 4), offsets, 1);
      wgmma_fence();
      issue<0>(sums, first, stage);
      issue<1>(sums, second, stage);
      wgmma_commit();
      wgmma_wait<1>();
      if (is_odd || previous >= 0) barrier_arrive(empty(previous));
      previous = stage;
    });
    wgmma_wait<0>();
    pin(sums);
  }

  template <int kHalf>
  __device__ void issue(Sums& sums, const SparseFragment& fragment, uint32_t stage) const {
    const uint64_t operand =
        swizzled_operand(dense(0), kPanelBytes, stage * S::kDenseBytes + kHalf * kLineBytes / 2);
    wgmma_sparse<T, T, S::kTokens, kHalf, false>(sums, fragment.values, fragment.metadata, operand,
                                                 true);
  }

  __device__ static float4 part_of(const Sums& sums, int part) {
    const float* it = sums + 4 * part;
    return {it[0], it[1], it[2], it[3]};
  }

  // A CTA waits for all that is sent to it, so none has left too early.
  __device__ void deal_out(const Sums& sums) const {
    int receiver = 0, index = rank_;
#pragma unroll
    for (int part = 0; part < S::kParts; ++part) {
      if (part < parts()) {
        send_floats(shared_address(slot(index)), part_of(sums, part), dealt(), receiver);
      }
      if (++receiver == splits_) receiver = 0, index += splits_;
    }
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
      store(part, as_rows(sum));
    }
  }

  // All the shuffles come first, so that none waits for a store's branch.
  __device__ void store_all(const Sums& sums) const {
    uint2 rows[S::kParts];
#pragma unroll
    for (int part = 0; part < S::kParts; ++part) rows[part] = as_rows(part_of(sums, part));
#pragma unroll
    for (int part = 0; part < S::kParts; ++part) store(part, rows[part]);
  }

  // A thread has two tokens of two rows that lie eight apart. Transposed, and traded with its
  // neighbour, they become four adjacent rows of one token, and a quad writes a whole sector.
  __device__ static uint2 as_rows(float4 values) {
    const uint32_t upper = transpose_matrix(round_pair<T>(values.x, values.y));
    const uint32_t lower = transpose_matrix(round_pair<T>(values.z, values.w));
    const bool is_odd = lane() % 2;
    const uint32_t traded = __shfl_xor_sync(0xffffffff, is_odd ? upper : lower, 1);
    return is_odd ? uint2{traded, lower} : uint2{upper, traded};
  }

  __device__ void store(int part, uint2 rows) const {
    const int token = lane() / 4;
    const int row = first_row_ + 16 * warp_ + 8 * (lane() % 2) + 2 * (lane() & 2);
    // A line's stride is a multiple of eight, so four rows that start inside it fit whole.
    const int64_t line = args_.out_stride / 4;
    uint2* first = static_cast<uint2*>(args_.out) + (first_token_ + token) * line + row / 4;
    const int tokens_left = row < args_.m ? tokens_ - token : 0;
    store_if(8 * part < tokens_left, first + 8 * part * line, rows);
  }

  const Sp24GemmArgs& args_;
  const CUtensorMap& dense_map_;
  const int tile_tokens_;
  uint8_t* const memory_;
  const uint32_t base_ = uniform(shared_address(memory_));
  const int warp_ = uniform(threadIdx.x / 32);
  const int splits_ = Cluster::num_blocks(), rank_ = Cluster::block_rank();
  const int steps_ = ceil_div(int(args_.k), kBlock);
  int first_row_, first_token_, tokens_, first_step_, own_steps_;
};

template <class S, class T>
__global__ void __launch_bounds__(S::kThreads, S::kSharesSm ? 2 : 1)
    sp24_gemm_stream_kernel(const __grid_constant__ CUtensorMap dense_map,
                            const __grid_constant__ Sp24GemmArgs args, Shares shares) {
  extern __shared__ __align__(1024) uint8_t memory[];
  TileGemm<S, T>(args, dense_map, shares, memory).run();
}

// `splits` is at most kMaxSplits, and at most the number of blocks along k.
template <class S, class T>
Status launch(const Sp24GemmArgs& args, int splits) {
  const auto kernel = sp24_gemm_stream_kernel<S, T>;
  static thread_local std::map<CUcontext, bool> configured;
  if (bool& is_configured = configured[current_context()]; !is_configured) {
    SP24_TRY(check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                        S::kSharedBytes)));
    is_configured = true;
  }
  const int token_tiles = ceil_div(args.n, S::kTokens), steps = ceil_div(args.k, kBlock);
  const dim3 grid(ceil_div(args.m, S::kRows) * splits, token_tiles);

  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeClusterDimension;
  attributes[0].val.clusterDim = {unsigned(splits), 1, 1};
  attributes[1].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[1].val.programmaticStreamSerializationAllowed = 1;
  const auto stream = static_cast<cudaStream_t>(args.queue.stream);
  const cudaLaunchConfig_t config = {grid, S::kThreads, S::kSharedBytes, stream, attributes, 2};
  // The tiles share the tokens evenly, as the copy engine is slow to fill rows past the edge.
  const Shares shares = {int(ceil_div(args.n, token_tiles)), steps / splits, steps % splits};
  CUtensorMap dense_map;
  SP24_TRY(map_matrix(dense_map, args.dense, 2, args.n, args.k, args.dense_stride, shares.tokens));
  return check(cudaLaunchKernelEx(&config, kernel, dense_map, args, shares));
}

}  // namespace sp24::sm90::stream
