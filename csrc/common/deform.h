// Deformable sampling. A sample is one tap of one deformable group at one output pixel:
//
//   columns[sample, c] = mask[sample] * bilinear(image[group, c], tap's position + offset[sample])
//
// Channels are innermost in the image and in the columns, so each corner is one contiguous read.
// Fractions and sums are in Wide<T>. Pixels outside the image count as zero and are never touched.
//
// The columns are [pixels, slices, taps, slice]. A slice is a run of channels that lies within one
// deformable group and one weight group, so that the columns of each weight group are contiguous.
#pragma once

#include "common/base.h"

// A run of output pixels, short enough for 32 bits to number its samples. Pairs are (y, x).
struct Samples {
  const void* image;   // [batch, size[0], size[1], groups, channels]
  const void* offset;  // [pixels, groups, taps, 2], wide
  const void* mask;    // [pixels, groups, taps], wide. Null stands for ones
  Index first;         // of the pixels, counted through the whole batch
  int pixels, groups, channels, slice;
  int size[2], output_size[2], kernel[2], stride[2], padding[2], dilation[2];

  INLINE int taps() const { return kernel[0] * kernel[1]; }
  INLINE Index pixel_stride() const { return Index(groups) * channels; }

  // Where a sample's first channel is in the columns, and how far from there its channel c is.
  INLINE Index column(Index sample, int tap) const {
    return (sample - tap) * channels + Index(tap) * slice;
  }
  INLINE Index slice_stride() const { return Index(taps()) * slice; }
  INLINE Index place(int c) const { return c < slice ? c : c / slice * slice_stride() + c % slice; }

  template <class W>
  INLINE W mask_of(Index sample) const {
    return mask ? static_cast<const W*>(mask)[sample] : W(1);
  }
};

struct SampleArgs {
  Samples samples;
  void* columns;
  int team;  // CUDA: how many threads share a group of a pixel. A power of two, at most a warp.
};

struct DifferentiateArgs {
  Samples samples;
  void* columns;  // their gradient, which is replaced by their values
  void* d_offset;
  void* d_mask;  // null without a mask
  int team;
};

struct ScatterArgs {
  Samples samples;
  const void* columns;  // their gradient
  void* d_image;        // wide
  int team;
};

// An output pixel's image, and where its first tap falls before any offset.
struct Anchor {
  Index image;
  int y, x;
};

INLINE Anchor anchor_of(const Samples& s, int pixel) {
  const unsigned long long index = s.first + pixel;
  const unsigned long long row = index / unsigned(s.output_size[1]);
  const unsigned long long image = row / unsigned(s.output_size[0]);
  return {Index(image), int(row - image * s.output_size[0]) * s.stride[0] - s.padding[0],
          int(index - row * s.output_size[1]) * s.stride[1] - s.padding[1]};
}

// An offset as whole pixels and a fraction. Adding only the first to a position keeps the second
// exact on a map of any size.
template <class W>
struct Step {
  int whole;
  W fraction;

  INLINE explicit Step(W offset) {
    // Whatever is longer, infinite or NaN lands outside every image, without overflowing an int.
    constexpr W kFar = 1 << 30;
    const W near = absolute(offset) < kFar ? offset : kFar;
    whole = int(near);
    whole -= near < W(whole);
    fraction = near - W(whole);
  }
};

// The corners of a cell are numbered 0 1 on its top row and 2 3 below.
template <class W>
INLINE W corner_weight(int corner, W down, W right) {
  return (corner / 2 ? down : 1 - down) * (corner % 2 ? right : 1 - right);
}

// The four pixels around a sample.
template <class W>
struct Cell {
  int y, x;  // of corner 0
  W down, right, mask;
  Index column;
  Index at[4];  // each corner's first channel, which is only meaningful if it is inside
  bool inside[4];

  INLINE Cell(const Samples& s, Anchor anchor, int group, int tap_y, int tap_x, Index sample) {
    const W* offset = static_cast<const W*>(s.offset) + 2 * sample;
    const Step<W> along_y(offset[0]), along_x(offset[1]);
    y = anchor.y + tap_y * s.dilation[0] + along_y.whole;
    x = anchor.x + tap_x * s.dilation[1] + along_x.whole;
    down = along_y.fraction;
    right = along_x.fraction;
    mask = s.mask_of<W>(sample);
    column = s.column(sample, tap_y * s.kernel[1] + tap_x);
    const unsigned height = s.size[0], width = s.size[1];
    const bool top = unsigned(y) < height, bottom = unsigned(y + 1) < height;
    const bool left = unsigned(x) < width, beside = unsigned(x + 1) < width;
    inside[0] = top & left, inside[1] = top & beside;
    inside[2] = bottom & left, inside[3] = bottom & beside;
    const Index pixel = touches_image() ? (anchor.image * height + y) * width + x : 0;
    at[0] = pixel * s.pixel_stride() + Index(group) * s.channels;
    at[1] = at[0] + s.pixel_stride();
    at[2] = at[0] + s.pixel_stride() * width;
    at[3] = at[2] + s.pixel_stride();
  }

  INLINE bool touches_image() const { return inside[0] | inside[1] | inside[2] | inside[3]; }
  INLINE W weight(int corner) const { return corner_weight(corner, down, right) * mask; }
};

// Calls visit(sample, cell) for each tap of one group of one pixel, in order.
template <class W, class Visit>
INLINE void each_tap(const Samples& s, int pixel, Anchor anchor, int group, const Visit& visit) {
  Index sample = (Index(pixel) * s.groups + group) * s.taps();
  for (int y = 0; y < s.kernel[0]; ++y)
    for (int x = 0; x < s.kernel[1]; ++x, ++sample)
      visit(sample, Cell<W>(s, anchor, group, y, x, sample));
}

// Sums over channels of the columns' gradient times the bilinear value, and times its slopes. At a
// whole position the slope is the one towards the next pixel.
template <class V>
struct Slopes {
  V value, down, right;
};

// They are linear in the pixels, so they follow from that sum for each corner alone.
template <class V, class W>
INLINE Slopes<V> slopes_of(const Cell<W>& cell, const V (&corner)[4]) {
  const V top = corner[0] * (1 - cell.right) + corner[1] * cell.right;
  const V bottom = corner[2] * (1 - cell.right) + corner[3] * cell.right;
  const V right = (corner[1] - corner[0]) * (1 - cell.down) + (corner[3] - corner[2]) * cell.down;
  return {top * (1 - cell.down) + bottom * cell.down, bottom - top, right};
}

template <class W>
INLINE void write_gradients(const DifferentiateArgs& a, Index sample, W mask, Slopes<W> slopes) {
  if (a.d_mask) static_cast<W*>(a.d_mask)[sample] = slopes.value;
  static_cast<W*>(a.d_offset)[2 * sample] = slopes.down * mask;
  static_cast<W*>(a.d_offset)[2 * sample + 1] = slopes.right * mask;
}
