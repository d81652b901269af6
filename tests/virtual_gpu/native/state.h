// The timeline's state, for the stand-in of the CUDA runtime. Hold `lock` to use it.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <set>
#include <vector>

#include "timeline.h"

struct CUgraph_st {
  std::vector<vgpu::Work> work;
};

// `Counts` in __init__.py.
struct Counts {
  std::atomic<long> launches, waits, to_device, to_host;
};
extern "C" Counts vgpu_counts;

namespace vgpu {

struct Timeline {
  std::recursive_mutex lock;
  long queued = 0;   // how much work the host has queued
  long reached = 0;  // how much of it the host may know to be done
  std::multimap<long, Work> arrivals;
  CUgraph_st* graph = nullptr;  // the one being captured
  std::set<void*> capturing;    // its streams

  void reach(long time);
};

// Never destroyed, since torch frees memory and events while the process exits.
Timeline& timeline();

}  // namespace vgpu
