// A stand-in for NCCL's collectives, over shared memory. torch's own process group runs on it.
//
// A call returns when all ranks have made it, so ranks that order their calls differently hang
// here where NCCL might not.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <map>
#include <random>
#include <thread>
#include <vector>

#include "stubs.h"

namespace nccl {

enum Result { kSuccess = 0, kSystemError = 2, kInvalidArgument = 4 };
enum Type { kInt8, kUint8, kInt32, kUint32, kInt64, kUint64, kHalf, kFloat, kDouble, kBFloat16 };
enum Operation { kSum, kProduct, kMax, kMin, kAverage };

constexpr size_t kItemBytes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
constexpr size_t kSlotBytes = 1 << 18;
constexpr int kMaxRanks = 8;
constexpr int kNoColor = -1;
constexpr auto kPatience = std::chrono::minutes(5);

struct UniqueId {
  char name[128];
};

struct Mailbox {
  std::atomic<bool> full;
  char content[kSlotBytes];
};

struct Shared {
  std::atomic<long> arrivals;
  char slots[kMaxRanks][kSlotBytes];
  Mailbox mail[kMaxRanks][kMaxRanks];  // by sender, then receiver
};

struct Communicator {
  Shared* shared;
  int rank, size;
  long barriers = 0;
  std::atomic<bool> aborted = false;

  bool wait_until(const std::function<bool()>& done) {
    const auto deadline = std::chrono::steady_clock::now() + kPatience;
    for (; !done(); usleep(20))
      if (aborted || std::chrono::steady_clock::now() > deadline) return false;
    return true;
  }

  bool barrier() {
    const long everyone = ++barriers * size;
    ++shared->arrivals;
    return wait_until([&] { return shared->arrivals >= everyone; });
  }

  bool transfer(Mailbox& box, char* data, size_t bytes, bool sending) {
    for (size_t start = 0; start < bytes; start += kSlotBytes) {
      const size_t part = std::min(kSlotBytes, bytes - start);
      if (!wait_until([&] { return box.full != sending; })) return false;
      if (sending) std::memcpy(box.content, data + start, part);
      else std::memcpy(data + start, box.content, part);
      box.full = sending;
    }
    return true;
  }

  // Every rank's `bytes` bytes, one after the other. Empty if a rank never came.
  std::vector<char> gather(const void* mine, size_t bytes) {
    std::vector<char> all(bytes * size);
    for (size_t start = 0; start < bytes; start += kSlotBytes) {
      const size_t part = std::min(kSlotBytes, bytes - start);
      if (mine) std::memcpy(shared->slots[rank], static_cast<const char*>(mine) + start, part);
      if (!barrier()) return {};
      for (int peer = 0; peer < size; ++peer)
        std::memcpy(&all[peer * bytes + start], shared->slots[peer], part);
      if (!barrier()) return {};
    }
    return all;
  }
};

struct BFloat16 {
  uint16_t bits;

  BFloat16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

// Combine `count` items of each rank, which lie `stride` items apart. Each sum is rounded to T.
template <class T>
void reduce(void* target, const char* source, size_t count, size_t stride, int ranks, int how) {
  const T* items = reinterpret_cast<const T*>(source);
  for (size_t i = 0; i < count; ++i) {
    const auto item = [&](int rank) {
      return how == kAverage ? T(items[rank * stride + i] / ranks) : items[rank * stride + i];
    };
    T total = item(0);
    for (int rank = 1; rank < ranks; ++rank)
      total = how == kProduct ? T(total * item(rank))
              : how == kMax   ? std::max(total, item(rank))
              : how == kMin   ? std::min(total, item(rank))
                              : T(total + item(rank));
    static_cast<T*>(target)[i] = total;
  }
}

constexpr decltype(&reduce<float>) kReduce[] = {
    reduce<int8_t>,   reduce<uint8_t>,  reduce<int32_t>, reduce<uint32_t>, reduce<int64_t>,
    reduce<uint64_t>, reduce<_Float16>, reduce<float>,   reduce<double>,   reduce<BFloat16>};

// Inside a group, one thread may speak for several ranks, as DataParallel's does. Only the
// calls of one queue keep their order: a rank's collectives, or its use of one mailbox.
using Queue = std::pair<Communicator*, const void*>;
thread_local int group_depth;
thread_local std::map<Queue, std::vector<std::function<bool()>>> grouped;

int run_group() {
  std::atomic<bool> complete = true;
  {
    std::vector<std::jthread> ranks;
    for (const auto& [_, calls] : grouped)
      ranks.emplace_back([&complete, &calls] {
        for (const auto& call : calls) complete = complete && call();
      });
  }
  grouped.clear();
  return complete ? kSuccess : kSystemError;
}

int enqueue(Queue queue, size_t count, int type, void* stream, std::function<bool()> call) {
  if (type > kBFloat16) return vgpu::lacking = "fp8 in NCCL", kInvalidArgument;
  if (vgpu_is_capturing(stream)) return vgpu::lacking = "NCCL in a graph", kInvalidArgument;
  vgpu_count_launch();
  if (vgpu::instant || !count) return kSuccess;
  grouped[queue].push_back(std::move(call));
  return group_depth ? kSuccess : run_group();
}

// Offer `count` items, and hand those of all ranks to `finish`.
int collective(Communicator* comm, const void* mine, size_t count, int type, void* stream,
               std::function<void(const char*)> finish) {
  return enqueue({comm, nullptr}, count, type, stream, [=] {
    const std::vector<char> all = comm->gather(mine, count * kItemBytes[type]);
    if (!all.empty()) finish(all.data());
    return !all.empty();
  });
}

int point_to_point(char* data, size_t count, int type, int peer, Communicator* comm, void* stream,
                   bool sending) {
  auto& mail = comm->shared->mail;
  Mailbox* box = sending ? &mail[comm->rank][peer] : &mail[peer][comm->rank];
  return enqueue({comm, box}, count, type, stream,
                 [=] { return comm->transfer(*box, data, count * kItemBytes[type], sending); });
}

Shared* map_shared(int file) {
  const int flags = MAP_SHARED | (file < 0 ? MAP_ANONYMOUS : 0);
  return static_cast<Shared*>(mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, flags, file, 0));
}

int join(Communicator** comm, int size, const UniqueId& id, int rank) {
  if (size > kMaxRanks) return kInvalidArgument;
  const int file = shm_open(id.name, O_CREAT | O_RDWR, 0600);
  if (file < 0 || ftruncate(file, sizeof(Shared))) return kSystemError;
  *comm = new Communicator{map_shared(file), rank, size};
  close(file);
  const bool joined = (*comm)->barrier();
  shm_unlink(id.name);
  return joined ? kSuccess : kSystemError;
}

}  // namespace nccl

using namespace nccl;

// Communicators

DEFINE(ncclGetUniqueId, UniqueId* id) {
  *id = {};
  snprintf(id->name, sizeof id->name, "/virtual-gpu-%d-%x", getpid(), std::random_device()());
  return kSuccess;
}

DEFINE(ncclCommInitRank, Communicator** comm, int size, UniqueId id, int rank) {
  return join(comm, size, id, rank);
}

DEFINE(ncclCommInitRankConfig, Communicator** comm, int size, UniqueId id, int rank) {
  return join(comm, size, id, rank);
}

DEFINE(ncclCommInitAll, Communicator** comms, int size) {
  Shared* shared = map_shared(-1);
  for (int rank = 0; rank < size; ++rank) comms[rank] = new Communicator{shared, rank, size};
  return kSuccess;
}

// Ranks of one color form a communicator, in the order of their keys, then of their old ranks.
DEFINE(ncclCommSplit, Communicator* parent, int color, int key, Communicator** comm) {
  struct Request {
    int color, key, rank;
    UniqueId id;
  } mine{color, key, parent->rank};
  stub_ncclGetUniqueId(&mine.id);
  *comm = nullptr;
  const std::vector<char> all = parent->gather(&mine, sizeof mine);
  if (all.empty()) return kSystemError;
  if (color == kNoColor) return kSuccess;
  std::vector<Request> members(parent->size);
  std::memcpy(members.data(), all.data(), all.size());
  std::erase_if(members, [&](const Request& other) { return other.color != color; });
  std::ranges::stable_sort(members, {}, &Request::key);
  const auto place = std::ranges::find(members, parent->rank, &Request::rank);
  return join(comm, members.size(), members.front().id, place - members.begin());
}

DEFINE(ncclCommCount, const Communicator* comm, int* size) { return *size = comm->size, kSuccess; }
DEFINE(ncclCommUserRank, const Communicator* comm, int* rank) { return *rank = comm->rank, kSuccess; }
DEFINE(ncclCommGetAsyncError, const Communicator*, int* error) { return *error = kSuccess; }
DEFINE(ncclCommAbort, Communicator* comm) { return comm->aborted = true, kSuccess; }
DEFINE(ncclCommFinalize) { return kSuccess; }
DEFINE(ncclCommDestroy) { return kSuccess; }
DEFINE(ncclGroupStart) { return ++group_depth, kSuccess; }
DEFINE(ncclGroupEnd) { return --group_depth ? kSuccess : run_group(); }

extern "C" const char* ncclGetLastError() { return vgpu::lacking ? vgpu::lacking : ""; }

// Collectives

DEFINE(ncclBroadcast, const void* from, void* to, size_t count, int type, int root,
       Communicator* comm, void* stream) {
  return collective(comm, comm->rank == root ? from : nullptr, count, type, stream, [=](auto all) {
    std::memcpy(to, all + root * count * kItemBytes[type], count * kItemBytes[type]);
  });
}

DEFINE(ncclBcast, void* data, size_t count, int type, int root, Communicator* comm, void* stream) {
  return stub_ncclBroadcast(data, data, count, type, root, comm, stream);
}

DEFINE(ncclAllGather, const void* from, void* to, size_t count, int type, Communicator* comm,
       void* stream) {
  return collective(comm, from, count, type, stream, [=](auto all) {
    std::memcpy(to, all, comm->size * count * kItemBytes[type]);
  });
}

DEFINE(ncclReduce, const void* from, void* to, size_t count, int type, int how, int root,
       Communicator* comm, void* stream) {
  return collective(comm, from, count, type, stream, [=](auto all) {
    if (comm->rank == root) kReduce[type](to, all, count, count, comm->size, how);
  });
}

DEFINE(ncclAllReduce, const void* from, void* to, size_t count, int type, int how,
       Communicator* comm, void* stream) {
  return stub_ncclReduce(from, to, count, type, how, comm->rank, comm, stream);
}

DEFINE(ncclReduceScatter, const void* from, void* to, size_t count, int type, int how,
       Communicator* comm, void* stream) {
  const size_t whole = count * comm->size;
  return collective(comm, from, whole, type, stream, [=](auto all) {
    kReduce[type](to, all + comm->rank * count * kItemBytes[type], count, whole, comm->size, how);
  });
}

// Point to point

DEFINE(ncclSend, char* from, size_t count, int type, int peer, Communicator* comm, void* stream) {
  return point_to_point(from, count, type, peer, comm, stream, true);
}

DEFINE(ncclRecv, char* to, size_t count, int type, int peer, Communicator* comm, void* stream) {
  return point_to_point(to, count, type, peer, comm, stream, false);
}
