// The Hopper GEMM's configurations, and the choice between them.
#include <iterator>

#include "gemm/launch_sm90.cuh"

namespace sp24 {
namespace {

using sm90::Config;

// Past `whole_columns` of whole tiles, half tiles cover the rest of n.
template <class C>
Status launch(const Sp24GemmArgs& args, int multiprocessors, int64_t whole_columns) {
  sm90::Problem p = sm90::problem_of<C>(args);
  p.n_tiles = whole_columns;
  p.steps_per_split = ceil_div(p.k_steps, args.splits);
  if ((args.splits - 1) * p.steps_per_split >= p.k_steps) return "a split of the sum is empty";
  const int64_t halves = std::max<int64_t>(ceil_div(args.n, C::kN / 2) - 2 * whole_columns, 0);
  const int64_t whole_tiles = args.splits * whole_columns * p.m_tiles;
  p.whole_tiles = whole_tiles;
  return sm90::launch<C>(p, whole_tiles + halves * p.m_tiles, multiprocessors);
}

// Times are those of one stage, relative to the largest tile's.
constexpr int kHalfTileTime = 59;

struct Candidate {
  Status (*launch)(const Sp24GemmArgs&, int multiprocessors, int64_t whole_columns);
  int cluster_m, cluster_n;  // outputs of one cluster
  int ctas;                  // per cluster
  bool has_halves;
  int tile_time;
};

template <class S>
Status launch_shape(const Sp24GemmArgs& args, int multiprocessors, int64_t whole_columns) {
  const auto run = [&](auto config) {
    return launch<decltype(config)>(args, multiprocessors, whole_columns);
  };
  const Sp24Dtype sparse = args.sparse_dtype, dense = args.dense_dtype;
  if (sparse == SP24_E4M3_BY_ROW && dense == SP24_E4M3) return run(Config<S, e4m3_by_row, e4m3>{});
  if (sparse == SP24_E4M3 && dense == SP24_E4M3) return run(Config<S, e4m3, e4m3>{});
  if (sparse == SP24_E5M2 && dense == SP24_E4M3) return run(Config<S, e5m2, e4m3>{});
  if (sparse == SP24_E4M3 && dense == SP24_E5M2) return run(Config<S, e4m3, e5m2>{});
  if (sparse != dense) return "unsupported dtypes";
  return with_16bit_type(dense, [&](auto type) {
    using T = decltype(type);
    return args.dense_transposed ? run(Config<S, T, T, true>{}) : run(Config<S, T, T>{});
  });
}

// A narrow tile, to leave registers for the second set of sums.
Status launch_promoting(const Sp24GemmArgs& args, int multiprocessors) {
  using S = sm90::Shape<128, 2>;
  if (args.sparse_dtype != SP24_E4M3) return "unsupported dtypes";
  const auto run = args.dense_dtype == SP24_E4M3 ? launch<Config<S, e4m3, e4m3, false, true>>
                                                 : launch<Config<S, e4m3, e5m2, false, true>>;
  return run(args, multiprocessors, ceil_div(args.n, S::kN));
}

template <class S>
constexpr Candidate candidate(int tile_time) {
  return {launch_shape<S>, sm90::kM * S::kCluster, S::kN, S::kCluster, S::kHasHalves, tile_time};
}

// Large tiles move the least data for each FLOP; small ones keep every SM busy on small inputs.
constexpr Candidate kCandidates[] = {
    candidate<sm90::Shape<256, 2>>(100),
    candidate<sm90::Shape<192, 2>>(81),
    candidate<sm90::Shape<128, 2>>(kHalfTileTime),
    candidate<sm90::Shape<64, 1>>(42),
};

struct Tiling {
  const Candidate* candidate;
  int64_t whole_columns, time;
};

// When the last cluster finishes, if each takes the next tile as soon as it is free.
int64_t finishing_time(int64_t whole, int64_t halves, int clusters, int tile_time) {
  const int64_t late = whole % clusters;
  int64_t early_end = whole / clusters * tile_time, late_end = early_end + tile_time;
  while (halves > 0) {
    const bool is_late = late > 0 && late_end < early_end;
    (is_late ? late_end : early_end) += kHalfTileTime;
    halves -= is_late ? late : clusters - late;
  }
  return late > 0 ? std::max(early_end, late_end) : early_end;
}

Tiling fastest_tiling(const Candidate& c, const Sp24GemmArgs& args, int multiprocessors) {
  const int clusters = multiprocessors / c.ctas;
  const int64_t rows = args.splits * ceil_div(args.m, c.cluster_m);
  const auto with = [&](int64_t columns) {
    const int64_t halves = ceil_div(args.n, c.cluster_n / 2) - 2 * columns;
    return Tiling{&c, columns,
                  finishing_time(rows * columns, rows * halves, clusters, c.tile_time)};
  };
  Tiling best = with(ceil_div(args.n, c.cluster_n));
  if (!c.has_halves || args.splits > 1) return best;
  // Halves may take the columns that a ragged edge leaves, or those of the last, partial wave.
  const int64_t full = args.n / c.cluster_n,
                in_full_waves = rows * full / clusters * clusters / rows;
  for (const int64_t columns : {full, in_full_waves}) {
    // Halves alone are the narrower candidate's tiles, and that has more stages.
    if (const Tiling it = with(columns); columns > 0 && it.time < best.time) best = it;
  }
  return best;
}

Tiling fastest_tiling(const Sp24GemmArgs& args, int multiprocessors) {
  Tiling best = {};
  for (const Candidate& c : kCandidates) {
    if (args.kernel >= 0 && &c != kCandidates + args.kernel) continue;
    const Tiling it = fastest_tiling(c, args, multiprocessors);
    if (!best.candidate || it.time < best.time) best = it;
  }
  return best;
}

}  // namespace

int64_t gemm_sm90_time(const Sp24GemmArgs& args, int multiprocessors) {
  return fastest_tiling(args, multiprocessors).time * ceil_div(args.k, kBlock);
}

int gemm_sm90_kernel_count() { return std::size(kCandidates); }

Status gemm_sm90(const Sp24GemmArgs& args) {
  int multiprocessors = 0;
  SP24_TRY(count_multiprocessors(args.queue, multiprocessors));
  if (args.promote) return launch_promoting(args, multiprocessors);
  const Tiling best = fastest_tiling(args, multiprocessors);
  return best.candidate->launch(args, multiprocessors, best.whole_columns);
}

}  // namespace sp24
