// Launching one configuration of the Hopper GEMM.
#pragma once

#include <algorithm>
#include <atomic>
#include <climits>

#include "driver.h"
#include "gemm_sm90.cuh"

namespace sp24::sm90 {

constexpr int kMaxDevices = 64;
constexpr int kBandRows = 2048;

// Maps a row-major matrix for boxes of 64 columns. Loads past its edge give zeros, and stores
// past it are dropped.
inline Status map_matrix(CUtensorMap& map, const void* data, int64_t rows, int64_t cols,
                         int64_t row_stride, int box_rows) {
  static const auto encode = SP24_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
  if (!encode) return "the driver cannot encode tensor maps";
  const cuuint64_t sizes[] = {cuuint64_t(cols), cuuint64_t(rows)};
  const cuuint64_t stride_bytes[] = {cuuint64_t(row_stride) * 2};
  const cuuint32_t box[] = {kBlock, cuuint32_t(box_rows)}, steps[] = {1, 1};
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<void*>(data), sizes, stride_bytes,
             box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? nullptr : "the copy engine cannot address an operand";
}

template <class T, class C, bool kDenseTransposed>
Status launch(const Sp24GemmArgs& args, int band_rows = kBandRows) {
  const auto kernel = sp24_gemm_sm90_kernel<T, C, kDenseTransposed>;

  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeClusterDimension;
  attributes[0].val.clusterDim = {C::kCluster, 1, 1};
  attributes[1].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[1].val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {dim3(C::kCluster), dim3(C::kThreads),
                               C::kSharedBytes,   static_cast<cudaStream_t>(args.queue.stream),
                               attributes,        2};

  static std::atomic<int> resident_clusters[kMaxDevices];
  if (args.queue.device >= kMaxDevices) return "the device index is too large";
  int clusters = resident_clusters[args.queue.device];
  if (clusters == 0) {
    SP24_TRY(check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                        C::kSharedBytes)));
    SP24_TRY(check(cudaOccupancyMaxActiveClusters(&clusters, kernel, &config)));
    if (clusters == 0) return "the GEMM does not fit on this device";
    resident_clusters[args.queue.device] = clusters;
  }

  Problem p;
  p.packed = static_cast<const uint8_t*>(args.packed);
  p.bias = args.bias;
  p.m = args.m;
  p.n = args.n;
  p.m_blocks = ceil_div(args.m, kBlock);
  p.k_blocks = ceil_div(args.k, kBlock);
  p.m_tiles = ceil_div(args.m, C::kM * C::kClusterM);
  p.n_tiles = ceil_div(args.n, C::kN * C::kClusterN);
  p.band = ceil_div(p.m_tiles, ceil_div(args.m, band_rows));
  p.bias_is_fp32 = args.bias_dtype == SP24_FP32;
  p.out_transposed = args.out_transposed;
  const int64_t tiles = int64_t{p.m_tiles} * p.n_tiles;
  if (tiles > INT_MAX) return "the product is too large";
  config.gridDim = dim3(std::min<int64_t>(tiles, clusters) * C::kCluster);

  CUtensorMap dense_map, out_map;
  SP24_TRY(kDenseTransposed ? map_matrix(dense_map, args.dense, args.k, args.n, args.dense_stride,
                                         kBlock / C::kClusterM)
                            : map_matrix(dense_map, args.dense, args.n, args.k, args.dense_stride,
                                         C::kN / C::kClusterM));
  SP24_TRY(args.out_transposed
               ? map_matrix(out_map, args.out, args.n, args.m, args.out_stride, kBlock)
               : map_matrix(out_map, args.out, args.m, args.n, args.out_stride, kBlock));
  return check(cudaLaunchKernelEx(&config, kernel, dense_map, out_map, p));
}

}  // namespace sp24::sm90
