// Running a program: the one entry point for every launch.
#include <cstring>

#include "api.h"
#include "common.cuh"
#include "driver.h"

namespace sp24 {
namespace {

const uint64_t* words_after(const auto* header) {
  return reinterpret_cast<const uint64_t*>(header + 1);
}

template <class Args>
Status call(Status (*launcher)(const Args&), const Sp24Launch* launch, const Sp24Queue* queue) {
  constexpr int kWords = (sizeof(Args) - sizeof(Sp24Queue)) / 8;
  if (launch->words != kWords) return "a launch has the wrong number of arguments";
  struct {
    Sp24Queue queue;
    uint64_t words[kWords];
  } filled = {*queue};
  for (int i = 0; i < kWords; ++i) {
    const uint64_t word = words_after(launch)[i];
    const bool is_relative = launch->relative >> i & 1;
    filled.words[i] = is_relative ? words_after(queue)[word >> 48] + (word << 16 >> 16) : word;
  }
  Args args;
  std::memcpy(&args, &filled, sizeof(args));
  return launcher(args);
}

Status dispatch(const Sp24Launch* launch, const Sp24Queue* queue) {
  switch (launch->operation) {
    case SP24_SPARSIFY: return call(sparsify, launch, queue);
    case SP24_PREPARE: return call(prepare, launch, queue);
    case SP24_COPY: return call(copy, launch, queue);
    case SP24_UNPACK: return call(unpack, launch, queue);
    case SP24_SCALE: return call(fp8_scale, launch, queue);
    case SP24_SUM: return call(sum, launch, queue);
    case SP24_GEMM: return call(gemm, launch, queue);
    case SP24_DENSE_GEMM: return call(dense_gemm, launch, queue);
    case SP24_SELECT_MASKS: return call(select_masks, launch, queue);
    case SP24_DECAY: return call(decay, launch, queue);
    case SP24_TALLY: return call(tally, launch, queue);
    case SP24_ACTIVATE: return call(activate, launch, queue);
    case SP24_ADD: return call(add, launch, queue);
    case SP24_GROUPED_GEMM: return call(grouped_gemm, launch, queue);
    case SP24_GATHER: return call(gather, launch, queue);
    case SP24_COMBINE: return call(combine, launch, queue);
    case SP24_SCORE_GRADIENTS: return call(score_gradients, launch, queue);
    case SP24_DIVERGENCE: return call(divergence, launch, queue);
    case SP24_MERGE: return call(merge, launch, queue);
    case SP24_SPLIT: return call(split, launch, queue);
    case SP24_REFRESH: return call(refresh, launch, queue);
    case SP24_CAST_ROWS: return call(cast_rows, launch, queue);
    case SP24_LOG_SUM_EXP: return call(log_sum_exp, launch, queue);
    case SP24_LOSS_GRADIENT: return call(loss_gradient, launch, queue);
    case SP24_NORM: return call(norm, launch, queue);
    case SP24_CAST_MERGED: return call(cast_merged, launch, queue);
    default: return "there is no such operation";
  }
}

}  // namespace
}  // namespace sp24

int sp24_interface_version() { return SP24_INTERFACE_VERSION; }

int sp24_gemm_kernel_count() { return 1 + sp24::gemm_sm90_kernel_count(); }

// A context that is current on the right device stays so: it may be a green one, whose default
// stream is its own. Autograd also calls from threads that have no context yet. Saving the context
// rather than the device index avoids creating one on device 0 merely to go back to it.
const char* sp24_run(const Sp24Launch* launch, const Sp24Queue* queue) {
  using namespace sp24;
  static const auto set_context = SP24_DRIVER_FUNCTION(cuCtxSetCurrent);
  if (!set_context) return "no NVIDIA driver for CUDA 13 (580 or newer) was found";

  const CUcontext previous = current_context();
  int device = -1;
  if (previous) SP24_TRY(check(cudaGetDevice(&device)));
  const bool switches = device != queue->device;
  Status status = switches ? check(cudaSetDevice(static_cast<int>(queue->device))) : nullptr;
  while (!status && launch->operation != SP24_END) {
    status = dispatch(launch, queue);
    launch = reinterpret_cast<const Sp24Launch*>(words_after(launch) + launch->words);
  }
  if (previous && switches) set_context(previous);
  return status;
}
