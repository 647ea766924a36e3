// Choosing the kept entries of a 4x4 tile. lightning_sp24/backends/selection.py has the same rules
// in torch, and the two agree bit for bit. Ties go to the entry that comes first in row-major
// order.
#pragma once

#include <math_constants.h>

#include <cfloat>

#include "pack/patch.cuh"

namespace sp24 {

// NaN if any entry is NaN.
__device__ inline float amax_of(const Tile& tile) {
  float amax = fabsf(tile[0]);
#pragma unroll
  for (int i = 1; i < 16; ++i) amax = max_or_nan(amax, fabsf(tile[i]));
  return amax;
}

__device__ inline bool is_finite(float value) { return fabsf(value) <= FLT_MAX; }

template <class Predicate>
__device__ inline uint32_t mask_where(const Tile& tile, Predicate predicate) {
  uint32_t mask = 0;
#pragma unroll
  for (int i = 0; i < 16; ++i) mask |= uint32_t{predicate(tile[i])} << i;
  return mask;
}

__device__ inline uint32_t nonzeros(const Tile& tile) {
  return mask_where(tile, [](float value) { return value != 0.0f; });
}

// Of each of the eight nibbles.
__device__ inline bool rows_hold_at_most_two(uint32_t mask) {
  const uint32_t m0 = mask, m1 = mask >> 1, m2 = mask >> 2, m3 = mask >> 3;
  return (((m0 & m1 & (m2 | m3)) | (m2 & m3 & (m0 | m1))) & 0x11111111) == 0;
}

// ---- The best of the 90 patterns with two entries in each row and column ----
//
// A key is an integer score above nine tag bits, one for each entry of the top-left 3x3 corner.
// Adding keys adds the scores and collects the tags, and the corner determines the whole pattern.
// So the largest sum of keys names the best pattern, with ties broken, and no index is tracked.

constexpr int kTagBits = 9;

__device__ constexpr uint32_t corner_tag(int i) {
  return i / 4 < 3 && i % 4 < 3 ? 1u << (8 - (i / 4 * 3 + i % 4)) : 0;
}

__device__ inline uint32_t pattern_from_corner(uint32_t key_sum) {
  const uint32_t corner = __brev(key_sum) >> (32 - kTagBits);
  uint32_t mask = (corner & 0x007) | (corner << 1 & 0x070) | (corner << 2 & 0x700);
  // Every row and column holds an even number of entries, which gives the last of each.
  mask |= ((mask << 1) ^ (mask << 2) ^ (mask << 3)) & 0x888;
  return mask | (((mask << 4) ^ (mask << 8) ^ (mask << 12)) & 0xf000);
}

// The best sums of two rows, by how many entries they put in each column.
struct RowPairSums {
  uint32_t stacked[4][4];  // [a][b], a < b: two in columns a and b
  uint32_t shared[4][4];   // [a][b], a != b: two in column a, none in column b
  uint32_t spread;         // one in each column

  __device__ RowPairSums(const uint32_t* upper, const uint32_t* lower) {
    const auto two = [](const uint32_t* row, int a, int b) {
      return row[min(a, b)] + row[max(a, b)];
    };
    spread = 0;
#pragma unroll
    for (int a = 0; a < 4; ++a) {
#pragma unroll
      for (int b = 0; b < 4; ++b) {
        if (a == b) continue;
        const int c = a != 0 && b != 0 ? 0 : a != 1 && b != 1 ? 1 : 2;
        const int d = 6 - a - b - c;
        shared[a][b] =
            __viaddmax_u32(two(upper, a, c), two(lower, a, d), two(upper, a, d) + two(lower, a, c));
        if (a > b) continue;
        stacked[a][b] = two(upper, a, b) + two(lower, a, b);
        spread = __viaddmax_u32(two(upper, a, b), two(lower, c, d), spread);
      }
    }
  }
};

__device__ inline uint32_t best_pattern(const uint32_t (&keys)[16]) {
  const RowPairSums top(keys, keys + 4), bottom(keys + 8, keys + 12);
  uint32_t best = top.spread + bottom.spread;
#pragma unroll
  for (int a = 0; a < 4; ++a) {
#pragma unroll
    for (int b = 0; b < 4; ++b) {
      if (a == b) continue;
      best = __viaddmax_u32(top.shared[a][b], bottom.shared[b][a], best);
      if (a > b) continue;
      const int c = a != 0 ? 0 : b != 1 ? 1 : 2;
      best = __viaddmax_u32(top.stacked[a][b], bottom.stacked[c][6 - a - b - c], best);
    }
  }
  return pattern_from_corner(best);
}

__device__ inline uint32_t select_optimal(const Tile& tile, float amax) {
  // The non-zeros of a tile that is 2:4 both ways already, as all are during a run.
  uint32_t present = 0;
  if (tile[0] == 0.0f || tile[1] == 0.0f || tile[2] == 0.0f) {
    present = nonzeros(tile);
    if (!rows_hold_at_most_two(present | transpose_tile_mask(present) << 16)) present = 0;
    if (__popc(present) == 8) return present;
  }

  uint32_t keys[16];
  if (is_finite(amax)) {
    // Adding 2^e leaves |x| / 2^(e - 18) in the mantissa. Rounding up keeps non-zeros above zeros.
    const float binade = __uint_as_float(__float_as_uint(amax) & 0x7f800000);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const uint32_t score = __float_as_uint(__fmaf_ru(fabsf(tile[i]), 0x1p-5f, binade));
      keys[i] = (score << kTagBits) + corner_tag(i);
    }
  } else {
#pragma unroll
    for (int i = 0; i < 16; ++i) keys[i] = (!is_finite(tile[i]) << kTagBits) + corner_tag(i);
  }
  // Some tiles with under eight non-zeros are 2:4 both ways, yet fit none of the 90 patterns.
  const uint32_t pattern = best_pattern(keys);
  return present & ~pattern ? present : pattern;
}

// ---- Rules that only rank entries ----

// Distinct, non-zero keys in the order of preference, with 15 - index in the low four bits.
// A widened 16-bit value leaves those bits free; fp32 needs a wider key.
template <class Source, bool kSigned>
struct Ranking {
  using Key = std::conditional_t<sizeof(Source) == 4, unsigned long long, uint32_t>;
  Key keys[16];

  __device__ explicit Ranking(const Tile& tile) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float value = kSigned ? __fadd_rn(tile[i], 0.0f) : fabsf(tile[i]);  // -0 becomes +0
      const uint32_t bits = __float_as_uint(value);
      uint32_t ordered = kSigned && value < 0.0f ? ~bits : bits | 0x80000000;
      if (!is_finite(value)) ordered = 0xffffffff;
      keys[i] = (sizeof(Source) == 4 ? Key{ordered} << 4 : ordered & ~15u) | (15 - i);
    }
  }

  __device__ static uint32_t bit_of(Key key) { return 0x8000u >> (key & 15); }

  // The best one or two entries of a row, among the columns in `open`.
  __device__ uint32_t best_in_row(int row, int count, uint32_t open = 0xf) const {
    Key key[4];
#pragma unroll
    for (int c = 0; c < 4; ++c) key[c] = open >> c & 1 ? keys[4 * row + c] : 0;
    const Key left = max(key[0], key[1]), right = max(key[2], key[3]);
    const Key second = max(min(left, right), max(min(key[0], key[1]), min(key[2], key[3])));
    return bit_of(max(left, right)) | (count == 2 ? bit_of(second) : 0);
  }

  __device__ uint32_t rowwise() const {
    return best_in_row(0, 2) | best_in_row(1, 2) | best_in_row(2, 2) | best_in_row(3, 2);
  }

  __device__ uint32_t causal() const {
    uint32_t mask = 0, once = 0, twice = 0;
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      const uint32_t taken = best_in_row(row, row < 2 ? 1 : 2, ~twice);
      mask |= taken;
      twice |= once & taken >> 4 * row;
      once |= taken >> 4 * row;
    }
    return mask;
  }

  __device__ uint32_t greedy() {
    sort_descending<0, 16>();
    uint32_t mask = 0;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int index = 15 - int(keys[i] & 15);
      const bool fits =
          __popc(mask & 0xfu << (index & 12)) < 2 && __popc(mask & 0x1111u << (index & 3)) < 2;
      mask |= uint32_t{fits} << index;
    }
    return mask;
  }

 private:
  // Batcher's odd-even merge sort: 63 exchanges, all at compile-time positions.
  template <int kFirst, int kCount>
  __device__ void sort_descending() {
    if constexpr (kCount > 1) {
      sort_descending<kFirst, kCount / 2>();
      sort_descending<kFirst + kCount / 2, kCount / 2>();
      merge<kFirst, kCount, 1>();
    }
  }

  template <int kFirst, int kCount, int kStep>
  __device__ void merge() {
    if constexpr (2 * kStep < kCount) {
      merge<kFirst, kCount, 2 * kStep>();
      merge<kFirst + kStep, kCount, 2 * kStep>();
#pragma unroll
      for (int i = kFirst + kStep; i + kStep < kFirst + kCount; i += 2 * kStep) order(i, i + kStep);
    } else {
      order(kFirst, kFirst + kStep);
    }
  }

  __device__ void order(int i, int j) {
    const Key larger = max(keys[i], keys[j]);
    keys[j] = min(keys[i], keys[j]);
    keys[i] = larger;
  }
};

__host__ __device__ constexpr bool ranks_by_sign(Sp24Rule rule) {
  return rule == SP24_ROWWISE_SIGNED || rule == SP24_GREEDY_SIGNED || rule == SP24_CAUSAL;
}

// What lies past the edge of the matrix must rank last.
__device__ constexpr float padding_for(Sp24Rule rule) { return ranks_by_sign(rule) ? -FLT_MAX : 0; }

template <class Source, Sp24Rule kRule>
__device__ inline uint32_t select_entries(const Tile& tile, float amax) {
  if constexpr (kRule == SP24_OPTIMAL) {
    return select_optimal(tile, amax);
  } else {
    Ranking<Source, ranks_by_sign(kRule)> ranking(tile);
    if constexpr (kRule == SP24_CAUSAL) return ranking.causal();
    if constexpr (kRule == SP24_GREEDY_ABS || kRule == SP24_GREEDY_SIGNED) return ranking.greedy();
    return ranking.rowwise();
  }
}

// The mask of tile `t` of this thread's patch: read from `masks`, or chosen and written there.
template <class Source, Sp24Rule kRule>
__device__ inline uint32_t decide_tile(const Tile& tile, int t, float amax, const PatchPosition& at,
                                       uint16_t* masks) {
  if constexpr (kRule == SP24_GIVEN_MASK) {
    return at.has_tile(t) ? masks[at.mask_index + t] : 0;
  } else {
    const uint32_t mask = select_entries<Source, kRule>(tile, amax) & at.inside(t);
    if (at.has_tile(t)) masks[at.mask_index + t] = mask;
    return mask;
  }
}

// Zeroes the pruned entries, and keeps an overflow visible: a tile that
// would lose all of its non-finite entries keeps NaNs instead.
__device__ inline void clean_tile(Tile& tile, uint32_t mask, float amax) {
  if (!is_finite(amax) && !(mask & mask_where(tile, [](float x) { return !is_finite(x); }))) {
#pragma unroll
    for (int i = 0; i < 16; ++i) tile[i] = CUDART_NAN_F;
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) tile[i] = mask >> i & 1 ? tile[i] : 0.0f;
}

// Calls `body` with `rule` as a compile-time constant.
template <Sp24Rule kLast, class Body>
Status with_rule(Sp24Rule rule, Body body) {
  if (rule == kLast) return body(std::integral_constant<Sp24Rule, kLast>{});
  if constexpr (kLast > SP24_GIVEN_MASK) return with_rule<Sp24Rule(kLast - 1)>(rule, body);
  return "the selection rule is not available for this dtype";
}

}  // namespace sp24
