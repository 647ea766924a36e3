// When the streaming GEMM runs, with which tile, and in how many splits. All of that follows from
// the shape and the number of SMs, so that no result depends on a timing.
#include <cmath>
#include <iterator>
#include <limits>

#include "gemm/stream_sm90.cuh"

namespace sp24 {
namespace {

using sm90::stream::kMaxSplits, sm90::stream::Tile;

constexpr int kAlwaysStreamedTokens = 64;
constexpr int kMostStreamedTokens = 4096;
constexpr int kFewestStepsPerSplit = 2;

constexpr int kMostTilesPerSm = 2;     // with more, the persistent GEMM hides their ends
constexpr float kCachedBytes = 25e6f;  // a larger weight leaves L2 between two waves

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

struct Candidate {
  Status (*launch)(const Sp24GemmArgs&, int splits);
  int tokens, warpgroups;
  bool shares_sm;
};

template <class S>
constexpr Candidate candidate() {
  const auto launch = [](const Sp24GemmArgs& args, int splits) {
    return with_16bit_type(args.dense_dtype, [&](auto type) {
      return sm90::stream::launch<S, decltype(type)>(args, splits);
    });
  };
  return {launch, S::kTokens, S::kWarpgroups, S::kSharesSm};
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
  const float step = std::max(ctas_per_sm * work, waves * kShortestStep);
  const float bytes = float(args.m) * args.k * sm90::stream::kBlockBytes / (kBlock * kBlock);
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
  Plan best = {std::end(kCandidates) - 1, 1, std::numeric_limits<float>::infinity()};
  for (const Candidate& c : kCandidates) {
    // Neither mostly empty, nor so narrow that the weight is read again and again.
    if (c.tokens >= 2 * std::max<int64_t>(args.n, 8)) break;
    if (args.n > c.tokens * c.tokens / 4) continue;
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
  const Sp24Dtype dtype = args.dense_dtype;
  return (dtype == SP24_BF16 || dtype == SP24_FP16) && args.sparse_dtype == dtype &&
         args.out_dtype == dtype && args.out_transposed && !args.dense_transposed;
}

}  // namespace

bool streaming_is_faster(const Sp24GemmArgs& args, int multiprocessors) {
  using namespace nanoseconds;
  if (!is_layer_gemm(args) || args.n > kMostStreamedTokens) return false;
  if (args.n <= kAlwaysStreamedTokens) return true;
  const float tiled = kPerTiledLaunch + kPerTiledUnit * gemm_sm90_time(args, multiprocessors);
  return fastest_plan(args, multiprocessors).nanoseconds < tiled;
}

Status gemm_stream_sm90(const Sp24GemmArgs& args, int multiprocessors) {
  if (!is_layer_gemm(args)) return "that kernel computes only D S^T, in 16 bits, from rows of D";
  if (args.kernel >= SP24_STREAMING_KERNEL) {
    const Plan plan = fastest_plan(args, multiprocessors);
    return plan.candidate->launch(args, plan.splits);
  }
  const uint64_t forced = SP24_STREAMING_KERNEL - 1 - args.kernel;
  if (forced >= std::size(kCandidates) * kMaxSplits) return "there is no such kernel";
  const int64_t splits = std::min<int64_t>(forced % kMaxSplits + 1, ceil_div(args.k, kBlock));
  return kCandidates[forced / kMaxSplits].launch(args, splits);
}

}  // namespace sp24
