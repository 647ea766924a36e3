// The Hopper GEMM's configurations, and the choice between them.
#include <iterator>

#include "launch_sm90.cuh"

namespace sp24 {
namespace {

struct Candidate {
  Status (*launch)(const Sp24GemmArgs&);
  int cluster_m, cluster_n;  // outputs of one cluster
  int ctas;                  // per cluster
  int stage_time;            // relative time of one 64-deep step
};

template <class C>
constexpr Candidate candidate(int stage_time) {
  const auto launch = [](const Sp24GemmArgs& args) {
    return with_16bit_type(args.dtype, [&](auto type) {
      using T = decltype(type);
      return args.dense_transposed ? sm90::launch<T, C, true>(args)
                                   : sm90::launch<T, C, false>(args);
    });
  };
  return {launch, C::kM * C::kClusterM, C::kN * C::kClusterN, C::kCluster, stage_time};
}

// Large tiles move the least data for each product; small ones keep every SM busy on small inputs.
constexpr Candidate kCandidates[] = {
    candidate<sm90::Config<1, 256, 2, 1, 1>>(100),
    candidate<sm90::Config<1, 128, 1, 1, 2>>(65),
    candidate<sm90::Config<1, 64, 1, 1, 1>>(45),
};

// Depends on the shape and the device alone, so every rank and every run chooses alike.
const Candidate& fastest(const Sp24GemmArgs& args, int multiprocessors) {
  const auto time = [&](const Candidate& c) {
    const int64_t tiles = ceil_div(args.m, c.cluster_m) * ceil_div(args.n, c.cluster_n);
    return ceil_div(tiles, std::max(multiprocessors / c.ctas, 1)) * c.stage_time;
  };
  return *std::min_element(std::begin(kCandidates), std::end(kCandidates),
                           [&](const auto& a, const auto& b) { return time(a) < time(b); });
}

}  // namespace

int gemm_sm90_kernel_count() { return std::size(kCandidates); }

Status gemm_sm90(const Sp24GemmArgs& args) {
  if (args.kernel >= 0) return kCandidates[args.kernel].launch(args);
  int multiprocessors = 0;
  SP24_TRY(check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount,
                                        static_cast<int>(args.queue.device))));
  return fastest(args, multiprocessors).launch(args);
}

}  // namespace sp24
