// Finds data races, which running one thread at a time would otherwise hide.
//
// Kernels are compiled with -fsanitize=thread but not linked with its runtime: the hooks that the
// compiler calls on each access are these. Two accesses race if one writes, they are not both
// atomic, and no barrier of one block lies between them.
#pragma once

#include <cstdint>
#include <unordered_map>

#include "blocks.h"

namespace races {

enum Kind { kRead, kWrite, kAtomic };

struct Access {
  long block = -1;  // never accessed
  short thread;
  int barriers;

  bool unordered_with(const Access& now) const {
    return block >= 0 && (block != now.block || (thread != now.thread && barriers == now.barriers));
  }
};

// Two accesses of each kind, by different threads, are enough to contradict any later one.
struct Cell {
  Access seen[3][2];
};

constexpr int kCellBytes = 2;

bool enabled;
long block;
std::unordered_map<uintptr_t, Cell> cells;

void touch(Cell& cell, Kind kind) {
  const Access now = {block, short(blocks::thread), blocks::barriers};
  for (Kind other : {kRead, kWrite, kAtomic})
    if (other != kind || kind == kWrite)
      for (const Access& earlier : cell.seen[other])
        if (earlier.unordered_with(now))
          blocks::fail(earlier.block == block ? "a data race within a block"
                                              : "a data race between blocks");
  cell.seen[kind][cell.seen[kind][0].unordered_with(now)] = now;
}

void note(const void* address, long bytes, Kind kind) {
  if (!enabled || blocks::thread < 0) return;
  const auto start = reinterpret_cast<uintptr_t>(address);
  const auto stacks = reinterpret_cast<uintptr_t>(blocks::stacks);
  if (start - stacks < blocks::kMaxThreads * blocks::kStackBytes) return;
  for (uintptr_t at = start; at < start + bytes; at += kCellBytes)
    touch(cells[at / kCellBytes], kind);
}

// Shared memory belongs to one block.
void forget(const char* address, long bytes) {
  for (long i = 0; enabled && i < bytes; i += kCellBytes)
    cells.erase(reinterpret_cast<uintptr_t>(address + i) / kCellBytes);
}

}  // namespace races

void emulator_atomic(const void* address, unsigned bytes) {
  races::note(address, bytes, races::kAtomic);
}

#define HOOKS(bytes)                                                          \
  void __tsan_read##bytes(void* at) { races::note(at, bytes, races::kRead); } \
  void __tsan_write##bytes(void* at) { races::note(at, bytes, races::kWrite); }

extern "C" {
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void* at, long bytes) { races::note(at, bytes, races::kRead); }
void __tsan_write_range(void* at, long bytes) { races::note(at, bytes, races::kWrite); }
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
}
