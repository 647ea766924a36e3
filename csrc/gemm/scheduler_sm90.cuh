// The order of the Hopper GEMM's tiles, and which cluster gets which.
//
// A cluster claims its next tile when it is ready for it. So one that starts late, because another
// kernel held its SMs, holds nobody up. No value depends on who computes it.
#pragma once

#include "gemm/layout_sm90.cuh"

namespace sp24::sm90 {

// A CTA's part of a cluster's tile. In a grouped GEMM, `split` is the group.
struct Tile {
  int first_block, first_n;
  int split, first_step, end_step;
  bool is_half;
  bool is_empty = false;  // its sum has no terms; it takes one step, whose result is dropped
};

// Tile `index` of a matrix of `m_tiles` by `n_tiles`.
template <class C>
__device__ inline Tile in_bands(const Problem& p, uint32_t index, int m_tiles, int n_tiles) {
  const uint32_t band_tiles = p.band * n_tiles;
  const uint32_t band = index / band_tiles, within = index % band_tiles;
  const uint32_t height = min(p.band, m_tiles - int(band) * p.band);
  // Odd bands sweep backward, and so start on dense tiles that are still in L2.
  const int n_tile = band % 2 ? n_tiles - 1 - within / height : within / height;
  return {C::first_block(band * p.band + within % height), n_tile * C::kN};
}

// An order is made by a whole warp, and then asked for ascending indices by one of its threads.
template <class C, Groups = C::kGroups>
class TileOrder;

// Tiles of half the width come last, to even out the last wave.
template <class C>
class TileOrder<C, Groups::kNone> {
 public:
  __device__ explicit TileOrder(const Problem& p) : p_(p) {}

  __device__ uint32_t count() const { return p_.tiles; }

  __device__ Tile at(uint32_t index) const {
    Tile tile;
    if (C::kHasHalves && index >= p_.whole_tiles) {
      const uint32_t columns = (p_.tiles - p_.whole_tiles) / p_.m_tiles;
      index -= p_.whole_tiles;
      // The last band is still in L2.
      tile = {C::first_block(p_.m_tiles - 1 - index / columns),
              int(p_.n_tiles * C::kN + index % columns * (C::kN / 2))};
      tile.is_half = true;
    } else {
      const uint32_t split_tiles = p_.m_tiles * p_.n_tiles;
      tile = in_bands<C>(p_, index % split_tiles, p_.m_tiles, p_.n_tiles);
      tile.split = index / split_tiles;
    }
    tile.first_step = tile.split * p_.steps_per_split;
    tile.end_step = min(tile.first_step + p_.steps_per_split, p_.k_steps);
    return tile;
  }

 private:
  const Problem& p_;
};

// Group after group. The rows of one may end in the middle of a cluster's tile. Along n that makes
// it a half tile. Along m, the second CTA goes past the edge, where its results are dropped.
template <class C, Groups kAxis>
  requires(kAxis == Groups::kAlongM || kAxis == Groups::kAlongN)
class TileOrder<C, kAxis> {
 public:
  __device__ explicit TileOrder(const Problem& p) : p_(p) {
    uint32_t along = 0;
    for (int group = threadIdx.x % 32; group < p.groups; group += 32) {
      along += ceil_div(p.ends[group] - (group ? p.ends[group - 1] : 0), kExtent);
    }
    count_ = __reduce_add_sync(0xffffffff, along) * tiles_across();
  }

  __device__ uint32_t count() const { return count_; }

  __device__ Tile at(uint32_t index) {
    while (index >= passed_ + tiles_along() * tiles_across()) {
      passed_ += tiles_along() * tiles_across();
      start_ = end_;
      end_ = p_.ends[++group_];
    }
    Tile tile;
    if constexpr (kDividesM) {
      tile = in_bands<C>(p_, index - passed_, tiles_along(), tiles_across());
      tile.first_block += start_ / kBlock;
      if (tile.first_block >= end_ / kBlock) tile.first_block = p_.m_blocks;
    } else {
      tile = in_bands<C>(p_, index - passed_, tiles_across(), tiles_along());
      tile.first_n += start_;
    }
    tile.split = group_;
    tile.end_step = p_.k_steps;
    tile.is_half = (kDividesM ? int(p_.args.n) : end_) - tile.first_n <= C::kN / 2;
    return tile;
  }

 private:
  static constexpr bool kDividesM = kAxis == Groups::kAlongM;
  static constexpr int kExtent = kDividesM ? kM * C::kCluster : C::kN;

  __device__ int tiles_along() const { return ceil_div(end_ - start_, kExtent); }
  __device__ int tiles_across() const { return kDividesM ? p_.n_tiles : p_.m_tiles; }

  const Problem& p_;
  uint32_t count_, passed_ = 0;
  int group_ = -1, start_ = 0, end_ = 0;
};

template <class C>
class TileOrder<C, Groups::kAlongK> {
 public:
  __device__ explicit TileOrder(const Problem& p) : p_(p) {}

  __device__ uint32_t count() const { return p_.tiles; }

  __device__ Tile at(uint32_t index) const {
    const uint32_t group_tiles = p_.m_tiles * p_.n_tiles, group = index / group_tiles;
    const int start = group ? p_.ends[group - 1] : 0, end = p_.ends[group];
    Tile tile = in_bands<C>(p_, index % group_tiles, p_.m_tiles, p_.n_tiles);
    tile.split = group;
    tile.is_half = p_.args.n - tile.first_n <= C::kN / 2;
    tile.is_empty = start == end;
    tile.first_step = tile.is_empty ? 0 : start / C::kDepth;
    tile.end_step = tile.is_empty ? 1 : end / C::kDepth;
    return tile;
  }

 private:
  const Problem& p_;
};

// What the consumers need to know of a tile. One with no steps ends their work.
struct Assignment {
  int steps, split, first_block, first_n;
  bool is_half, is_empty;

  __device__ static Assignment of(const Tile& tile) {
    return {tile.end_step - tile.first_step,
            tile.split,
            tile.first_block,
            tile.first_n,
            tile.is_half,
            tile.is_empty};
  }

  __device__ void store(uint32_t address) const {
    const int kind = 4 * split + 2 * is_empty + is_half;
    store_words(address, make_uint4(steps, kind, first_block, first_n));
  }

  __device__ static Assignment load(uint32_t address) {
    // A reduction lands in a uniform register, and the other kind has no room to spare.
    const auto uniform = [](uint32_t word) -> int { return __reduce_max_sync(0xffffffff, word); };
    const uint4 words = load_words(address);
    const int kind = uniform(words.y);
    return {uniform(words.x), kind >> 2,      uniform(words.z),
            uniform(words.w), bool(kind & 1), bool(kind & 2)};
  }
};

// Used by each CTA's producer thread. The cluster's first CTA claims, and mails the other the
// index.
template <class C>
class TileClaims {
 public:
  __device__ TileClaims(Counters* counters, uint32_t tiles, Shared<C> shared)
      : counters_(counters), tiles_(tiles), shared_(shared) {}

  // Goes a little before `next`, to hide the latency of global memory.
  __device__ void request() {
    if (tiles_ == clusters() || C::rank() > 0) return;
    // Each cluster's last claim is in vain, and the last of those takes the counter back to zero.
    claimed_ = atomicInc(&counters_->next_tile, tiles_ + clusters() - 1);
  }

  // An index of `tiles` or more ends the work.
  __device__ uint32_t next() {
    const uint32_t parity = claims_++ % 2;
    if (tiles_ == clusters()) return parity ? tiles_ : blockIdx.x / C::kCluster;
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
    if (index < tiles_) barrier_arrive_at(shared_.mail_barrier(), 0);
    return index;
  }

  Counters* const counters_;
  const uint32_t tiles_;
  const Shared<C> shared_;
  uint32_t claims_ = 0, claimed_ = 0;
};

}  // namespace sp24::sm90
