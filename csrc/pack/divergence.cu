// Distillation's loss and its gradient. A block reads its row of logits twice, first for the two
// softmaxes' denominators. No probability is stored, and every sum has a fixed order.
#include <cfloat>
#include <climits>
#include <cmath>
#include <numbers>

#include "common.cuh"

namespace sp24 {
namespace {

constexpr int kThreads = 512, kWarps = kThreads / 32;
constexpr int kLoadsInFlight = 8;
constexpr int kSpan = kThreads * kLoadsInFlight;

// A vocabulary is often odd, so rows have no alignment that wider loads could use.
template <class T>
__device__ void load(float (&logits)[kLoadsInFlight], const T* row, int first, int cols) {
#pragma unroll
  for (int j = 0; j < kLoadsInFlight; ++j) {
    const int col = first + j * kThreads;
    logits[j] = col < cols ? float(row[col]) : -INFINITY;
  }
}

// Every thread gets the result.
template <class Combine>
__device__ float over_block(float value, Combine combine) {
  __shared__ float by_warp[kWarps];
  for (int lanes = 16; lanes; lanes /= 2) {
    value = combine(value, __shfl_xor_sync(0xffffffff, value, lanes));
  }
  __syncthreads();
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = value;
  __syncthreads();
  value = by_warp[0];
  for (int warp = 1; warp < kWarps; ++warp) value = combine(value, by_warp[warp]);
  return value;
}

__device__ float block_sum(float value) {
  return over_block(value, [](float a, float b) { return a + b; });
}

// In base 2. A NaN among the logits reaches every probability, through the sum.
class Softmax {
 public:
  __device__ explicit Softmax(float slope) : slope_(slope) {}

  __device__ void add(const float (&logits)[kLoadsInFlight]) {
    float largest = largest_;
    for (const float it : logits) largest = fmaxf(largest, it);
    rebase(largest);
    for (const float it : logits) sum_ += exp2f(exponent(it));
  }

  __device__ void pool() {
    rebase(over_block(largest_, [](float a, float b) { return fmaxf(a, b); }));
    log_sum_ = log2f(block_sum(sum_));
  }

  __device__ float log_chance(float logit) const { return exponent(logit) - log_sum_; }

 private:
  __device__ float exponent(float logit) const { return (logit - largest_) * slope_; }
  __device__ void rebase(float largest) {
    sum_ *= exp2f((largest_ - largest) * slope_);
    largest_ = largest;
  }

  const float slope_;
  float largest_ = -FLT_MAX;  // finite, as a banned class has a logit of minus infinity
  float sum_ = 0.0f, log_sum_;
};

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
