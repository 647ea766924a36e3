// The Hopper sparse GEMM for few tokens, whose time is that of reading the weight once.
//
// Such a GEMM has too few tiles to keep enough loads in flight, so the CTAs of a cluster share
// one tile and split its sum. Each streams its run of packed blocks through a ring of stages. Then
// they deal out their parts, eight tokens at a time, and each adds up its share in a fixed order.
//
// In FP8 a step is twice as deep, and takes about as many bytes and as long.
#pragma once

#include <cooperative_groups.h>

#include "gemm/launch_sm90.cuh"
#include "gemm/row_scaling.cuh"

namespace sp24::sm90::stream {

constexpr int kMaxSplits = 8;  // the largest portable cluster

// With kFp8Casting the tokens arrive in 16 bits, and each CTA casts those that it multiplies.
enum class Operands { k16Bit, kFp8, kFp8Casting };

// A CTA computes 64 rows for each warpgroup, times up to kTokens. One more warp feeds them.
template <int kTokens_, int kWarpgroups_, int kStages_, Operands kOperands = Operands::k16Bit>
struct Tile {
  static constexpr int kTokens = kTokens_, kWarpgroups = kWarpgroups_, kStages = kStages_;
  static constexpr int kRows = kWarpgroups * kBlock;
  static constexpr int kConsumerThreads = kWarpgroups * 128, kThreads = kConsumerThreads + 32;

  static constexpr bool kFp8 = kOperands != Operands::k16Bit;
  static constexpr bool kCasts = kOperands == Operands::kFp8Casting;
  using F = Format<kFp8 ? 1 : 2>;
  static constexpr int kDepth = F::kBlocksPerStage * kBlock;
  // FP8 instructions cut each term off some 14 bits below the running sum, so the sum starts anew
  // for each run of steps. A cast fills the whole ring, and so has to precede each round of it.
  static constexpr int kRunSteps = kCasts ? kStages : 16;
  static_assert(!kCasts || (kWarpgroups == 1 && kStages * kDepth == 8 * kConsumerThreads));

  static constexpr int kDenseBytes = kTokens * kLineBytes;
  static constexpr int kSlotBytes = F::kBlocksPerStage * F::kBlockBytes;  // a warpgroup's part of S
  static constexpr int kStageBytes = kDenseBytes + kWarpgroups * kSlotBytes;
  static constexpr int kScaleWords = kFp8 * kTokens + kCasts * 4 * SP24_MOST_CAST_ROWS;
  static constexpr int kSharedBytes = kStages * (kStageBytes + 16) + 8 + 4 * kScaleWords;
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

// The grid has a cluster for each tile, with rows along x and tokens along y. The result is of T.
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
    if constexpr (S::kFp8) {
      multiply_and_scale(sums);
    } else {
      Ring ring;
      start_from(load_biases(), sums);
      multiply(sums, ring, own_steps_);
    }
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
  using Element = std::conditional_t<S::kFp8, e4m3, T>;
  using Sums = float[S::kTokens / 2];  // laid out as the tiled GEMM's

  // A shuffle tells the compiler that a value is uniform, and stops it from working it out again.
  __device__ static int uniform(int value) { return __shfl_sync(0xffffffff, value, 0); }
  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ int upper_row() const { return first_row_ + 16 * warp_ + lane() / 4; }
  __device__ int parts() const { return ceil_div(tokens_, 8); }

  // The swizzled operand comes first, for its 1024-byte alignment.
  __device__ uint32_t dense(int stage) const { return base_ + stage * S::kDenseBytes; }
  __device__ uint32_t sparse(int stage, int warpgroup) const {
    return dense(S::kStages) + (stage * S::kWarpgroups + warpgroup) * S::kSlotBytes;
  }
  __device__ uint32_t full(int stage) const { return sparse(S::kStages, 0) + 8 * stage; }
  __device__ uint32_t empty(int stage) const { return full(S::kStages + stage); }
  __device__ uint32_t dealt() const { return empty(S::kStages); }
  __device__ float* token_scales() const {
    return reinterpret_cast<float*>(memory_ + S::kSharedBytes) - S::kScaleWords;
  }
  // This thread's share of a part. Each round of dealing fills a slot for every sender.
  __device__ float4* slot(int index) const {
    return reinterpret_cast<float4*>(memory_) + index * S::kConsumerThreads + threadIdx.x;
  }

  // Where this tile's matrix starts in a stack. The previous kernel may have chosen it.
  __device__ int64_t rows_above() const {
    return args_.choices ? args_.choices[first_token_] * args_.m : 0;
  }

  // Rows past the edge repeat the last block. The store drops their results.
  __device__ const uint8_t* first_block(int warpgroup) const {
    const int64_t row_block = min(first_row_ / kBlock + warpgroup, (int(args_.m) - 1) / kBlock);
    const int64_t slot = row_block * steps_ + first_step_;
    return static_cast<const uint8_t*>(args_.packed) + slot * S::kSlotBytes;
  }

  // Runs while the previous kernel drains.
  __device__ void set_up() const {
    if constexpr (!S::kCasts) prefetch_map(dense_map_);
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
  __device__ static void for_each_step(Ring& ring, int left, Visit visit) {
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
    const int dense_bytes = S::kCasts ? 0 : tile_tokens_ * kLineBytes;
    const int stage_bytes = dense_bytes + S::kWarpgroups * S::kSlotBytes;
    const uint8_t* blocks[S::kWarpgroups];
    for (int i = 0; i < S::kWarpgroups; ++i) blocks[i] = first_block(i);
    int column = first_step_ * S::kDepth;
    Ring cursor;
    wait_for_previous_kernel();
    for (const uint8_t*& first : blocks) first += rows_above() / kBlock * steps_ * S::kSlotBytes;
    for_each_step(cursor, own_steps_, [&](Ring ring, bool) {
      const auto [stage, parity] = ring;
      barrier_wait(empty(stage), parity ^ 1);
      barrier_expect_bytes(full(stage), stage_bytes);
#pragma unroll
      for (int i = 0; i < S::kWarpgroups; ++i) {
        load_bytes(sparse(stage, i), blocks[i], S::kSlotBytes, full(stage));
        blocks[i] += S::kSlotBytes;
      }
      if (!S::kCasts) load_box<1>(dense(stage), dense_map_, column, first_token_, full(stage));
      column += S::kDepth;
    });
    if (splits_ > 1) {
      const int rounds = (parts() + splits_ - 1 - rank_) / splits_;
      barrier_expect_bytes(dealt(), rounds * splits_ * S::kPartBytes);
    }
  }

  // Those of this thread's upper and lower row. Only one split adds them.
  __device__ float2 load_biases() const {
    if (!args_.bias || rank_ != 0) return {};
    return {load_bias(args_.bias, args_.bias_dtype, upper_row(), args_.m),
            load_bias(args_.bias, args_.bias_dtype, upper_row() + 8, args_.m)};
  }

  __device__ static void start_from(float2 rows, Sums& sums) {
#pragma unroll
    for (int i = 0; i < S::kTokens / 2; ++i) sums[i] = i / 2 % 2 ? rows.y : rows.x;
    pin(sums);
  }

  // Each split scales its own part. All that it reads for that is read first.
  __device__ void multiply_and_scale(Sums& sums) const {
    const int last_row = int(args_.m) - 1;
    const float2 biases = load_biases();
    const float* by_row = args_.sparse_scale + rows_above();
    const float2 row_scales = {by_row[min(upper_row(), last_row)],
                               by_row[min(upper_row() + 8, last_row)]};
    S::kCasts ? find_token_scales() : load_token_scales();
    warpgroups_sync<S::kWarpgroups>();

    start_from({}, sums);
    Ring ring;
#pragma unroll 1
    for (int done = 0; done < own_steps_; done += S::kRunSteps) {
      if constexpr (S::kCasts) cast_into_ring(first_step_ + done);
      Sums run;
      start_from({}, run);
      multiply(run, ring, min(own_steps_ - done, S::kRunSteps));
#pragma unroll
      for (int i = 0; i < S::kTokens / 2; ++i) sums[i] += run[i];
    }
#pragma unroll
    for (int i = 0; i < S::kTokens / 2; ++i) {
      const float token_scale = token_scales()[8 * (i / 4) + 2 * (lane() % 4) + i % 2];
      sums[i] = i / 2 % 2 ? fmaf(sums[i] * row_scales.y, token_scale, biases.y)
                          : fmaf(sums[i] * row_scales.x, token_scale, biases.x);
    }
  }

  __device__ void load_token_scales() const {
#pragma unroll 1
    for (int token = threadIdx.x; token < tokens_; token += S::kConsumerThreads) {
      token_scales()[token] = args_.dense_scale[first_token_ + token];
    }
  }

  // A 16-bit token, as vectors of eight values.
  __device__ const uint4* vectors_of(int token) const {
    const int64_t line = args_.dense_stride / 8;
    return static_cast<const uint4*>(args_.dense) + (first_token_ + token) * line;
  }

  // From the whole of each token, while the first weights are on their way.
  __device__ void find_token_scales() const {
    constexpr int kLoads = 8;  // in flight together
    const int vectors = args_.k / 8;
    uint32_t* warp_maxima = reinterpret_cast<uint32_t*>(token_scales() + S::kTokens);
#pragma unroll 1
    for (int token = 0; token < tokens_; ++token) {
      Amax amax;
#pragma unroll 1
      for (int first = 0; first < vectors; first += kLoads * 128) {
        uint4 values[kLoads];
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          values[i] = vectors_of(token)[min(first + 128 * i + int(threadIdx.x), vectors - 1)];
        }
#pragma unroll
        for (int i = 0; i < kLoads; ++i) amax.add(values[i]);
      }
      const uint32_t bits = amax.of_warp();
      if (lane() == 0) warp_maxima[4 * token + warp_] = bits;
    }
    warpgroups_sync<1>();
    if (threadIdx.x < tokens_) {
      const uint32_t* bits = warp_maxima + 4 * threadIdx.x;
      token_scales()[threadIdx.x] = row_scale<T>(max(max(bits[0], bits[1]), max(bits[2], bits[3])));
    }
  }

  // Fills each stage's lines from that step on, under the swizzle that the copy engine would apply.
  __device__ void cast_into_ring(int step) const {
    const int vector = step * (S::kDepth / 8) + threadIdx.x;
    const int stage = threadIdx.x / 16, chunk = threadIdx.x % 16 / 2, half = threadIdx.x % 2;
    uint4 values[SP24_MOST_CAST_ROWS] = {};
#pragma unroll
    for (int token = 0; token < SP24_MOST_CAST_ROWS; ++token) {
      if (token < tokens_ && vector < args_.k / 8) values[token] = vectors_of(token)[vector];
    }
    warpgroups_sync<1>();  // no warp multiplies by the last round's lines any more
#pragma unroll
    for (int token = 0; token < SP24_MOST_CAST_ROWS; ++token) {
      if (token >= tokens_) break;
      uint8_t* line = memory_ + stage * S::kDenseBytes + token * kLineBytes;
      reinterpret_cast<uint2*>(line)[2 * (chunk ^ token) + half] =
          cast_to_e4m3<T>(values[token], token_scales()[token]);
    }
    fence_for_copy_engine();  // the tensor cores read as it does
    warpgroups_sync<1>();
  }

  // One step's instructions run while the next one's operands are read. Only an even number of
  // steps leaves the cursor fit for more.
  __device__ void multiply(Sums& sums, Ring& cursor, int steps) const {
    const FragmentOffsets<typename S::F> offsets{warp_ % 4, lane()};
    SparseFragment fragments[2][2];
    int previous = -1;
    for_each_step(cursor, steps, [&](Ring ring, bool is_odd) {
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
    if constexpr (S::kFp8) barrier_arrive(empty(previous));  // for the next run
  }

  template <int kHalf>
  __device__ void issue(Sums& sums, const SparseFragment& fragment, uint32_t stage) const {
    const uint64_t operand =
        swizzled_operand(dense(0), kPanelBytes, stage * S::kDenseBytes + kHalf * kLineBytes / 2);
    wgmma_sparse<Element, Element, S::kTokens, kHalf, false>(sums, fragment.values,
                                                             fragment.metadata, operand, true);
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
  const int steps_ = ceil_div(int(args_.k), S::kDepth);
  int first_row_, first_token_, tokens_, first_step_, own_steps_;
};

template <class S, class T>
__global__ void __launch_bounds__(S::kThreads, S::kSharesSm ? 2 : 1)
    sp24_gemm_stream_kernel(const __grid_constant__ CUtensorMap dense_map,
                            const __grid_constant__ Sp24GemmArgs args, Shares shares) {
  extern __shared__ __align__(1024) uint8_t memory[];
  TileGemm<S, T>(args, dense_map, shares, memory).run();
}

// `splits` is at most kMaxSplits, and at most the number of steps.
template <class S, class T>
Status launch(const Sp24GemmArgs& args, int splits) {
  const auto kernel = sp24_gemm_stream_kernel<S, T>;
  static thread_local std::map<CUcontext, bool> configured;
  if (bool& is_configured = configured[current_context()]; !is_configured) {
    SP24_TRY(check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                        S::kSharedBytes)));
    is_configured = true;
  }
  const int token_tiles = args.choices ? args.n : ceil_div(args.n, S::kTokens);
  const int steps = ceil_div(args.k, S::kDepth);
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
  CUtensorMap dense_map = {};
  if constexpr (!S::kCasts) {
    SP24_TRY(map_matrix(dense_map, args.dense, kLineBytes / S::kDepth, args.n, args.k,
                        args.dense_stride, shares.tokens));
  }
  return check(cudaLaunchKernelEx(&config, kernel, dense_map, args, shares));
}

}  // namespace sp24::sm90::stream
