// Giving each stream, and each stream of a captured graph, counters of its own.
#include <map>
#include <mutex>
#include <tuple>
#include <vector>

#include "counters.cuh"
#include "driver.h"

namespace sp24 {
namespace {

constexpr int kSlots = 1 << 14;
__device__ Counters slots[kSlots];

// A context, a stream, and a capture or 0.
using User = std::tuple<CUcontext, void*, unsigned long long>;

struct Claim {
  int slot;
  Counters* counters;
};

struct Pool {
  std::mutex mutex;
  std::map<User, Claim> claims;
  std::vector<int> returned;
};

// Never destroyed: a graph may go after the library's static objects have.
Pool& pool = *new Pool;

void give_back(void* user) {
  const std::lock_guard lock(pool.mutex);
  pool.returned.push_back(pool.claims.extract(*static_cast<User*>(user)).mapped().slot);
  delete static_cast<User*>(user);
}

Status give_back_with(cudaGraph_t graph, const User& user) {
  cudaUserObject_t object;
  SP24_TRY(check(
      cudaUserObjectCreate(&object, new User(user), give_back, 1, cudaUserObjectNoDestructorSync)));
  return check(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove));
}

}  // namespace

Status find_counters(const Sp24Queue& queue, Counters*& counters) {
  cudaStreamCaptureStatus status;
  unsigned long long capture = 0;
  cudaGraph_t graph = nullptr;
  SP24_TRY(check(cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(queue.stream), &status,
                                          &capture, &graph)));
  const bool is_capturing = status == cudaStreamCaptureStatusActive;
  const User user{current_context(), queue.stream, is_capturing ? capture + 1 : 0};

  std::unique_lock lock(pool.mutex);
  if (const auto known = pool.claims.find(user); known != pool.claims.end()) {
    counters = known->second.counters;
    return nullptr;
  }
  lock.unlock();  // CUDA may wait for a thread that is in give_back
  SP24_TRY(check(cudaGetSymbolAddress(reinterpret_cast<void**>(&counters), slots)));

  lock.lock();
  const int slot = pool.returned.empty() ? pool.claims.size() : pool.returned.back();
  if (slot == kSlots) return "over 16,384 streams and CUDA graphs are alive; delete some graphs";
  const auto [claim, is_new] = pool.claims.try_emplace(user, Claim{slot, counters + slot});
  if (is_new && !pool.returned.empty()) pool.returned.pop_back();
  counters = claim->second.counters;
  lock.unlock();
  return is_new && is_capturing ? give_back_with(graph, user) : nullptr;
}

}  // namespace sp24
