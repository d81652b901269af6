// Defining a library's function with no more of its parameters than we read. All of NVIDIA's
// libraries return 0 for success.
#pragma once

#include <cstdlib>

#include "timeline.h"

// The C++ name differs from the symbol, so that it does not clash with a header's declaration.
#define DEFINE(name, ...)                      \
  int stub_##name(__VA_ARGS__) __asm__(#name); \
  int stub_##name(__VA_ARGS__)

// These are weak, so that a function written by hand replaces the one that stubs.py makes.
#define WEAK __attribute__((weak))
#define SUCCEEDS(name) WEAK DEFINE(name) { return 0; }
#define LAUNCHES(name) WEAK DEFINE(name) { return vgpu::launch() ? 0 : (vgpu::lacking = #name, 1); }
#define LACKS(name) WEAK DEFINE(name) { return vgpu::lacking = #name, 1; }
#define CREATES(name) WEAK DEFINE(name, void** handle) { return !(*handle = std::calloc(1, 128)); }
