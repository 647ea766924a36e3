// Choosing two of a group's four entries, for activations and gradients. Neither way has a branch or
// an index, as the activation kernel has few instructions to spare.
#pragma once

#include "common.cuh"

namespace sp24 {

using Group = float[4];

// Both entries of one half, or else one of each.
struct Pick {
  bool both_left, both_right;
  bool first_of_left, last_of_right;

  template <class T>
  __device__ T lower(T a, T b, T c) const {
    return both_right ? c : both_left || first_of_left ? a : b;
  }

  template <class T>
  __device__ T upper(T b, T c, T d) const {
    return both_left ? b : both_right || last_of_right ? d : c;
  }

  __device__ float2 values(const Group& group) const {
    return {lower(group[0], group[1], group[2]), upper(group[1], group[2], group[3])};
  }

  // The group's metadata, as the `place`th nibble of a word.
  __device__ uint32_t nibble(int place) const {
    const uint32_t one = 1u << 4 * place;
    return lower(0u, one, 2 * one) + upper(4 * one, 8 * one, 12 * one);
  }

  __device__ bool keeps(int i) const {
    return lower(i == 0, i == 1, i == 2) || upper(i == 1, i == 2, i == 3);
  }
};

// The two largest magnitudes. Ties go to the earlier entry, and what is not finite ranks first.
__device__ inline Pick pick_top(const Group& group) {
  const auto size = [&](int i) { return __float_as_uint(group[i]) * 2; };  // without the sign
  const uint32_t a = size(0), b = size(1), c = size(2), d = size(3);
  return {min(a, b) >= max(c, d), min(c, d) > max(a, b), a >= b, d > c};
}

// The unbiased two of four of least variance, from one `uniform` number strictly between 0 and 1.
// backends/estimate.py explains it, and rounds alike.
struct Estimate {
  Pick pick;
  float level;

  __device__ Estimate(const Group& group, float uniform) {
    const float a = fabsf(group[0]), b = fabsf(group[1]), c = fabsf(group[2]), d = fabsf(group[3]);
    const float left = a + b, right = c + d;
    const float without_largest = fminf(left + fminf(c, d), right + fminf(a, b));
    level = min_or_nan(0.5f * (left + right), without_largest);
    const float from_left = uniform * level, from_right = (1.0f - uniform) * level;
    const bool hits_left = from_left < left;
    pick = {hits_left && !(from_right < right), !hits_left, from_left < a, from_right < d};
  }

  __device__ float2 values(const Group& group) const {
    const auto raised = [&](float x) { return copysignf(max_or_nan(fabsf(x), level), x); };
    const float2 kept = pick.values(group);
    return {raised(kept.x), raised(kept.y)};
  }
};

}  // namespace sp24
