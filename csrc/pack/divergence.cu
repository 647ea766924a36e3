// Distillation's loss, in one pass over both models' logits. It is the teacher's mean of the gap
// between the two logits, less the gap between their log-sums. cross_entropy.cu has its gradient.
#include "pack/softmax.cuh"

namespace sp24 {
namespace {

using namespace softmax;

// A class that the teacher bans adds nothing, although its gap is infinite or NaN.
__device__ float weighted(float share, float gap) { return share == 0.0f ? 0.0f : share * gap; }

template <class Student, class Teacher>
__global__ void __launch_bounds__(kThreads, 2)
    sp24_divergence_kernel(const Sp24DivergenceArgs args, float coldness) {
  const int64_t row = blockIdx.x;
  const int cols = args.counted[row] ? args.cols : 0;
  Softmax own(coldness), theirs(coldness);
  float gaps = 0.0f;
  const auto add = [&](const Logits& student, const Logits& teacher) {
    own.add(student);
    gaps = weighted(theirs.add(teacher), gaps);
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; ++j) {
      gaps += weighted(theirs.share(teacher.values[j]), teacher.values[j] - student.values[j]);
    }
  };
  read_rows(cols, add,
            static_cast<const Student*>(args.student.data) + row * args.student.row_stride,
            static_cast<const Teacher*>(args.teacher.data) + row * args.teacher.row_stride);
  own.pool();
  gaps = block_sum(weighted(theirs.pool(), gaps));
  if (threadIdx.x != 0) return;
  const float divergence = gaps / theirs.sum() * coldness + (own.log_sum() - theirs.log_sum());
  args.by_row[row] = cols ? divergence : 0.0f;
  args.log_sums[2 * row] = cols ? own.log_sum() : 0.0f;
  args.log_sums[2 * row + 1] = cols ? theirs.log_sum() : 0.0f;
}

}  // namespace

Status divergence(const Sp24DivergenceArgs& args) {
  if (args.rows > INT_MAX || args.cols > INT_MAX - kSpan) return "the logits are too large";
  return with_type(args.student_dtype, [&](auto student) {
    return with_type(args.teacher_dtype, [&](auto teacher) {
      return enqueue(sp24_divergence_kernel<decltype(student), decltype(teacher)>, args.rows,
                     kThreads, args.queue, args, float(1 / args.temperature));
    });
  });
}

}  // namespace sp24
