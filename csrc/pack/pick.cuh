// Choosing two of a group's four entries, for activations and gradients.
//
// The activation kernel is bound by its instructions. So these work on the two tiles of a patch at
// once, in the halves of a word, and have masks where other code would have branches.
#pragma once

#include "pack/patch.cuh"

namespace sp24 {

// Entry i of a patch's left tile, and of its right one. Values that are scaled for FP8 fit in fp16.
template <class Out>
using Twin = std::conditional_t<std::is_same_v<Out, bf16>, __nv_bfloat162, __half2>;

template <class To, class From>
__device__ inline To as(From value) {
  return reinterpret_cast<const To&>(value);
}

template <class Out>
__device__ inline void make_twins(const Patch& patch, float multiplier, Twin<Out> (&twins)[16]) {
  using Half = decltype(Twin<Out>::x);
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    twins[i] = as<Twin<Out>>(round_pair<Half>(patch[0][i] * multiplier, patch[1][i] * multiplier));
  }
}

// A function of three bits, as one instruction. Left to itself, the compiler takes two or three.
template <class Function>
__device__ inline uint32_t bitwise(uint32_t a, uint32_t b, uint32_t c, Function) {
  asm("lop3.b32 %0, %0, %1, %2, %3;"
      : "+r"(a)
      : "r"(b), "r"(c), "n"(Function{}(0xf0, 0xcc, 0xaa) & 0xff));
  return a;
}

template <class T>
__device__ inline T select(uint32_t mask, T set, T clear) {
  return as<T>(
      bitwise(mask, as<uint32_t>(set), as<uint32_t>(clear),
              [](int mask, int set, int clear) { return (mask & set) | (~mask & clear); }));
}

// Of a group a, b, c, d: both entries of one side, or else one of each.
template <class T>
struct Pick {
  uint32_t both_left, both_right, keeps_a, keeps_d;
  T lower, upper;

  __device__ Pick(T a, T b, T c, T d, uint32_t both_left, uint32_t both_right, uint32_t a_wins,
                  uint32_t d_wins)
      : both_left(both_left),
        both_right(both_right),
        keeps_a(keeps_end(both_left, a_wins, both_right)),
        keeps_d(keeps_end(both_right, d_wins, both_left)),
        lower(select(both_right, c, select(keeps_a, a, b))),
        upper(select(both_left, b, select(keeps_d, d, c))) {}

  __device__ uint32_t keeps(int i) const {
    if (i == 1) return both_left | ~(both_right | keeps_a);
    if (i == 2) return both_right | ~(both_left | keeps_d);
    return i == 0 ? keeps_a : keeps_d;
  }

  // Sets each group's metadata, as the `place`th nibble of its half of `metadata`.
  __device__ void describe(uint32_t& metadata, int place) const {
    const uint32_t of_lower =
        bitwise(0x55555555, both_right, keeps_a,
                [](int low, int right, int a) { return (low & ~right & ~a) | (~low & right); });
    const uint32_t of_upper = bitwise(0x55555555, both_left, keeps_d, [](int low, int left, int d) {
      return (low & (left | d)) | (~low & ~left);
    });
    metadata = select(0x000f000f << 4 * place, select(0x33333333, of_lower, of_upper), metadata);
  }

  // The two kept values of tile `t`, as they are stored.
  template <class Out>
  __device__ uint32_t stored(int t) const {
    const uint32_t pair =
        __byte_perm(as<uint32_t>(lower), as<uint32_t>(upper), t ? 0x7632 : 0x5410);
    if constexpr (sizeof(Out) == 2) return pair;
    constexpr auto kKind = std::is_same_v<Out, e4m3> ? __NV_E4M3 : __NV_E5M2;
    return __nv_cvt_halfraw2_to_fp8x2(as<__half2_raw>(pair), __NV_SATFINITE, kKind);
  }

  __device__ static uint32_t keeps_end(uint32_t own_side, uint32_t wins, uint32_t other_side) {
    return bitwise(own_side, wins, other_side,
                   [](int own, int wins, int other) { return (own | wins) & ~other; });
  }
};

// The two largest magnitudes. Ties go to the earlier entry, and a NaN is never lost.
template <class T>
__device__ inline Pick<T> pick_top(T a, T b, T c, T d) {
  const T infinity = as<T>(std::is_same_v<T, __half2> ? 0x7c007c00 : 0x7f807f80);
  const auto size = [&](T x) { return __hmin2(__habs2(x), infinity); };
  const T p = size(a), q = size(b), r = size(c), s = size(d);
  return {a,
          b,
          c,
          d,
          __hge2_mask(__hmin2(p, q), __hmax2(r, s)),
          __hgt2_mask(__hmin2(r, s), __hmax2(p, q)),
          __hge2_mask(p, q),
          __hgt2_mask(s, r)};
}

// The unbiased two of four of least variance. Each half of `dice` gives one random number.
// backends/estimate.py explains it, and rounds alike.
template <class T>
__device__ inline Pick<T> pick_estimate(T a, T b, T c, T d, uint32_t dice) {
  constexpr uint32_t kOne = std::is_same_v<T, __half2> ? 0x3c003c00 : 0x3f803f80;
  constexpr uint32_t kUnit = std::is_same_v<T, __half2> ? 0x04000400 : 0x00800080;  // an exponent's
  const T one = as<T>(kOne), half = as<T>(kOne - kUnit), below_one = as<T>(kOne - 0x00010001);
  const T uniform = __hsub2_rn(as<T>(kOne | (dice & (kUnit - 0x00010001))), below_one);

  const T p = __habs2(a), q = __habs2(b), r = __habs2(c), s = __habs2(d);
  const T left = __hadd2_rn(p, q), right = __hadd2_rn(r, s);
  const T without_largest =
      __hmin2(__hadd2_rn(left, __hmin2(r, s)), __hadd2_rn(right, __hmin2(p, q)));
  const T level =
      __hmin2_nan(__hadd2_rn(__hmul2_rn(left, half), __hmul2_rn(right, half)), without_largest);
  const T from_left = __hmul2_rn(uniform, level);
  const T from_right = __hmul2_rn(__hsub2_rn(one, uniform), level);

  const uint32_t hits_left = __hlt2_mask(from_left, left);
  Pick<T> pick(a, b, c, d, hits_left & ~__hlt2_mask(from_right, right), ~hits_left,
               __hlt2_mask(from_left, p), __hlt2_mask(from_right, s));
  pick.lower = select(0x80008000, pick.lower, __hmax2_nan(__habs2(pick.lower), level));
  pick.upper = select(0x80008000, pick.upper, __hmax2_nan(__habs2(pick.upper), level));
  return pick;
}

}  // namespace sp24
