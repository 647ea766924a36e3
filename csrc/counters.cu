// Giving each stream, and each stream of a captured graph, counters of its own.
#include <map>
#include <mutex>
#include <tuple>
#include <vector>

#include "counters.cuh"

namespace sp24 {
namespace {

constexpr int kSlots = 1 << 14;
__device__ Counters slots[kSlots];

// A device, a stream, and a capture or 0.
using User = std::tuple<int64_t, void*, unsigned long long>;

struct Loan {
  int slot;
  Counters* counters;
};

struct Lender {
  std::mutex mutex;
  std::map<User, Loan> loans;
  std::vector<int> returned;
};

// Never destroyed: a graph may go after the library's static objects have.
Lender& lender = *new Lender;

void give_back(void* user) {
  const std::lock_guard lock(lender.mutex);
  lender.returned.push_back(lender.loans.extract(*static_cast<User*>(user)).mapped().slot);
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
  const User user{queue.device, queue.stream, is_capturing ? capture + 1 : 0};

  std::unique_lock lock(lender.mutex);
  if (const auto known = lender.loans.find(user); known != lender.loans.end()) {
    counters = known->second.counters;
    return nullptr;
  }
  lock.unlock();  // CUDA may wait for a thread that is in give_back
  SP24_TRY(check(cudaGetSymbolAddress(reinterpret_cast<void**>(&counters), slots)));

  lock.lock();
  const int slot = lender.returned.empty() ? lender.loans.size() : lender.returned.back();
  if (slot == kSlots) return "over 16,384 streams and CUDA graphs are alive; delete some graphs";
  const auto [loan, is_new] = lender.loans.try_emplace(user, Loan{slot, counters + slot});
  if (is_new && !lender.returned.empty()) lender.returned.pop_back();
  counters = loan->second.counters;
  lock.unlock();
  return is_new && is_capturing ? give_back_with(graph, user) : nullptr;
}

}  // namespace sp24
