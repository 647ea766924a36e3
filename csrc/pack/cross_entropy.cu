// A head's cross-entropy from its 16-bit logits. Forward reads them for each softmax's denominator,
// and backward reads them again to write their gradient in the forms that the head's GEMMs take.
// That gradient can have a teacher's term too, or instead.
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
  Softmax softmax(1.0f);
  const auto add = [&](const Logits& logits) { softmax.add(logits); };
  read_rows(cols, add, static_cast<const T*>(args.logits) + row * cols);
  softmax.pool();
  if (threadIdx.x == 0) args.out[row] = cols ? softmax.log_sum() : 0.0f;
}

__device__ inline float chance(float logit, float coldness, float log_sum) {
  return power_of_two(fmaf(logit, coldness, -log_sum) * kLog2E);
}

template <class T>
__device__ inline void load_both(Patch& own, Patch& theirs, const Sp24LossGradientArgs& args,
                                 const PatchPosition& at) {
  const Strided<T> student(args.logits), teacher(args.teacher);
  if (args.teacher_dtype == args.dtype && at.whole() && student.access == Access::kRowVectors &&
      teacher.access == Access::kRowVectors) {  // then no load waits for another
    const RawPatch<T> first(student.data, student.row_stride, at);
    const RawPatch<T> second(teacher.data, teacher.row_stride, at);
#pragma unroll
    for (int i = 0; i < 32; ++i) entry(own, i) = first[i], entry(theirs, i) = second[i];
    return;
  }
  load_patch(own, student, at);
  if (args.teacher_dtype == SP24_FP32) return load_patch(theirs, Strided<float>(args.teacher), at);
  if (args.teacher_dtype == SP24_FP16) return load_patch(theirs, Strided<fp16>(args.teacher), at);
  load_patch(theirs, Strided<bf16>(args.teacher), at);
}

template <class T, bool kHasLabels, bool kHasTeacher>
__global__ void __launch_bounds__(kPatchThreads, kHasTeacher ? 4 : 6)
    sp24_loss_gradient_kernel(BlockGrid grid, const __grid_constant__ Sp24LossGradientArgs args,
                              float coldness, float slope, float curvature) {
  const PatchPosition at(grid, blockIdx.x);
  Patch patch, teacher;
  if constexpr (kHasTeacher) {
    load_both<T>(patch, teacher, args, at);
  } else {
    load_patch(patch, Strided<T>(args.logits), at);
  }
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    const int64_t row = at.row + r;
    const bool labelled = kHasLabels && r < at.height, taught = kHasTeacher && r < at.height;
    const float weight = labelled ? args.weights[row] : 0.0f;
    const float log_sum = labelled ? args.log_sums[row] : 0.0f;
    const int label = labelled ? args.labels[row] - at.col : 0;
    const float teacher_weight = taught ? args.teacher_weights[row] : 0.0f;
    const float own_log_sum = taught ? args.teacher_log_sums[2 * row] : 0.0f;
    const float their_log_sum = taught ? args.teacher_log_sums[2 * row + 1] : 0.0f;
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      // A term is selected and not multiplied by zero, as a row that does not count can hold NaN.
      float &value = entry(patch, r, c), sum = 0.0f;
      if constexpr (kHasLabels) {
        const float error = chance(value, 1.0f, log_sum) - float(c == label);
        sum = weight != 0.0f ? weight * error : 0.0f;
      }
      if constexpr (kHasTeacher) {
        const float error = chance(value, coldness, own_log_sum) -
                            chance(entry(teacher, r, c), coldness, their_log_sum);
        sum = teacher_weight != 0.0f ? fmaf(teacher_weight, error, sum) : sum;
      }
      const float steepness = curvature ? fmaf(-curvature * value, value, slope) : slope;
      value = sum != 0.0f && c < at.width ? sum * steepness : 0.0f;
    }
  }
  const Strided<T> plain({args.result.plain, args.cols, 1});
  if constexpr (sizeof(T) == 2) {
    __shared__ FormWriter<T, /*kSamplesRows=*/true> writer;
    writer.stage(patch, 1.0f, args.result.forms, grid, at, args.noise_key);
    if (plain.data) store_patch(patch, plain, at);
    __syncthreads();
    writer.write(args.result.forms, grid, at);
  } else {
    store_patch(patch, plain, at);
  }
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
  const auto launch = [&](auto kernel) {
    return BlockGrid(args.rows, args.cols)
        .launch(kernel, args.queue, args, float(1 / args.temperature), float(args.slope),
                float(args.curvature));
  };
  if (args.dtype == SP24_FP32 && !args.weights && args.result.plain) {
    return launch(sp24_loss_gradient_kernel<float, false, true>);
  }
  SP24_TRY(with_16bit_type(args.dtype, [&](auto type) {
    using T = decltype(type);
    return launch(!args.teacher_weights ? sp24_loss_gradient_kernel<T, true, false>
                  : args.weights        ? sp24_loss_gradient_kernel<T, true, true>
                                        : sp24_loss_gradient_kernel<T, false, true>);
  }));
  return finish_forms(args.queue, args.rows, args.cols, args.noise_key, forms, {},
                      forms.top != nullptr);
}

}  // namespace sp24
