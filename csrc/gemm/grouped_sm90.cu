// The Hopper GEMM's grouped configurations, for mixtures of experts.
#include "gemm/launch_sm90.cuh"

namespace sp24 {
namespace {

using sm90::Form, sm90::Groups;
using Shape = sm90::Shape<256, 2>;

template <class Sparse, class Dense, bool kDenseTransposed, Groups kGroups, Form kForm>
Status launch(const Sp24GroupedGemmArgs& args) {
  using C = sm90::Config<Shape, Sparse, Dense, kDenseTransposed, false, kGroups, kForm>;
  const Sp24GemmArgs& gemm = args.gemm;
  constexpr bool kDividesM = kGroups == Groups::kAlongM;
  const bool is_tall = args.grouping == (kDividesM ? SP24_DENSE_STACKED_ROWS : SP24_STACKED_ROWS);
  const bool is_wide = kGroups != Groups::kAlongK && !is_tall;
  // Those of S.
  const int64_t rows = gemm.m * (is_tall && !kDividesM ? args.groups : 1);
  const int64_t cols = gemm.k * (is_wide && !kDividesM ? args.groups : 1);
  if (std::max(rows, cols) > INT_MAX - Shape::kN) return "the stack is too large";

  sm90::Problem p = sm90::problem_of<C>(gemm);
  p.args.splits = kGroups == Groups::kAlongK ? args.groups : 1;
  p.n_tiles = ceil_div(gemm.n, C::kN);
  p.ends = args.ends;
  p.groups = args.groups;
  p.group_row_blocks = is_tall ? (kDividesM ? gemm.n : gemm.m) / kBlock : 0;
  p.group_k_blocks = is_wide ? gemm.k / kBlock : 0;
  p.blocks_per_row = ceil_div(cols, C::kDepth) * C::F::kBlocksPerStage;

  sm90::Maps maps = {};
  if constexpr (kForm != Form::kPacked) {
    constexpr bool kByRows = kForm == Form::kRows;
    SP24_TRY(sm90::map_matrix(maps.unpacked, gemm.packed, sizeof(Sparse), kByRows ? rows : cols,
                              kByRows ? cols : rows, args.stride, kBlock));
  }
  int multiprocessors = 0;
  SP24_TRY(count_multiprocessors(gemm.queue, multiprocessors));
  // Each group's rows may end in the middle of a tile.
  const int64_t ragged = ceil_div(args.groups, 2);
  const int64_t tiles = kGroups == Groups::kAlongK ? args.groups * p.m_tiles * p.n_tiles
                        : kDividesM                ? (p.m_tiles + ragged) * p.n_tiles
                                                   : p.m_tiles * (p.n_tiles + ragged);
  return sm90::launch<C>(p, tiles, multiprocessors, maps);
}

Form form_of(const Sp24GroupedGemmArgs& args) {
  return !args.stride ? Form::kPacked : args.transposed ? Form::kColumns : Form::kRows;
}

// Packed, or else in the one dense form that such a GEMM meets.
template <class Sparse, class Dense, bool kDenseTransposed, Groups kGroups, Form kDenseForm>
Status launch_either(const Sp24GroupedGemmArgs& args) {
  const Form form = form_of(args);
  if (args.gemm.dense_transposed != kDenseTransposed ||
      (form != Form::kPacked && form != kDenseForm)) {
    return "the grouped GEMM does not take operands in that layout";
  }
  return form == Form::kPacked
             ? launch<Sparse, Dense, kDenseTransposed, kGroups, Form::kPacked>(args)
             : launch<Sparse, Dense, kDenseTransposed, kGroups, kDenseForm>(args);
}

// Forward and dgrad, whose S is the stack.
Status launch_along_n(const Sp24GroupedGemmArgs& args) {
  constexpr Groups kGroups = Groups::kAlongN;
  const Sp24Dtype sparse = args.gemm.sparse_dtype, dense = args.gemm.dense_dtype;
  if (!args.gemm.out_transposed || args.gemm.out_dtype == SP24_FP32) {
    return "groups of rows need a 16-bit, transposed result";
  }
  if (sparse == SP24_E4M3_BY_ROW && dense == SP24_E4M3 && form_of(args) == Form::kPacked) {
    return launch<e4m3_by_row, e4m3, false, kGroups, Form::kPacked>(args);
  }
  if (sparse == SP24_E4M3 && dense == SP24_E4M3) {
    return launch_either<e4m3, e4m3, false, kGroups, Form::kRows>(args);
  }
  if (sparse == SP24_E4M3 && dense == SP24_E5M2) {
    return launch_either<e4m3, e5m2, false, kGroups, Form::kRows>(args);
  }
  if (sparse != dense) return "unsupported dtypes";
  return with_16bit_type(dense, [&](auto type) {
    using T = decltype(type);
    return args.transposed ? launch_either<T, T, false, kGroups, Form::kColumns>(args)
                           : launch_either<T, T, false, kGroups, Form::kRows>(args);
  });
}

// Forward and dgrad, whose S is the packed hidden values or gradients.
Status launch_along_m(const Sp24GroupedGemmArgs& args) {
  constexpr Groups kGroups = Groups::kAlongM;
  constexpr Form kForm = Form::kPacked;
  const Sp24Dtype sparse = args.gemm.sparse_dtype, dense = args.gemm.dense_dtype;
  if (args.gemm.out_transposed || args.gemm.out_dtype == SP24_FP32 || form_of(args) != kForm) {
    return "a dense stack needs packed rows, and a 16-bit result that is not transposed";
  }
  if (dense == SP24_E4M3) {
    if (sparse == SP24_E4M3) return launch<e4m3, e4m3, false, kGroups, kForm>(args);
    if (sparse == SP24_E5M2) return launch<e5m2, e4m3, false, kGroups, kForm>(args);
  }
  if (sparse != dense) return "unsupported dtypes";
  return with_16bit_type(dense, [&](auto type) {
    using T = decltype(type);
    return args.gemm.dense_transposed ? launch<T, T, true, kGroups, kForm>(args)
                                      : launch<T, T, false, kGroups, kForm>(args);
  });
}

// wgrad, whose S is the gradient or the packed input. In 16 bits, a dense operand has a line for
// each token.
Status launch_along_k(const Sp24GroupedGemmArgs& args) {
  constexpr Groups kGroups = Groups::kAlongK;
  const Sp24Dtype sparse = args.gemm.sparse_dtype, dense = args.gemm.dense_dtype;
  if (sparse == SP24_E5M2 && dense == SP24_E4M3) {
    return launch_either<e5m2, e4m3, false, kGroups, Form::kRows>(args);
  }
  if (sparse == SP24_E4M3 && dense == SP24_E5M2 && form_of(args) == Form::kPacked) {
    return launch<e4m3, e5m2, false, kGroups, Form::kPacked>(args);
  }
  if (sparse != dense) return "unsupported dtypes";
  return with_16bit_type(dense, [&](auto type) {
    using T = decltype(type);
    return launch_either<T, T, true, kGroups, Form::kColumns>(args);
  });
}

}  // namespace

Status grouped_gemm_sm90(const Sp24GroupedGemmArgs& args) {
  const bool divides_k = args.grouping == SP24_SUMS;
  const bool divides_m = !divides_k && args.grouping >= SP24_DENSE_STACKED_ROWS;
  const int64_t one = divides_m ? args.gemm.n : args.gemm.m;
  const int64_t other = divides_k ? args.gemm.n : args.gemm.k;
  if (one % kBlock || other % kBlock) return "a group's sides must be multiples of 64";
  if (args.groups < 1 || args.groups * std::max(one, other) > INT_MAX) {
    return "there are no groups, or too many";
  }
  if (args.gemm.bias) return "the grouped GEMM adds no bias";
  return divides_k ? launch_along_k(args) : divides_m ? launch_along_m(args) : launch_along_n(args);
}

}  // namespace sp24
