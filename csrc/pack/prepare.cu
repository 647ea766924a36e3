// One pass over an activation or a gradient that writes every form the GEMMs need of it.
#include "pack/forms.cuh"

namespace sp24 {
namespace {

template <class Source, class Out>
__global__ void __launch_bounds__(kPatchThreads, 6)
    sp24_prepare_kernel(BlockGrid grid, Strided<Source> source, const Sp24PrepareArgs args) {
  __shared__ FormWriter<Out> writer;
  const PatchPosition at(grid, blockIdx.x);
  Patch patch;
  load_patch(patch, source, at);
  writer.stage(patch, sizeof(Out) == 1 ? *args.forms.scale : 1.0f, args.forms, grid, at,
               args.noise_key);
  __syncthreads();
  writer.write(args.forms, grid, at);
}

constexpr int kFinishColumns = 32, kFinishRows = 32;

// The sums are added in a fixed order.
__global__ void __launch_bounds__(kFinishColumns* kFinishRows)
    sp24_prepare_finish_kernel(int64_t rows, int64_t cols, uint64_t* noise_key, int draws,
                               const Sp24Forms first, const Sp24Forms second) {
  if (draws && blockIdx.x + blockIdx.y + threadIdx.x + threadIdx.y == 0) *noise_key += draws;
  const float* block_sums = blockIdx.y ? second.block_sums : first.block_sums;  // null with no rows
  float* column_sums = blockIdx.y ? second.column_sums : first.column_sums;
  if (!column_sums) return;

  __shared__ float parts[kFinishRows][kFinishColumns];
  const int64_t col = int64_t{blockIdx.x} * kFinishColumns + threadIdx.x;
  const int64_t blocks = col < cols ? ceil_div(rows, kBlock) : 0;
  float sum = 0.0f;
#pragma unroll 8
  for (int64_t block = threadIdx.y; block < blocks; block += kFinishRows) {
    sum += block_sums[block * cols + col];
  }
  parts[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || col >= cols) return;
  for (int part = 1; part < kFinishRows; ++part) sum += parts[part][threadIdx.x];
  column_sums[col] = sum;
}

Status write_forms(const Sp24PrepareArgs& args) {
  return with_type(args.source_dtype, [&](auto source) -> Status {
    using Source = decltype(source);
    const auto launch = [&](auto out) {
      using Out = decltype(out);
      return BlockGrid(args.rows, args.cols, Format<sizeof(Out)>::kBlocksPerStage)
          .launch(sp24_prepare_kernel<Source, Out>, args.queue, Strided<Source>(args.source), args);
    };
    if (args.dtype == SP24_E4M3) return launch(e4m3{});
    if (args.dtype == SP24_E5M2) return launch(e5m2{});
    if constexpr (sizeof(Source) == 2) {
      if (args.dtype == args.source_dtype) return launch(source);
    }
    return "unsupported dtype";
  });
}

}  // namespace

Status finish_forms(const Sp24Queue& queue, int64_t rows, int64_t cols, uint64_t* noise_key,
                    const Sp24Forms& first, const Sp24Forms& second, int other_draws) {
  const int draws = other_draws + bool(first.estimate) + bool(second.estimate);
  const bool has_sums = first.column_sums || second.column_sums;
  if (!draws && !has_sums) return nullptr;
  const dim3 grid(has_sums ? ceil_div(cols, kFinishColumns) : 1, second.column_sums ? 2 : 1);
  return enqueue(sp24_prepare_finish_kernel, grid, dim3(kFinishColumns, kFinishRows), queue, rows,
                 cols, noise_key, draws, first, second);
}

Status prepare(const Sp24PrepareArgs& args) {
  SP24_TRY(write_forms(args));
  return finish_forms(args.queue, args.rows, args.cols, args.noise_key, args.forms);
}

}  // namespace sp24
