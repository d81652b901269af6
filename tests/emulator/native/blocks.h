// Runs a block: each thread is a fiber that goes on until it ends or waits for others.
#pragma once

#include <sys/mman.h>
#include <ucontext.h>

#include <string>

#include "machine.h"

uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace blocks {

constexpr int kMaxThreads = 1024;
constexpr long kStackBytes = 256 * 1024 + 1088;  // not a power of two, to spread over the cache

enum class State { kReady, kAtBarrier, kInWarpCall, kDone };

struct Fiber {
  void* context[5];
  bool started;
  State state;
  uint3 index;
  int line;                            // of the barrier
  unsigned mask;                       // of the warp call
  int source;                          // the lane to read, or -1 for a vote
  unsigned long long given, received;
};

Fiber fibers[kMaxThreads];
void* scheduler[5];
char* const stacks = static_cast<char*>(mmap(nullptr, kMaxThreads * kStackBytes,
    PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));

const EmulatedKernel* kernel;
const void* arguments;
int thread = -1;    // the one that runs
int barriers;       // that this block has passed
std::string fault;  // the first of this launch

void fail(const std::string& what) {
  if (fault.empty()) fault = what;
}

// swapcontext would make a system call for each switch.
__attribute__((noipa)) void jump(void** to) { __builtin_longjmp(to, 1); }

__attribute__((noipa)) void switch_to(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void wait(State state) {
  fibers[thread].state = state;
  switch_to(fibers[thread].context, scheduler);
}

void fiber_main() {
  for (;;) {
    kernel->run(arguments);
    wait(State::kDone);
  }
}

__attribute__((noipa)) void start_fiber() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks + thread * kStackBytes, 0, kStackBytes};
  makecontext(&context, fiber_main, 0);
  fibers[thread].started = true;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

void resume(int which) {
  thread = which;
  threadIdx = fibers[which].index;
  fibers[which].started ? switch_to(scheduler, fibers[which].context) : start_fiber();
  thread = -1;
}

// Completes the call of the lanes in `mask`, if all of them have made it.
bool release_lanes(Fiber* warp, int lanes, unsigned mask) {
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) {
    if (!(mask >> lane & 1)) continue;
    if (lane >= lanes || warp[lane].state != State::kInWarpCall || warp[lane].mask != mask)
      return false;
    votes |= unsigned(warp[lane].given != 0) << lane;
  }
  for (int lane = 0; lane < 32; ++lane) {
    if (!(mask >> lane & 1)) continue;
    const int source = warp[lane].source;
    if (source >= 0 && !(mask >> source & 1)) fail("a shuffle reads a lane outside its mask");
    warp[lane].received = source < 0 ? votes : warp[source].given;
    warp[lane].state = State::kReady;
  }
  return mask != 0;
}

// Lets waiting threads go on. False if none can.
bool release(int count) {
  bool any = false;
  for (int i = 0; i < count; ++i)
    if (fibers[i].state == State::kInWarpCall)
      any |= release_lanes(fibers + i / 32 * 32, count - i / 32 * 32, fibers[i].mask);
  if (any) return true;
  for (int i = 0; i < count; ++i)
    if (fibers[i].state != State::kAtBarrier || fibers[i].line != fibers[0].line) return false;
  for (int i = 0; i < count; ++i) fibers[i].state = State::kReady;
  ++barriers;
  return true;
}

void run(bool reversed) {
  const int count = blockDim.x * blockDim.y * blockDim.z;
  for (unsigned i = 0; i < unsigned(count); ++i) {
    fibers[i].state = State::kReady;
    fibers[i].index = {i % blockDim.x, i / blockDim.x % blockDim.y, i / blockDim.x / blockDim.y};
  }
  barriers = 0;
  do {
    for (int i = 0; i < count; ++i) {
      const int which = reversed ? count - 1 - i : i;
      if (fibers[which].state == State::kReady) resume(which);
    }
  } while (release(count));
  for (int i = 0; i < count; ++i) {
    if (fibers[i].state == State::kDone) continue;
    fail(fibers[i].state == State::kAtBarrier ? "not every thread reaches the barrier"
                                              : "not every lane of the mask makes the warp call");
    fibers[i].started = false;
  }
}

unsigned long long warp_call(unsigned mask, unsigned long long value, int source) {
  Fiber& self = fibers[thread];
  self.mask = mask;
  self.given = value;
  self.source = source;
  wait(State::kInWarpCall);
  return self.received;
}

}  // namespace blocks

void emulator_barrier(int line) {
  blocks::fibers[blocks::thread].line = line;
  blocks::wait(blocks::State::kAtBarrier);
}

unsigned long long emulator_shuffle(unsigned mask, unsigned long long value, int source) {
  return blocks::warp_call(mask, value, source);
}

unsigned emulator_ballot(unsigned mask, int vote) { return blocks::warp_call(mask, vote != 0, -1); }
