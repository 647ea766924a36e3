// Launching one configuration of the Hopper GEMM.
#pragma once

#include <algorithm>
#include <climits>
#include <map>

#include "driver.h"
#include "gemm/mainloop_sm90.cuh"

namespace sp24::sm90 {

constexpr int kBandRows = 4096;

// Maps a row-major matrix for boxes 128 bytes wide. Loads past its edge give zeros, and stores
// past it are dropped.
inline Status map_matrix(CUtensorMap& map, const void* data, int element_bytes, int64_t rows,
                         int64_t cols, int64_t row_stride, int box_rows) {
  static const auto encode = SP24_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
  if (!encode) return "the driver cannot encode tensor maps";
  const cuuint64_t sizes[] = {cuuint64_t(cols), cuuint64_t(rows)};
  const cuuint64_t stride_bytes[] = {cuuint64_t(row_stride) * element_bytes};
  const cuuint32_t box[] = {cuuint32_t(kLineBytes / element_bytes), cuuint32_t(box_rows)};
  const cuuint32_t steps[] = {1, 1};
  const auto type =
      element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  const CUresult result =
      encode(&map, type, 2, const_cast<void*>(data), sizes, stride_bytes, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? nullptr : "the copy engine cannot address an operand";
}

// All but the tiles along n.
template <class C>
Problem problem_of(const Sp24GemmArgs& args) {
  Problem p = {args};
  p.m_blocks = ceil_div(args.m, kBlock);
  p.k_steps = ceil_div(args.k, C::kDepth);
  p.blocks_per_row = p.k_steps * C::F::kBlocksPerStage;
  p.m_tiles = ceil_div(args.m, kM * C::kCluster);
  p.band = ceil_div(p.m_tiles, ceil_div(args.m, kBandRows));
  return p;
}

// `tiles` is a bound where only the GPU knows their number. A dense S has been mapped already.
template <class C>
Status launch(Problem p, int64_t tiles, int multiprocessors, Maps maps = {}) {
  const Sp24GemmArgs& args = p.args;
  const auto kernel = sp24_gemm_sm90_kernel<C>;

  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeClusterDimension;
  attributes[0].val.clusterDim = {C::kCluster, 1, 1};
  attributes[1].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[1].val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {dim3(C::kCluster), dim3(kThreads),
                               C::kSharedBytes,   static_cast<cudaStream_t>(args.queue.stream),
                               attributes,        2};

  // By context, as a green one has only some of its device's SMs.
  static thread_local std::map<CUcontext, int> resident_clusters;
  int& resident = resident_clusters[current_context()];
  if (resident == 0) {
    SP24_TRY(check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                        C::kSharedBytes)));
    SP24_TRY(check(cudaOccupancyMaxActiveClusters(&resident, kernel, &config)));
    if (resident == 0) return "the GEMM does not fit on this device";
  }

  if (tiles > INT_MAX) return "the GEMM is too large";
  p.tiles = tiles;
  const int clusters = std::min({int(tiles), resident, multiprocessors / C::kCluster});
  config.gridDim = dim3(clusters * C::kCluster);
  if (tiles > clusters || C::kGroups == Groups::kAlongM || C::kGroups == Groups::kAlongN) {
    SP24_TRY(find_counters(args.queue, p.counters));
  }

  constexpr int kBytes = sizeof(typename C::Dense);
  const int further = C::kGroups == Groups::kAlongM ? (p.groups - 1) * kBlock : 0;  // of a stack
  const int64_t n = args.n + further * p.group_row_blocks, k = args.k + further * p.group_k_blocks;
  SP24_TRY(C::kDenseTransposed ? map_matrix(maps.dense, args.dense, kBytes, k, n, args.dense_stride,
                                            kBlock / C::kCluster)
                               : map_matrix(maps.dense, args.dense, kBytes, n, k, args.dense_stride,
                                            C::kN / C::kCluster));
  if (args.out_dtype != SP24_FP32) {
    SP24_TRY(map_matrix(maps.out, args.out, 2,
                        args.splits * (args.out_transposed ? args.n : args.m),
                        args.out_transposed ? args.m : args.n, args.out_stride, kBlock));
  }
  return check(cudaLaunchKernelEx(&config, kernel, maps, p));
}

}  // namespace sp24::sm90
