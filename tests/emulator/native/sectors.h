// Counts the 32-byte sectors that a GPU would move for the vector accesses of each warp.
//
// The n-th vector access of each lane is taken to be one instruction, so the count is right only
// where the lanes of a warp take the same branches.
#pragma once

#include <cstdint>
#include <set>
#include <tuple>

#include "blocks.h"

namespace sectors {

constexpr int kBytes = 32;

bool enabled;
long used;  // bytes that the threads of this block asked for
int accesses[blocks::kMaxThreads];
std::set<std::tuple<int, int, uintptr_t>> moved;  // by warp, instruction and sector

void start_block() {
  if (!enabled) return;
  used = 0;
  moved.clear();
  for (int& count : accesses) count = 0;
}

}  // namespace sectors

void emulator_vector(const void* address, unsigned bytes) {
  const auto at = reinterpret_cast<uintptr_t>(address);
  const auto stacks = reinterpret_cast<uintptr_t>(blocks::stacks);
  if (!sectors::enabled || at - stacks < blocks::kMaxThreads * blocks::kStackBytes) return;
  const int thread = blocks::thread;
  sectors::used += bytes;
  sectors::moved.insert({thread / 32, sectors::accesses[thread]++, at / sectors::kBytes});
}
