// Named wrappers of the Hopper instructions that the GEMM uses.
// Shared-memory operands are 32-bit addresses in the shared window.
#pragma once

#include <cuda.h>

#include "common.cuh"

namespace sp24::sm90 {

// ---- Clusters, grids and warpgroups ----

__device__ inline uint32_t cluster_rank() {
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Unlike a test of the lane index, this lets the compiler know that just one thread goes on.
__device__ inline bool elect_one_lane() {
  uint32_t elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}"
               : "=r"(elected));
  return elected;
}

// Orders no memory accesses but those that publish_barriers() covers.
__device__ inline void cluster_sync() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

// The kernel may start while its predecessor drains, and must not touch global memory before this.
__device__ inline void wait_for_previous_kernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

__device__ inline void let_next_kernel_start() {
  asm volatile("griddepcontrol.launch_dependents;");
}

__device__ inline void warpgroup_sync(int warpgroup) {
  asm volatile("bar.sync %0, 128;" ::"r"(warpgroup + 1) : "memory");
}

// The first `kCount` warpgroups together.
template <int kCount>
__device__ inline void warpgroups_sync() {
  asm volatile("bar.sync %0, %1;" ::"n"(kCount + 1), "n"(kCount * 128) : "memory");
}

template <int kRegisters>
__device__ inline void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ inline void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// ---- Barriers in shared memory ----

__device__ inline void barrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}

__device__ inline void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ inline void barrier_wait(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{\n.reg .pred done;\n"
      "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra retry;\n}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

__device__ inline void barrier_expect_bytes(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

__device__ inline void barrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives at the same barrier in another CTA of the cluster.
__device__ inline void barrier_arrive_at(uint32_t barrier, uint32_t rank) {
  asm volatile(
      "{\n.reg .b32 remote;\n"
      "mapa.shared::cluster.u32 remote, %0, %1;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [remote];\n}" ::"r"(barrier),
      "r"(rank)
      : "memory");
}

__device__ inline uint32_t load_word(uint32_t address) {
  uint32_t word;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

__device__ inline uint4 load_words(uint32_t address) {
  uint4 words;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(address)
               : "memory");
  return words;
}

__device__ inline void store_words(uint32_t address, uint4 words) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words.x),
               "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}

// To global memory. Given an `if`, the compiler would branch, and work out the address behind that.
__device__ inline void store_if(bool condition, uint2* target, uint2 words) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %0, 0;\n@p st.global.v2.u32 [%1], {%2, %3};\n}" ::"r"(
          int{condition}),
      "l"(__cvta_generic_to_global(target)), "r"(words.x), "r"(words.y)
      : "memory");
}

// Writes to another CTA of the cluster, and counts the four bytes on its barrier.
__device__ inline void send_word(uint32_t address, uint32_t word, uint32_t barrier, uint32_t rank) {
  asm volatile(
      "{\n.reg .b32 target, signal;\n"
      "mapa.shared::cluster.u32 target, %0, %3;\n"
      "mapa.shared::cluster.u32 signal, %2, %3;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [target], %1, [signal];\n"
      "}" ::"r"(address),
      "r"(word), "r"(barrier), "r"(rank)
      : "memory");
}

// The same with sixteen bytes.
__device__ inline void send_floats(uint32_t address, float4 values, uint32_t barrier,
                                   uint32_t rank) {
  asm volatile(
      "{\n.reg .b32 target, signal;\n"
      "mapa.shared::cluster.u32 target, %0, %2;\n"
      "mapa.shared::cluster.u32 signal, %1, %2;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 "
      "[target], {%3, %4, %5, %6}, [signal];\n}" ::"r"(address),
      "r"(barrier), "r"(rank), "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w)
      : "memory");
}

// ---- The copy engine ----

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

__device__ inline void load_bytes(uint32_t target, const void* source, int bytes,
                                  uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(target),
      "l"(source), "r"(bytes), "r"(barrier)
      : "memory");
}

// Writes to, and signals, all kCluster CTAs.
template <int kCluster>
__device__ inline void load_box(uint32_t target, const CUtensorMap& map, int col, int row,
                                uint32_t barrier) {
#define SP24_COPY "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
  if constexpr (kCluster > 1) {
    asm volatile(SP24_COPY ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(target),
                 "l"(&map), "r"(col), "r"(row), "r"(barrier), "h"(uint16_t{(1 << kCluster) - 1})
                 : "memory");
  } else {
    asm volatile(SP24_COPY " [%0], [%1, {%2, %3}], [%4];" ::"r"(target), "l"(&map), "r"(col),
                 "r"(row), "r"(barrier)
                 : "memory");
  }
#undef SP24_COPY
}

__device__ inline void store_box(const CUtensorMap& map, int col, int row, uint32_t source) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(col), "r"(row), "r"(source)
      : "memory");
}

// Counts as a store.
__device__ inline void store_nothing() { asm volatile("cp.async.bulk.commit_group;"); }

// Waits until all but the last `kPending` of this thread's stores have read their source.
template <int kPending = 0>
__device__ inline void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Orders this thread's shared-memory accesses before later ones by the copy engine.
__device__ inline void fence_for_copy_engine() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

template <bool kTranspose>
__device__ inline void store_matrices(uint32_t address, const uint32_t* m) {
#define SP24_STORE(MODIFIER)                                         \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" MODIFIER              \
               ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), \
               "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])            \
               : "memory")
  if constexpr (kTranspose) {
    SP24_STORE(".trans");
  } else {
    SP24_STORE("");
  }
#undef SP24_STORE
}

// Of an 8 x 8 matrix of 16-bit values, whose rows lie in the warp's quads.
__device__ inline uint32_t transpose_matrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// ---- Tensor cores ----

// Describes an operand under the 128-byte swizzle, whose 8-line atoms are 1024 bytes apart.
// `panel_bytes`, the distance between 64-wide panels, matters only for a transposed operand.
__device__ inline uint64_t swizzled_operand(uint32_t address, uint32_t panel_bytes,
                                            uint32_t offset) {
  const uint32_t low = ((address & 0x3ffff) >> 4 | panel_bytes >> 4 << 16) + (offset >> 4);
  return low | uint64_t{1024 >> 4} << 32 | uint64_t{1} << 62;
}

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Stops the compiler from moving uses of an accumulator across a wgmma_wait.
template <int kCount>
__device__ inline void pin(float (&accumulator)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(accumulator[i])::"memory");
}

// clang-format off
#define SP24_ACC4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SP24_ACC8(i) SP24_ACC4(i), SP24_ACC4(i + 4)
#define SP24_ACC32(i) SP24_ACC8(i), SP24_ACC8(i + 8), SP24_ACC8(i + 16), SP24_ACC8(i + 24)
#define SP24_REGS8 "%0,%1,%2,%3"
#define SP24_REGS16 SP24_REGS8 ",%4,%5,%6,%7"
#define SP24_REGS32 SP24_REGS16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define SP24_REGS48 SP24_REGS32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define SP24_REGS64 SP24_REGS48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define SP24_REGS96 SP24_REGS64 \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define SP24_REGS128 SP24_REGS96 \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define SP24_REGS160 SP24_REGS128 \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define SP24_REGS192 SP24_REGS160 \
  ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define SP24_REGS256 SP24_REGS192 \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
  ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define SP24_WGMMA(SHAPE_AND_TYPES, TAIL, N, INPUTS, ACCUMULATE, ...)                         \
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, " ACCUMULATE ", 0;\n"                          \
               "wgmma.mma_async.sp.sync.aligned.m64n" #N SHAPE_AND_TYPES                        \
               " {" SP24_REGS##N "}, " INPUTS ", p, 1, 1" TAIL ";\n}"                           \
               : __VA_ARGS__                                                                    \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(metadata),             \
                 "n"(sizeof(A) == 2 ? kHalf : 0), "r"(int{accumulate}), "n"(int{kTransposed}))
#define SP24_WGMMA_WIDTH(N, TRANSPOSE, ...)                                                     \
  if constexpr (kN != N) {}                                                                     \
  else if constexpr (std::is_same_v<A, bf16>) SP24_WGMMA("k32.f32.bf16.bf16", TRANSPOSE, N, __VA_ARGS__); \
  else if constexpr (std::is_same_v<A, fp16>) SP24_WGMMA("k32.f32.f16.f16", TRANSPOSE, N, __VA_ARGS__);   \
  else if constexpr (std::is_same_v<A, e5m2>) SP24_WGMMA("k64.f32.e5m2.e4m3", "", N, __VA_ARGS__);        \
  else if constexpr (std::is_same_v<B, e5m2>) SP24_WGMMA("k64.f32.e4m3.e5m2", "", N, __VA_ARGS__);        \
  else SP24_WGMMA("k64.f32.e4m3.e4m3", "", N, __VA_ARGS__)

// d[64, kN] (+)= a b^T, asynchronously, over 64 bytes of each line of b. A 16-bit metadata word
// covers two such instructions, and kHalf says which this is.
template <class A, class B, int kN, int kHalf, bool kTransposed>
__device__ inline void wgmma_sparse(float* d, const uint32_t (&a)[4], uint32_t metadata,
                                    uint64_t b, bool accumulate) {
  static_assert(kN == 8 || kN == 16 || kN == 48 || (kN % 32 == 0 && kN <= 192) || kN == 256);
  SP24_WGMMA_WIDTH(8, ", %12", "{%4,%5,%6,%7}, %8, %9, %10", "%11",
                   SP24_ACC4(0));
  SP24_WGMMA_WIDTH(16, ", %16", "{%8,%9,%10,%11}, %12, %13, %14", "%15",
                   SP24_ACC8(0));
  SP24_WGMMA_WIDTH(32, ", %24", "{%16,%17,%18,%19}, %20, %21, %22", "%23",
                   SP24_ACC8(0), SP24_ACC8(8));
  SP24_WGMMA_WIDTH(48, ", %32", "{%24,%25,%26,%27}, %28, %29, %30", "%31",
                   SP24_ACC8(0), SP24_ACC8(8), SP24_ACC8(16));
  SP24_WGMMA_WIDTH(64, ", %40", "{%32,%33,%34,%35}, %36, %37, %38", "%39",
                   SP24_ACC32(0));
  SP24_WGMMA_WIDTH(96, ", %56", "{%48,%49,%50,%51}, %52, %53, %54", "%55",
                   SP24_ACC32(0), SP24_ACC8(32), SP24_ACC8(40));
  SP24_WGMMA_WIDTH(128, ", %72", "{%64,%65,%66,%67}, %68, %69, %70", "%71",
                   SP24_ACC32(0), SP24_ACC32(32));
  SP24_WGMMA_WIDTH(160, ", %88", "{%80,%81,%82,%83}, %84, %85, %86", "%87",
                   SP24_ACC32(0), SP24_ACC32(32), SP24_ACC8(64), SP24_ACC8(72));
  SP24_WGMMA_WIDTH(192, ", %104", "{%96,%97,%98,%99}, %100, %101, %102", "%103",
                   SP24_ACC32(0), SP24_ACC32(32), SP24_ACC32(64));
  SP24_WGMMA_WIDTH(256, ", %136", "{%128,%129,%130,%131}, %132, %133, %134", "%135",
                   SP24_ACC32(0), SP24_ACC32(32), SP24_ACC32(64), SP24_ACC32(96));
}

#define SP24_DENSE(SHAPE_AND_TYPES, TAIL, N, INPUTS, ACCUMULATE, ...)                           \
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, " ACCUMULATE ", 0;\n"                          \
               "wgmma.mma_async.sync.aligned.m64n" #N SHAPE_AND_TYPES                           \
               " {" SP24_REGS##N "}, " INPUTS ", p, 1, 1" TAIL ";\n}"                           \
               : __VA_ARGS__                                                                    \
               : "l"(a), "l"(b), "r"(int{accumulate}), "n"(int{kTransposedA}),                  \
                 "n"(int{kTransposedB}))
#define SP24_DENSE_WIDTH(N, TRANSPOSE, ...)                                                     \
  if constexpr (kN != N) {}                                                                     \
  else if constexpr (std::is_same_v<A, bf16>) SP24_DENSE("k16.f32.bf16.bf16", TRANSPOSE, N, __VA_ARGS__); \
  else if constexpr (std::is_same_v<A, fp16>) SP24_DENSE("k16.f32.f16.f16", TRANSPOSE, N, __VA_ARGS__);   \
  else if constexpr (std::is_same_v<A, e5m2>) SP24_DENSE("k32.f32.e5m2.e4m3", "", N, __VA_ARGS__);        \
  else if constexpr (std::is_same_v<B, e5m2>) SP24_DENSE("k32.f32.e4m3.e5m2", "", N, __VA_ARGS__);        \
  else SP24_DENSE("k32.f32.e4m3.e4m3", "", N, __VA_ARGS__)

// The same with a dense a in shared memory, over 32 bytes of each line.
template <class A, class B, int kN, bool kTransposedA, bool kTransposedB>
__device__ inline void wgmma_dense(float* d, uint64_t a, uint64_t b, bool accumulate) {
  static_assert(kN == 128 || kN == 256);
  SP24_DENSE_WIDTH(128, ", %67, %68", "%64, %65", "%66",
                   SP24_ACC32(0), SP24_ACC32(32));
  SP24_DENSE_WIDTH(256, ", %131, %132", "%128, %129", "%130",
                   SP24_ACC32(0), SP24_ACC32(32), SP24_ACC32(64), SP24_ACC32(96));
}
// clang-format on

}  // namespace sp24::sm90
