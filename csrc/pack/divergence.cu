// Distillation's loss and its gradient. A block reads its row of logits twice, first for the two
// softmaxes' denominators. No probability is stored.
#include "pack/softmax.cuh"

namespace sp24 {
namespace {

using namespace softmax;

template <class Student, class Teacher>
__global__ void __launch_bounds__(kThreads, 2)
    sp24_divergence_kernel(const Sp24DivergenceArgs args, float slope) {
  const int64_t row = blockIdx.x;
  const int cols = args.cols;
  const auto* student = static_cast<const Student*>(args.student) + row * cols;
  const auto* teacher = static_cast<const Teacher*>(args.teacher) + row * cols;
  auto* gradient = static_cast<Student*>(args.gradient) + row * cols;
  if (!args.counted[row]) {
    for (int col = threadIdx.x; col < cols; col += kThreads) gradient[col] = Student(0.0f);
    if (threadIdx.x == 0) args.by_row[row] = 0.0f;
    return;
  }

  Softmax own(slope), theirs(slope);
  float own_logits[kLoadsInFlight], their_logits[kLoadsInFlight];
  for (int first = threadIdx.x; first < cols; first += kSpan) {
    load(own_logits, student, first, cols);
    load(their_logits, teacher, first, cols);
    own.add(own_logits);
    theirs.add(their_logits);
  }
  own.pool();
  theirs.pool();

  // Backwards, as the end of the row is the most likely to be still in L2.
  float bits = 0.0f;
  for (int first = (cols - 1) / kSpan * kSpan + threadIdx.x; first >= 0; first -= kSpan) {
    load(own_logits, student, first, cols);
    load(their_logits, teacher, first, cols);
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; ++j) {
      const float log_own = own.log_chance(own_logits[j]);
      const float log_theirs = theirs.log_chance(their_logits[j]);
      const float target = exp2f(log_theirs);
      if (target != 0.0f) bits += target * (log_theirs - log_own);
      const int col = first + j * kThreads;
      if (col < cols) gradient[col] = Student(exp2f(log_own) - target);
    }
  }
  bits = block_sum(bits);
  if (threadIdx.x == 0) args.by_row[row] = bits * std::numbers::ln2_v<float>;
}

}  // namespace

Status divergence(const Sp24DivergenceArgs& args) {
  if (args.rows > INT_MAX || args.cols > INT_MAX - kSpan) return "the logits are too large";
  return with_type(args.student_dtype, [&](auto student) {
    return with_type(args.teacher_dtype, [&](auto teacher) {
      return enqueue(sp24_divergence_kernel<decltype(student), decltype(teacher)>, args.rows,
                     kThreads, args.queue, args, float(std::numbers::log2e / args.temperature));
    });
  });
}

}  // namespace sp24
