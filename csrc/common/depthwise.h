// Depthwise Conv3d. The output and the input's gradient are one correlation, summed in Wide<T>:
//
//   target[n, c, m, p] = bias[c, m] + sum over i and taps t of weight[t, m or i, c] *
//                        source[n, c, i, (p * stride + origin + t * dilation) / spacing]
//
// A position that is out of range, or that the spacing does not divide, reads as zero. A channel
// multiplier is the number of copies m of the target in forward, and of copies i of the source for
// the gradient, which also reverses the taps and has the convolution's stride as its spacing.
//
// The filter's gradient takes the geometry of forward, and reads the output's gradient as target.
#pragma once

#include "common/base.h"

// A strided [batch, channel, copy, z, y, x].
struct Volume {
  void* data;
  Index batch_stride, channel_stride, copy_stride, stride[3];
  int copies, size[3];

  template <class T>
  INLINE T* at(Index batch, int channel, int copy) const {
    return static_cast<T*>(data) + batch * batch_stride + channel * channel_stride +
           copy * copy_stride;
  }
};

struct Correlation {
  Volume source, target;
  Index batch;
  int channels, reversed;
  int kernel[3], stride[3], origin[3], dilation[3], spacing[3];

  INLINE int taps() const { return kernel[0] * kernel[1] * kernel[2]; }
  INLINE int copies() const { return source.copies * target.copies; }

  // The place of a value in a [taps, copies, channels].
  INLINE Index filter_index(Index tap, int copy, int channel) const {
    return (tap * copies() + copy) * channels + channel;
  }

  INLINE Index weight_index(int tap, int copy, int channel) const {
    return filter_index(reversed ? taps() - 1 - tap : tap, copy, channel);
  }

  // Partial sums are [parts, taps + 1, copies, channels], with the bias as the last tap. Adding
  // the parts afterwards needs no atomics, and gives the same bits each time.
  INLINE Index sum_index(Index part, int tap, int copy, int channel) const {
    return filter_index(part * (taps() + 1) + tap, copy, channel);
  }
};

// Removes the fastest digit from an index.
INLINE int take(unsigned long long& index, unsigned base) {
  const unsigned long long rest = index / base;
  const int digit = int(index - rest * base);
  index = rest;
  return digit;
}
