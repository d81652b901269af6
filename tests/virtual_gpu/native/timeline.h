// The one timeline that all devices and streams share.
//
// Values are computed as soon as work is queued, unless a graph is being captured. Only what the
// host can learn is late: events, and copies into pinned memory, arrive VGPU_LAG launches later or
// when the host waits.
#pragma once

#include <functional>

namespace vgpu {

using Work = std::function<void()>;

// VGPU_INSTANT=1: no value is ever computed, and whatever the host reads from a device is zero.
extern const bool instant;

// Above 0 while one of torch's CUDA kernels runs for its checks and allocations alone. Its launches
// then do nothing, and its copies must not touch memory.
extern thread_local int dry;

// The function that this thread last called in vain, because the virtual GPU has no stand-in.
extern thread_local const char* lacking;

long setting(const char* name, long usual);

// Count a launch. False outside a dry run, where nobody would compute its values.
bool launch();
void tick();

// Do this now, or record it if the stream is being captured.
void enqueue(void* stream, Work work);

// Do this once the host has reason to know that the device got here.
void on_arrival(Work work);

}  // namespace vgpu

extern "C" {
int vgpu_is_capturing(void* stream);
void vgpu_count_launch();
}
