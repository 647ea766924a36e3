// When the streaming GEMM runs, and with which tile. Both depend on the shape and the device alone.
#include "gemm/stream_sm90.cuh"

namespace sp24 {
namespace {

using sm90::stream::kMaxSplits, sm90::stream::Tile, sm90::stream::tile_count;

constexpr int kAlwaysStreamedTokens = 64;
constexpr int kMostStreamedTokens = 1024;
constexpr int kFewestStepsPerSplit = 4;

// Every CTA reads its tokens from L2, so the widest tile is taller too. Each leaves room on its SM
// for the next kernel to start.
using Tile8 = Tile<8, 1, 8>;
using Tile16 = Tile<16, 1, 8>;
using Tile32 = Tile<32, 1, 6>;
using Tile64 = Tile<64, 1, 8>;
using Tile128 = Tile<128, 2, 4>;

// Splits the sum until there are about `kCtasPerSm` CTAs for each multiprocessor.
template <class S, int kCtasPerSm, int kMostSplits = kMaxSplits>
Status launch_tile(const Sp24GemmArgs& args, int multiprocessors) {
  const int64_t most =
      std::min({int64_t{kMostSplits}, kCtasPerSm * multiprocessors / tile_count<S>(args),
                ceil_div(args.k, kBlock) / kFewestStepsPerSplit});
  int splits = 1;
  while (2 * splits <= most) splits *= 2;
  return with_16bit_type(args.dense_dtype, [&](auto type) {
    return sm90::stream::launch<S, decltype(type)>(args, splits);
  });
}

bool is_layer_gemm(const Sp24GemmArgs& args) {
  const Sp24Dtype dtype = args.dense_dtype;
  return (dtype == SP24_BF16 || dtype == SP24_FP16) && args.sparse_dtype == dtype &&
         args.out_dtype == dtype && args.out_transposed && !args.dense_transposed;
}

}  // namespace

// Past the first limit, only where the tiled GEMM would leave half of the GPU idle.
bool streaming_is_faster(const Sp24GemmArgs& args, int multiprocessors) {
  if (!is_layer_gemm(args) || args.n > kMostStreamedTokens) return false;
  return args.n <= kAlwaysStreamedTokens || 2 * tile_count<Tile128>(args) <= multiprocessors;
}

Status gemm_stream_sm90(const Sp24GemmArgs& args, int multiprocessors) {
  if (!is_layer_gemm(args)) return "that kernel computes only D S^T, in 16 bits, from rows of D";
  if (args.n <= 8) return launch_tile<Tile8, 2>(args, multiprocessors);
  if (args.n <= 16) return launch_tile<Tile16, 1>(args, multiprocessors);
  if (args.n <= 32) return launch_tile<Tile32, 1>(args, multiprocessors);
  if (args.n <= 64) return launch_tile<Tile64, 1>(args, multiprocessors);
  return launch_tile<Tile128, 1, 4>(args, multiprocessors);
}

}  // namespace sp24
