// The order of the Hopper GEMM's tiles, and which cluster gets which.
//
// A cluster claims its next tile when it is ready for it. So one that starts late, because another
// kernel held its SMs, holds nobody up. No value depends on who computes it.
#pragma once

#include "gemm/layout_sm90.cuh"

namespace sp24::sm90 {

// A CTA's part of a cluster's tile. Tiles of half the width come last, to even out the last wave.
template <class C>
struct Tile {
  int first_block, first_n;
  int split, first_step, end_step;
  bool is_half;

  __device__ Tile(const Problem& p, uint32_t index) {
    is_half = C::kHasHalves && index >= p.whole_tiles;
    int m_tile;
    if (is_half) {
      const uint32_t columns = (p.tiles - p.whole_tiles) / p.m_tiles;
      index -= p.whole_tiles;
      split = 0;
      m_tile = p.m_tiles - 1 - index / columns;  // the last band is still in L2
      first_n = p.n_tiles * C::kN + index % columns * (C::kN / 2);
    } else {
      const uint32_t split_tiles = p.m_tiles * p.n_tiles, band_tiles = p.band * p.n_tiles;
      split = index / split_tiles;
      index -= split * split_tiles;
      const uint32_t band = index / band_tiles, within = index % band_tiles;
      const uint32_t height = min(p.band, p.m_tiles - int(band) * p.band);
      m_tile = band * p.band + within % height;
      // Odd bands sweep backward, and so start on dense tiles that are still in L2.
      first_n = (band % 2 ? p.n_tiles - 1 - within / height : within / height) * C::kN;
    }
    first_block = (m_tile * C::kCluster + C::rank()) * kConsumers;
    first_step = split * p.steps_per_split;
    end_step = min(first_step + p.steps_per_split, p.k_steps);
  }
};

// What the consumers need to know of a tile. One with no steps ends their work.
struct Assignment {
  int steps, split, first_block, first_n;
  bool is_half;

  __device__ void store(uint32_t address) const {
    store_words(address, make_uint4(steps, 2 * split + is_half, first_block, first_n));
  }

  __device__ static Assignment load(uint32_t address) {
    // A reduction lands in a uniform register, and the other kind has no room to spare.
    const auto uniform = [](uint32_t word) -> int { return __reduce_max_sync(0xffffffff, word); };
    const uint4 words = load_words(address);
    const int kind = uniform(words.y);
    return {uniform(words.x), kind / 2, uniform(words.z), uniform(words.w), kind % 2 == 1};
  }
};

// Used by each CTA's producer thread. The cluster's first CTA claims, and mails the other the
// index.
template <class C>
class TileClaims {
 public:
  __device__ TileClaims(const Problem& p, Shared<C> shared) : p_(p), shared_(shared) {}

  // Goes a little before `next`, to hide the latency of global memory.
  __device__ void request() {
    if (p_.tiles == clusters() || C::rank() > 0) return;
    // Each cluster's last claim is in vain, and the last of those takes the counter back to zero.
    claimed_ = atomicInc(&p_.counters->next_tile, p_.tiles + clusters() - 1);
  }

  // An index of `p.tiles` or more ends the work.
  __device__ uint32_t next() {
    const uint32_t parity = claims_++ % 2;
    if (p_.tiles == clusters()) return parity ? p_.tiles : blockIdx.x / C::kCluster;
    if (C::rank() > 0) return receive(parity);
    if constexpr (C::kCluster > 1) {
      barrier_wait(shared_.mail_barrier(), parity ^ 1);
      send_word(shared_.mail(), claimed_, shared_.mail_barrier(), 1);
    }
    return claimed_;
  }

 private:
  __device__ static uint32_t clusters() { return gridDim.x / C::kCluster; }

  // The barrier means "delivered" in this CTA, and "read" in the first.
  __device__ uint32_t receive(uint32_t parity) const {
    barrier_expect_bytes(shared_.mail_barrier(), 4);
    barrier_wait(shared_.mail_barrier(), parity);
    const uint32_t index = load_word(shared_.mail());
    // Nobody would wait for a last receipt, and its CTA might be gone before it came.
    if (index < p_.tiles) barrier_arrive_at(shared_.mail_barrier(), 0);
    return index;
  }

  const Problem& p_;
  const Shared<C> shared_;
  uint32_t claims_ = 0, claimed_ = 0;
};

}  // namespace sp24::sm90
