// The element-wise work between an MLP's GEMMs. Each thread takes 16 bytes of every operand.
#include <climits>

#include "common.cuh"

namespace sp24 {
namespace {

constexpr int kThreads = 256;

struct Eight {
  float at[8];

  template <class T>
  __device__ static Eight load(const void* data, int64_t index) {
    const uint4 words = static_cast<const uint4*>(data)[index];
    const float2 a = widen_pair<T>(words.x), b = widen_pair<T>(words.y);
    const float2 c = widen_pair<T>(words.z), d = widen_pair<T>(words.w);
    return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
  }

  template <class T>
  __device__ void store(void* data, int64_t index) const {
    if constexpr (sizeof(T) == 4) {
      static_cast<float4*>(data)[2 * index] = {at[0], at[1], at[2], at[3]};
      static_cast<float4*>(data)[2 * index + 1] = {at[4], at[5], at[6], at[7]};
    } else {
      static_cast<uint4*>(data)[index] = {round_pair<T>(at[0], at[1]), round_pair<T>(at[2], at[3]),
                                          round_pair<T>(at[4], at[5]), round_pair<T>(at[6], at[7])};
    }
  }
};

struct Point {
  float value, slope;
};

// x * sigmoid(u), for a u whose slope is `du`.
__device__ inline Point gated_by_sigmoid(float x, float u, float du) {
  const float gate = __fdividef(1.0f, 1.0f + __expf(-u));
  return {x * gate, gate == 0.0f || gate == 1.0f ? gate : gate * (1.0f + x * du * (1.0f - gate))};
}

template <Sp24Activation kActivation>
__device__ inline Point evaluate(float x) {
  if constexpr (kActivation == SP24_SILU) {
    return gated_by_sigmoid(x, x, 1.0f);
  } else if constexpr (kActivation == SP24_GELU_TANH) {  // (1 + tanh(v)) / 2 is sigmoid(2 v)
    constexpr float kLinear = 1.5957691216f, kCubic = 0.044715f * kLinear;
    return gated_by_sigmoid(x, x * (kLinear + kCubic * x * x), kLinear + 3 * kCubic * x * x);
  } else if constexpr (kActivation == SP24_GELU) {
    const float below = 0.5f * (1.0f + erff(x * 0.7071067812f));
    return {x * below, below + x * 0.3989422804f * __expf(-0.5f * x * x)};
  } else {
    const float positive = max_or_nan(x, 0.0f);
    if constexpr (kActivation == SP24_RELU) return {positive, float(x > 0.0f)};
    return {positive * positive, 2.0f * positive};
  }
}

template <class T, Sp24Activation kActivation, bool kBackward>
__global__ void __launch_bounds__(kThreads) sp24_activation_kernel(const Sp24ActivateArgs args) {
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (8 * i >= args.count) return;
  const Eight x = Eight::load<T>(args.source, i);
  const Eight factor =
      args.factor ? Eight::load<T>(args.factor, i) : Eight{{1, 1, 1, 1, 1, 1, 1, 1}};
  const Eight grad = kBackward ? Eight::load<T>(args.grad, i) : Eight{};
  Eight out, factor_grad;
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    const Point point = evaluate<kActivation>(x.at[j]);
    out.at[j] = factor.at[j] * (kBackward ? grad.at[j] * point.slope : point.value);
    factor_grad.at[j] = grad.at[j] * point.value;
  }
  out.store<T>(args.out, i);
  if (kBackward && args.factor) factor_grad.store<T>(args.factor_grad, i);
}

template <class T, class Out>
__global__ void __launch_bounds__(kThreads) sp24_add_kernel(const Sp24AddArgs args) {
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (8 * i >= args.count) return;
  Eight sum = Eight::load<T>(args.left, i);
  const Eight right = Eight::load<T>(args.right, i);
#pragma unroll
  for (int j = 0; j < 8; ++j) sum.at[j] += right.at[j];
  sum.store<Out>(args.out, i);
}

template <class Args>
Status launch(void (*kernel)(Args), const Args& args) {
  const int64_t blocks = ceil_div(args.count, 8 * kThreads);
  if (args.count % 8 || blocks > INT_MAX) return "an element-wise kernel cannot take this size";
  return enqueue(kernel, blocks, kThreads, args.queue, args);
}

template <class T, Sp24Activation kActivation = SP24_SILU>
Status launch_activation(const Sp24ActivateArgs& args) {
  if (args.activation == kActivation) {
    return launch(args.grad ? sp24_activation_kernel<T, kActivation, true>
                            : sp24_activation_kernel<T, kActivation, false>,
                  args);
  }
  if constexpr (kActivation < SP24_SQUARED_RELU) {
    return launch_activation<T, Sp24Activation(kActivation + 1)>(args);
  }
  return "there is no such activation";
}

}  // namespace

Status activate(const Sp24ActivateArgs& args) {
  return with_16bit_type(args.dtype, [&](auto t) { return launch_activation<decltype(t)>(args); });
}

Status add(const Sp24AddArgs& args) {
  return with_16bit_type(args.dtype, [&](auto type) {
    return with_type(args.out_dtype, [&](auto out) {
      return launch(sp24_add_kernel<decltype(type), decltype(out)>, args);
    });
  });
}

}  // namespace sp24
