// Driver functions, looked up at run time so that the library loads on a machine with no driver.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

namespace sp24 {

// Null if there is no usable driver.
template <class Function>
Function* driver_function(const char* name) {
  constexpr unsigned kSignatureVersion = 12000;
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion(name, &function, kSignatureVersion, cudaEnableDefault, nullptr);
  return reinterpret_cast<Function*>(function);
}

#define SP24_DRIVER_FUNCTION(name) ::sp24::driver_function<decltype(name)>(#name)

// Null if this thread has none. It needs a driver.
inline CUcontext current_context() {
  static const auto get_context = SP24_DRIVER_FUNCTION(cuCtxGetCurrent);
  CUcontext context = nullptr;
  get_context(&context);
  return context;
}

}  // namespace sp24
