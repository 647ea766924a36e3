// Which sparse GEMM runs.
#include <algorithm>

#include "common.cuh"

namespace sp24 {
namespace {

Status check_sizes(const Sp24GemmArgs& args) {
  // Leaves room for the kernels to round a size up in 32 bits.
  constexpr int64_t kLargestSize = (int64_t{1} << 31) - 1024;
  if (std::min({args.m, args.n, args.k}) < 1) return "the GEMM is empty";
  if (std::max({args.m, args.n, args.k}) > kLargestSize) return "an axis is longer than 2^31";
  return nullptr;
}

}  // namespace

Status grouped_gemm(const Sp24GroupedGemmArgs& args) {
  SP24_TRY(check_sizes(args.gemm));
  const int device = static_cast<int>(args.gemm.queue.device);
  int major = 0;
  SP24_TRY(check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device)));
  return major == 9 ? grouped_gemm_sm90(args) : "the grouped GEMM needs a Hopper GPU";
}

Status gemm(const Sp24GemmArgs& args) {
  SP24_TRY(check_sizes(args));
  if (args.kernel >= sp24_gemm_kernel_count()) return "there is no such kernel";

  const int device = static_cast<int>(args.queue.device);
  const bool chooses = args.kernel == SP24_ANY_KERNEL;
  int major = 0, multiprocessors = 0;
  SP24_TRY(check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device)));
  if (!args.choices && (args.kernel == 0 || (chooses && major != 9))) return gemm_sm80(args);
  if (major != 9) return "that kernel needs a Hopper GPU";

  // Its splits, and so its rounding, follow the whole GPU. It is not persistent, so it shares well.
  SP24_TRY(check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device)));
  if (args.kernel <= SP24_STREAMING_KERNEL || args.choices ||
      (chooses && streaming_is_faster(args, multiprocessors))) {
    return gemm_stream_sm90(args, multiprocessors);
  }
  Sp24GemmArgs hopper = args;
  hopper.kernel -= 1;
  return gemm_sm90(hopper);
}

}  // namespace sp24
