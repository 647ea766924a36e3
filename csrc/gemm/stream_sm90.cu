// When the streaming GEMM runs, with which tile, and in how many splits. All of that follows from
// the shape and the number of SMs, so that no result depends on a timing.
#include <cmath>
#include <iterator>
#include <limits>
#include <utility>

#include "gemm/stream_sm90.cuh"

namespace sp24 {
namespace {

using sm90::stream::kMaxSplits, sm90::stream::Operands, sm90::stream::Tile;

constexpr int kAlwaysStreamedTokens = 64;
constexpr int kMostStreamedTokens = 4096;
constexpr int kFewestStepsPerSplit = 2;

constexpr int kMostTilesPerSm = 2;     // with more, the persistent GEMM hides their ends
constexpr float kCachedBytes = 25e6f;  // a larger weight leaves L2 between two waves
// Clusters whose CTAs could share an SM often do, though others are free. Measured in FP8.
constexpr float kCrowding = 1.3f;

// A fit to an H200's times with cold weights, over layers from 768 x 768 to 4096 x 14336.
namespace nanoseconds {
constexpr float kPerProduct = 0.339f;  // in a step, for each warpgroup and token of the tile
constexpr float kPerLoadedToken = 0.505f, kPerLoadedBlock = 57.8f;
constexpr float kShortestStep = 119.0f;
constexpr float kPerWeightByte = 1 / 4741.0f;
constexpr float kPerLaunch = 661.0f, kPerWave = 289.0f, kPerCta = 3.63f, kToSplit = 479.0f;
constexpr float kPerStoredToken = 4.18f, kPerDealtToken = 8.97f;  // for each warpgroup
constexpr float kPerTiledUnit = 5.263f, kPerTiledLaunch = 2079.0f;
}  // namespace nanoseconds

bool is_fp8(const Sp24GemmArgs& args) { return args.sparse_dtype == SP24_E4M3_BY_ROW; }
bool needs_cast(const Sp24GemmArgs& args) { return is_fp8(args) && args.dense_dtype != SP24_E4M3; }

template <class S>
Status launch(const Sp24GemmArgs& args, int splits) {
  return with_16bit_type(args.out_dtype, [&](auto type) {
    return sm90::stream::launch<S, decltype(type)>(args, splits);
  });
}

struct Candidate {
  using Launch = Status (*)(const Sp24GemmArgs&, int splits);
  Launch launch_16bit, launch_fp8, launch_casting;
  int tokens, warpgroups;
  bool shares_sm;

  // Null if this tile does not take these operands.
  Launch launcher(const Sp24GemmArgs& args) const {
    return needs_cast(args) ? launch_casting : is_fp8(args) ? launch_fp8 : launch_16bit;
  }
};

template <class S>
constexpr Candidate candidate() {
  Candidate c = {launch<S>, nullptr, nullptr, S::kTokens, S::kWarpgroups, S::kSharesSm};
  // Larger tiles have no registers for a second set of sums.
  if constexpr (S::kTokens <= 160 && S::kTokens * S::kWarpgroups <= 256) {
    using InFp8 = Tile<S::kTokens, S::kWarpgroups, S::kStages, Operands::kFp8>;
    static_assert(InFp8::kSharesSm == S::kSharesSm);
    c.launch_fp8 = launch<InFp8>;
  }
  if constexpr (S::kTokens == 8) {
    c.launch_casting = launch<Tile<8, S::kWarpgroups, S::kStages, Operands::kFp8Casting>>;
  }
  return c;
}

// Every CTA reads its tokens from L2, so a taller tile reads less. A lower one fills more SMs.
constexpr Candidate kCandidates[] = {
    candidate<Tile<8, 1, 8>>(),   candidate<Tile<16, 1, 8>>(),   candidate<Tile<32, 1, 8>>(),
    candidate<Tile<32, 2, 8>>(),  candidate<Tile<48, 1, 8>>(),   candidate<Tile<64, 1, 8>>(),
    candidate<Tile<96, 1, 12>>(), candidate<Tile<128, 1, 10>>(), candidate<Tile<128, 2, 8>>(),
    candidate<Tile<128, 3, 6>>(), candidate<Tile<160, 1, 8>>(),  candidate<Tile<160, 2, 6>>(),
    candidate<Tile<160, 3, 6>>(), candidate<Tile<192, 1, 6>>(),  candidate<Tile<192, 2, 6>>(),
};

struct Plan {
  const Candidate* candidate;
  int splits;
  float nanoseconds;
};

// A cluster lies in one GPC, so those of more than two CTAs leave some SMs out.
int usable_sms(int splits, int multiprocessors) {
  return splits > 2 ? multiprocessors * 5 / 6 : multiprocessors;
}

// Where two limits are close, neither is quite reached.
float soft_maximum(float a, float b) { return std::sqrt(std::sqrt(a * a * a * a + b * b * b * b)); }

float predicted_time(const Candidate& c, int splits, int64_t ctas, int sms,
                     const Sp24GemmArgs& args) {
  using namespace nanoseconds;
  const int64_t token_tiles = ceil_div(args.n, c.tokens), tokens = ceil_div(args.n, token_tiles);
  const int64_t ctas_per_sm = ceil_div(ctas, sms);
  const int64_t waves = c.shares_sm ? ceil_div(ctas_per_sm, 2) : ctas_per_sm;

  const float work =
      c.warpgroups * (kPerProduct * c.tokens + kPerLoadedBlock) + kPerLoadedToken * tokens;
  const bool may_crowd = is_fp8(args) && c.shares_sm && splits > 1;
  const float sharers = std::max<float>(ctas_per_sm, may_crowd ? kCrowding : 1);
  const float step = std::max(sharers * work, waves * kShortestStep);
  const float bytes = float(args.m) * args.k * Format<2>::kBlockBytes / (kBlock * kBlock);
  const int64_t reads = bytes > kCachedBytes ? std::min(token_tiles, waves) : 1;
  const float loop =
      soft_maximum(ceil_div(args.k, kBlock * splits) * step, reads * bytes * kPerWeightByte);

  const bool is_split = splits > 1;
  const float ending = c.warpgroups * tokens * (kPerStoredToken + is_split * kPerDealtToken);
  return kPerLaunch + ctas * kPerCta + loop + waves * (kPerWave + ending) + is_split * kToSplit;
}

Plan fastest_plan(const Sp24GemmArgs& args, int multiprocessors) {
  const int most_splits =
      std::clamp<int64_t>(ceil_div(args.k, kBlock) / kFewestStepsPerSplit, 1, kMaxSplits);
  Plan best = {is_fp8(args) ? kCandidates : std::end(kCandidates) - 1, 1,
               std::numeric_limits<float>::infinity()};
  for (const Candidate& c : kCandidates) {
    // Neither mostly empty, nor so narrow that the weight is read again and again.
    if (c.tokens >= 2 * std::max<int64_t>(args.n, 8)) break;
    if (!c.launcher(args) || args.n > c.tokens * c.tokens / 4) continue;
    const int64_t tiles = ceil_div(args.m, kBlock * c.warpgroups) * ceil_div(args.n, c.tokens);
    if (args.n > kAlwaysStreamedTokens && tiles > kMostTilesPerSm * multiprocessors) continue;
    for (int splits = 1; splits <= most_splits; ++splits) {
      const int sms = usable_sms(splits, multiprocessors);
      if (splits > 1 && tiles * splits > sms * (1 + c.shares_sm)) break;  // the GPU is full
      const float time = predicted_time(c, splits, tiles * splits, sms, args);
      if (time < best.nanoseconds) best = {&c, splits, time};
    }
  }
  return best;
}

bool is_layer_gemm(const Sp24GemmArgs& args) {
  const Sp24Dtype dtype = args.out_dtype;
  if ((dtype != SP24_BF16 && dtype != SP24_FP16) || !args.out_transposed) return false;
  if (args.dense_transposed) return false;
  if (!is_fp8(args)) return args.sparse_dtype == dtype && args.dense_dtype == dtype;
  const bool has_few = args.n <= SP24_MOST_CAST_ROWS || args.choices;  // tokens in a tile
  return !needs_cast(args) || (args.dense_dtype == dtype && has_few && args.k % 8 == 0);
}

// The times are those of 16-bit steps. So an FP8 GEMM is planned as one with as many of those.
// Tokens that choose their matrices are as much work as one token with all of those.
Sp24GemmArgs as_planned(Sp24GemmArgs args) {
  if (args.choices) args.m *= std::exchange(args.n, 1);
  if (is_fp8(args)) args.k = ceil_div(args.k, 2 * kBlock) * kBlock;
  return args;
}

}  // namespace

bool streaming_is_faster(const Sp24GemmArgs& args, int multiprocessors) {
  using namespace nanoseconds;
  if (!is_layer_gemm(args) || args.n > kMostStreamedTokens) return false;
  if (args.n <= kAlwaysStreamedTokens) return true;
  const Sp24GemmArgs planned = as_planned(args);
  const float tiled = kPerTiledLaunch + kPerTiledUnit * gemm_sm90_time(planned, multiprocessors);
  return fastest_plan(planned, multiprocessors).nanoseconds < tiled;
}

Status gemm_stream_sm90(const Sp24GemmArgs& args, int multiprocessors) {
  if (!is_layer_gemm(args))
    return "that kernel computes only a packed layer's D S^T, from rows of D";
  const Sp24GemmArgs planned = as_planned(args);
  if (args.kernel >= SP24_STREAMING_KERNEL) {
    const Plan plan = fastest_plan(planned, multiprocessors);
    return plan.candidate->launcher(args)(args, plan.splits);
  }
  const uint64_t forced = SP24_STREAMING_KERNEL - 1 - args.kernel;
  if (forced >= std::size(kCandidates) * kMaxSplits) return "there is no such kernel";
  const int64_t splits = std::min<int64_t>(forced % kMaxSplits + 1, ceil_div(planned.k, kBlock));
  const auto launch_forced = kCandidates[forced / kMaxSplits].launcher(args);
  return launch_forced ? launch_forced(args, splits) : "that tile does not take these operands";
}

}  // namespace sp24
