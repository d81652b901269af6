#include <algorithm>
#include <cstdlib>

#include "state.h"

Counts vgpu_counts;

namespace vgpu {

const bool instant = setting("VGPU_INSTANT", 0) == 1;
thread_local int dry = 0;
thread_local const char* lacking = nullptr;

long setting(const char* name, long usual) {
  const char* text = std::getenv(name);
  return text ? std::atol(text) : usual;
}

Timeline& timeline() {
  static auto* one = new Timeline;
  return *one;
}

void Timeline::reach(long time) {
  reached = std::max(reached, time);
  while (!arrivals.empty() && arrivals.begin()->first <= reached)
    arrivals.extract(arrivals.begin()).mapped()();
}

void tick() {
  static const long lag = setting("VGPU_LAG", instant ? 50 : 100000);
  std::lock_guard held(timeline().lock);
  timeline().reach(++timeline().queued - lag);
}

bool launch() {
  if (!dry && !instant) return false;
  vgpu_count_launch();
  return true;
}

void enqueue(void* stream, Work work) {
  if (!vgpu_is_capturing(stream)) return work();
  std::lock_guard held(timeline().lock);
  timeline().graph->work.push_back(std::move(work));
}

void on_arrival(Work work) {
  std::lock_guard held(timeline().lock);
  timeline().arrivals.emplace(++timeline().queued, std::move(work));
}

}  // namespace vgpu

extern "C" {

int vgpu_is_capturing(void* stream) {
  std::lock_guard held(vgpu::timeline().lock);
  return vgpu::timeline().capturing.count(stream);
}

void vgpu_count_launch() {
  ++vgpu_counts.launches;
  vgpu::tick();
}

// Add a launch of one of our own kernels to the graph that is being captured.
void vgpu_record(void (*run)()) {
  std::lock_guard held(vgpu::timeline().lock);
  vgpu::timeline().graph->work.push_back(run);
}

}
