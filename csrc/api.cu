#include <algorithm>

#include "api.h"
#include "common.cuh"
#include "driver.h"

namespace sp24 {
namespace {

// Autograd calls from threads that may have no CUDA context yet. Saving the context rather than
// the device index avoids creating one on device 0 merely to go back to it.
template <class Args>
Status on_device(Status (*launcher)(const Args&), const Args& args) {
  static const auto get_context = SP24_DRIVER_FUNCTION(cuCtxGetCurrent);
  static const auto set_context = SP24_DRIVER_FUNCTION(cuCtxSetCurrent);
  if (!get_context || !set_context) return "no NVIDIA driver for CUDA 13 (580 or newer) was found";

  CUcontext previous = nullptr;
  get_context(&previous);
  SP24_TRY(check(cudaSetDevice(static_cast<int>(args.queue.device))));
  const Status status = launcher(args);
  if (previous) set_context(previous);
  return status;
}

Status gemm(const Sp24GemmArgs& args) {
  // Leaves room for the kernels to round a size up in 32 bits.
  constexpr int64_t kLargestSize = (int64_t{1} << 31) - 1024;
  if (std::min({args.m, args.n, args.k}) < 1) return "the product is empty";
  if (std::max({args.m, args.n, args.k}) > kLargestSize) return "an axis is longer than 2^31";
  if (args.kernel >= sp24_gemm_kernel_count()) return "there is no such kernel";

  const int device = static_cast<int>(args.queue.device);
  const bool chooses = args.kernel == SP24_ANY_KERNEL;
  int major = 0, multiprocessors = 0;
  SP24_TRY(check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device)));
  if (args.kernel == 0 || (chooses && major != 9)) return gemm_sm80(args);
  if (major != 9) return "that kernel needs a Hopper GPU";

  SP24_TRY(check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device)));
  if (args.kernel == SP24_STREAMING_KERNEL ||
      (chooses && streaming_is_faster(args, multiprocessors))) {
    return gemm_stream_sm90(args, multiprocessors);
  }
  Sp24GemmArgs hopper = args;
  hopper.kernel -= 1;
  return gemm_sm90(hopper);
}

}  // namespace
}  // namespace sp24

int sp24_interface_version() { return SP24_INTERFACE_VERSION; }

int sp24_gemm_kernel_count() { return 1 + sp24::gemm_sm90_kernel_count(); }

const char* sp24_sparsify(const Sp24SparsifyArgs* args) {
  return sp24::on_device(sp24::sparsify, *args);
}

const char* sp24_prepare(const Sp24PrepareArgs* args) {
  return sp24::on_device(sp24::prepare, *args);
}

const char* sp24_apply_mask(const Sp24ApplyMaskArgs* args) {
  return sp24::on_device(sp24::apply_mask, *args);
}

const char* sp24_unpack(const Sp24UnpackArgs* args) { return sp24::on_device(sp24::unpack, *args); }

const char* sp24_gemm(const Sp24GemmArgs* args) { return sp24::on_device(sp24::gemm, *args); }
