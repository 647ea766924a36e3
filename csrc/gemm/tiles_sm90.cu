// The Hopper GEMM's configurations, and the choice between them.
#include <iterator>

#include "gemm/launch_sm90.cuh"

namespace sp24 {
namespace {

struct Candidate {
  Status (*launch)(const Sp24GemmArgs&);
  int cluster_m, cluster_n;  // outputs of one cluster
  int ctas;                  // per cluster
  int stage_time;            // relative time of one stage
};

template <class S>
Status launch_shape(const Sp24GemmArgs& args) {
  using sm90::Config, sm90::launch;
  const Sp24Dtype sparse = args.sparse_dtype, dense = args.dense_dtype;
  if (sparse == SP24_E4M3 && dense == SP24_E4M3) return launch<Config<S, e4m3, e4m3>>(args);
  if (sparse == SP24_E4M3 && dense == SP24_E5M2) return launch<Config<S, e4m3, e5m2>>(args);
  if (sparse == SP24_E5M2 && dense == SP24_E4M3) return launch<Config<S, e5m2, e4m3>>(args);
  if (sparse != dense) return "unsupported dtypes";
  return with_16bit_type(dense, [&](auto type) {
    using T = decltype(type);
    return args.dense_transposed ? launch<Config<S, T, T, true>>(args)
                                 : launch<Config<S, T, T>>(args);
  });
}

// A narrow tile, to leave registers for the second set of sums.
Status launch_promoting(const Sp24GemmArgs& args) {
  using sm90::Config, sm90::launch;
  using S = sm90::Shape<128, 2>;
  if (args.sparse_dtype != SP24_E4M3) return "unsupported dtypes";
  return args.dense_dtype == SP24_E4M3 ? launch<Config<S, e4m3, e4m3, false, true>>(args)
                                       : launch<Config<S, e4m3, e5m2, false, true>>(args);
}

template <class S>
constexpr Candidate candidate(int stage_time) {
  return {launch_shape<S>, sm90::kM * S::kCluster, S::kN, S::kCluster, stage_time};
}

// Large tiles move the least data for each FLOP; small ones keep every SM busy on small inputs.
constexpr Candidate kCandidates[] = {
    candidate<sm90::Shape<256, 2>>(100),
    candidate<sm90::Shape<192, 2>>(81),
    candidate<sm90::Shape<128, 2>>(59),
    candidate<sm90::Shape<64, 1>>(42),
};

// Depends on the shape and the device alone, so every rank and every run chooses alike.
const Candidate& fastest(const Sp24GemmArgs& args, int multiprocessors) {
  const auto time = [&](const Candidate& c) {
    const int64_t tiles =
        args.splits * ceil_div(args.m, c.cluster_m) * ceil_div(args.n, c.cluster_n);
    return ceil_div(tiles, std::max(multiprocessors / c.ctas, 1)) * c.stage_time;
  };
  return *std::min_element(std::begin(kCandidates), std::end(kCandidates),
                           [&](const auto& a, const auto& b) { return time(a) < time(b); });
}

}  // namespace

int gemm_sm90_kernel_count() { return std::size(kCandidates); }

Status gemm_sm90(const Sp24GemmArgs& args) {
  if (args.promote) return launch_promoting(args);
  if (args.kernel >= 0) return kCandidates[args.kernel].launch(args);
  int multiprocessors = 0;
  SP24_TRY(check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount,
                                        static_cast<int>(args.queue.device))));
  return fastest(args, multiprocessors).launch(args);
}

}  // namespace sp24
