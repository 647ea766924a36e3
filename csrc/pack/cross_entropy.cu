// A head's cross-entropy from its 16-bit logits. Forward reads them for each softmax's denominator,
// and backward reads them again to write their gradient in the forms that the head's GEMMs take.
#include "pack/activation.cuh"
#include "pack/forms.cuh"
#include "pack/softmax.cuh"

namespace sp24 {
namespace {

using namespace softmax;

template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    sp24_log_sum_exp_kernel(const Sp24LogSumExpArgs args) {
  const int64_t row = blockIdx.x;
  const int cols = args.counted[row] ? args.cols : 0;
  Softmax softmax(kLog2E);
  for (int first = threadIdx.x; first < cols; first += kSpan) {
    float logits[kLoadsInFlight];
    load(logits, static_cast<const T*>(args.logits) + row * cols, first, cols);
    softmax.add(logits);
  }
  softmax.pool();
  if (threadIdx.x == 0) args.out[row] = cols ? -softmax.log_chance(0.0f) / kLog2E : 0.0f;
}

template <class T>
__global__ void __launch_bounds__(kPatchThreads, 6)
    sp24_loss_gradient_kernel(BlockGrid grid, const __grid_constant__ Sp24LossGradientArgs args,
                              float slope, float curvature) {
  __shared__ FormWriter<T, /*kSamplesRows=*/true> writer;
  const PatchPosition at(grid, blockIdx.x);
  Patch patch;
  load_patch(patch, Strided<T>({args.logits, args.cols, 1}), at);
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    const bool inside = r < at.height;
    const float weight = inside ? args.weights[at.row + r] : 0.0f;
    const float log_sum = inside ? args.log_sums[at.row + r] : 0.0f;
    const int label = inside ? args.labels[at.row + r] - at.col : 0;
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      float& value = entry(patch, r, c);
      const float error = power_of_two((value - log_sum) * kLog2E) - float(c == label);
      const float steepness = curvature ? fmaf(-curvature * value, value, slope) : slope;
      value = weight != 0.0f && c < at.width ? weight * steepness * error : 0.0f;
    }
  }
  const Sp24Forms& forms = args.result.forms;
  writer.stage(patch, 1.0f, forms, grid, at, args.noise_key);
  if (args.result.plain) store_patch(patch, Strided<T>({args.result.plain, args.cols, 1}), at);
  __syncthreads();
  writer.write(forms, grid, at);
}

}  // namespace

Status log_sum_exp(const Sp24LogSumExpArgs& args) {
  if (args.rows > INT_MAX || args.cols > INT_MAX - kSpan) return "the logits are too large";
  return with_16bit_type(args.dtype, [&](auto type) {
    return enqueue(sp24_log_sum_exp_kernel<decltype(type)>, args.rows, kThreads, args.queue, args);
  });
}

Status loss_gradient(const Sp24LossGradientArgs& args) {
  const Sp24Forms& forms = args.result.forms;
  SP24_TRY(with_16bit_type(args.dtype, [&](auto type) {
    return BlockGrid(args.rows, args.cols)
        .launch(sp24_loss_gradient_kernel<decltype(type)>, args.queue, args, float(args.slope),
                float(args.curvature));
  }));
  return finish_forms(args.queue, args.rows, args.cols, args.noise_key, forms, {},
                      forms.top != nullptr);
}

}  // namespace sp24
