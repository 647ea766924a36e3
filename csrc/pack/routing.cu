// Between a batch's tokens and the rows that are sorted by expert. Each result has one writer, and
// each sum a fixed order.
#include "pack/forms.cuh"

namespace sp24 {
namespace {

constexpr int kThreads = 256;
constexpr uint32_t kSlabBlocks = 8;

// A token is read once for each of its choices, far apart. Going through the matrix in slabs of
// columns lets L2 hold all tokens' share of one.
__device__ inline uint32_t block_in_slab_order(const BlockGrid& grid) {
  const uint32_t slab_size = kSlabBlocks * grid.row_blocks;
  const uint32_t first = blockIdx.x / slab_size * kSlabBlocks, within = blockIdx.x % slab_size;
  const uint32_t width = min(kSlabBlocks, grid.col_blocks - first);
  return within / width * grid.col_blocks + first + within % width;
}

template <class T, class Out>
__global__ void __launch_bounds__(kPatchThreads, 5)
    sp24_gather_kernel(BlockGrid grid, const __grid_constant__ Sp24GatherArgs args) {
  __shared__ FormWriter<Out> writer;
  const PatchPosition at(grid, block_in_slab_order(grid));
  const auto* scores = static_cast<const float*>(args.scores.data);
  int choices[4];
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    choices[r] = r < at.height && at.width ? args.routing.choices[at.row + r] : -1;
  }
  Vector<T, 8> lines[4] = {};
  float factors[4] = {1.0f, 1.0f, 1.0f, 1.0f};
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    if (choices[r] < 0) continue;
    const int64_t token = choices[r] / uint32_t(args.routing.active);
    lines[r] =
        static_cast<const Vector<T, 8>*>(args.tokens.data)[(token * grid.cols + at.col) >> 3];
    if (scores) factors[r] = scores[choices[r]];
  }
  Patch patch;
#pragma unroll
  for (int i = 0; i < 32; ++i) entry(patch, i) = lines[i / 8].get(i % 8) * factors[i / 8];

  float bound = 1.0f;
  if constexpr (sizeof(Out) == 1) bound = *args.tokens.amax * (scores ? *args.scores.amax : 1);
  const float scale = scale_for(bound, args.factor);
  if (args.result.forms.scale && blockIdx.x + threadIdx.x == 0) *args.result.forms.scale = scale;
  stage_result<T>(writer, patch, scale, args.result, grid, at, args.noise_key);
  __syncthreads();
  writer.write(args.result.forms, grid, at);
}

template <class T, class Out>
__global__ void __launch_bounds__(kThreads) sp24_combine_kernel(const Sp24CombineArgs args) {
  const int64_t vectors = args.cols / 8, i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t token = i / vectors, first = token * args.routing.active;
  if (token >= args.routing.tokens) return;
  const auto* column = static_cast<const Vector<T, 8>*>(args.rows) + (i - token * vectors);
  float sums[8] = {};
#pragma unroll 4
  for (int j = 0; j < args.routing.active; ++j) {
    const int place = args.routing.places[first + j];
    const Vector<T, 8> line = place < 0 ? Vector<T, 8>{} : column[place * vectors];
    const float score = args.scores && place >= 0 ? args.scores[first + j] : 1.0f;
#pragma unroll
    for (int c = 0; c < 8; ++c) sums[c] = fmaf(score, line.get(c), sums[c]);
  }
  static_cast<Vector<Out, 8>*>(args.out)[i] = Vector<Out, 8>::of([&](int c) { return sums[c]; });
}

// A warp for each choice.
template <class T>
__global__ void __launch_bounds__(kThreads)
    sp24_score_gradients_kernel(const Sp24ScoreGradientsArgs args) {
  const int64_t choice = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / 32;
  const int64_t token = choice / args.routing.active, vectors = args.cols / 8;
  if (token >= args.routing.tokens) return;
  const int place = args.routing.places[choice];
  float sum = 0.0f;
  if (place >= 0) {
    const auto* left = static_cast<const Vector<T, 8>*>(args.rows) + place * vectors;
    const auto* right = static_cast<const Vector<T, 8>*>(args.tokens) + token * vectors;
#pragma unroll 4
    for (int i = threadIdx.x % 32; i < vectors; i += 32) {
      const Vector<T, 8> a = left[i], b = right[i];
#pragma unroll
      for (int c = 0; c < 8; ++c) sum = fmaf(a.get(c), b.get(c), sum);
    }
  }
#pragma unroll
  for (int lanes = 16; lanes > 0; lanes /= 2) sum += __shfl_xor_sync(0xffffffff, sum, lanes);
  if (threadIdx.x % 32 == 0) args.out[choice] = sum;
}

Status check_sizes(const Sp24Routing& routing, int64_t cols) {
  if (cols % 8) return "routing needs rows of whole vectors";
  if (std::max({routing.rows, routing.tokens * routing.active, cols}) > INT_MAX) {
    return "there are too many rows to route";
  }
  return nullptr;
}

template <class Args>
Status enqueue_threads(void (*kernel)(Args), int64_t threads, const Args& args) {
  const int64_t blocks = ceil_div(threads, kThreads);
  if (blocks > INT_MAX) return "there are too many rows to route";
  return blocks ? enqueue(kernel, blocks, kThreads, args.queue, args) : nullptr;
}

}  // namespace

Status gather(const Sp24GatherArgs& args) {
  SP24_TRY(check_sizes(args.routing, args.cols));
  SP24_TRY(with_16bit_type(args.dtype, [&](auto type) -> Status {
    const auto launch = [&](auto out) {
      using Out = decltype(out);
      return BlockGrid(args.routing.rows, args.cols, Format<sizeof(Out)>::kBlocksPerStage)
          .launch(sp24_gather_kernel<decltype(type), Out>, args.queue, args);
    };
    if (args.out_dtype == SP24_E4M3) return launch(e4m3{});
    if (args.out_dtype == SP24_E5M2) return launch(e5m2{});
    return args.out_dtype == args.dtype ? launch(type) : "unsupported dtypes";
  }));
  return finish_forms(args.queue, args.routing.rows, args.cols, args.noise_key, args.result.forms);
}

Status combine(const Sp24CombineArgs& args) {
  SP24_TRY(check_sizes(args.routing, args.cols));
  return with_16bit_type(args.dtype, [&](auto type) {
    return with_type(args.out_dtype, [&](auto out) {
      return enqueue_threads(sp24_combine_kernel<decltype(type), decltype(out)>,
                             args.routing.tokens * (args.cols / 8), args);
    });
  });
}

Status score_gradients(const Sp24ScoreGradientsArgs& args) {
  SP24_TRY(check_sizes(args.routing, args.cols));
  return with_16bit_type(args.dtype, [&](auto type) {
    return enqueue_threads(sp24_score_gradients_kernel<decltype(type)>,
                           32 * args.routing.tokens * args.routing.active, args);
  });
}

}  // namespace sp24
