// What emulated kernels and the fake driver know of each other.
#pragma once

struct EmulatedKernel {
  void (*run)(const void* args);
  unsigned argument_bytes;
  unsigned max_threads;
};

struct uint3 {
  unsigned x, y, z;
};

extern "C" {
extern uint3 threadIdx, blockIdx, blockDim, gridDim;

void emulator_barrier(int line);
unsigned long long emulator_shuffle(unsigned mask, unsigned long long value, int source);
unsigned emulator_ballot(unsigned mask, int vote);
void emulator_atomic(const void* address, unsigned bytes);
void emulator_vector(const void* address, unsigned bytes);
}
