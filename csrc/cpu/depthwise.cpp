// Depthwise Conv3d with channels in the lanes, whatever the memory format.
//
// A task is one tile of the target, for one vector of channels. It first copies the box of the
// source that the tile reads into scratch memory, widened and with its zeros filled in. The inner
// loops then have no conversions, no bounds and no special cases of stride or dilation.
#include "common/depthwise.h"

#include "cpu/parallel.h"
#include "cpu/rows.h"

// Enough independent sums to hide the latency of a multiply-add.
constexpr int kOutputs = 8, kTaps = 9;

struct Tiling {
  // [workers, slots] of 64 bytes. A worker needs one slot for each point of a tile, and for each
  // copy of the source, one for each point of a box and two for each tap.
  void* scratch;
  Index slots;
  int workers;
  int tile[3];  // whose rows are a multiple of kOutputs long
  int box[3];
};

struct CorrelateTiles {
  Correlation correlation;
  Tiling tiling;
  const void* weight;
  const void* bias;
};

struct SumTiles {
  Correlation correlation;
  Tiling tiling;
  void* sums;  // with one part for each tile of each sample of the batch
};

INLINE Index volume_of(const int (&size)[3]) { return Index(size[0]) * size[1] * size[2]; }

template <class T>
struct Task {
  const Correlation& c;
  const Tiling& tiling;
  Vector<T>*box, *tile, *weights;
  Index* offsets;  // from an output's place in the box to each of its taps, in each copy
  Index part, batch;
  int channel, lanes, first[3], size[3];

  Task(const Correlation& c, const Tiling& tiling, Index worker) : c(c), tiling(tiling) {
    box = reinterpret_cast<Vector<T>*>(static_cast<char*>(tiling.scratch) +
                                       worker * tiling.slots * 64);
    tile = box + c.source.copies * volume_of(tiling.box);
    weights = tile + volume_of(tiling.tile);
    Index* next = offsets = reinterpret_cast<Index*>(weights + Index(c.source.copies) * c.taps());
    for (int copy = 0; copy < c.source.copies; ++copy)
      for (int z = 0; z < c.kernel[0]; ++z)
        for (int y = 0; y < c.kernel[1]; ++y)
          for (int x = 0; x < c.kernel[2]; ++x)
            *next++ = box_row(copy, z * c.dilation[0], y * c.dilation[1]) - box + x * c.dilation[2];
  }

  // Channels change fastest, so that tasks which share cache lines follow one another.
  void move_to(unsigned long long index) {
    channel = take(index, divide_up(c.channels, kLanes<T>)) * kLanes<T>;
    lanes = smaller(kLanes<T>, c.channels - channel);
    part = index;
    for (int axis = 2; axis >= 0; --axis) {
      first[axis] =
          take(index, divide_up(c.target.size[axis], tiling.tile[axis])) * tiling.tile[axis];
      size[axis] = smaller(tiling.tile[axis], c.target.size[axis] - first[axis]);
    }
    batch = index;
  }

  Vector<T>* box_row(int copy, int z, int y) const {
    return box + ((Index(copy) * tiling.box[0] + z) * tiling.box[1] + y) * tiling.box[2];
  }

  // Where the first tap of a row of the tile reads.
  const Vector<T>* inputs_of(int z, int y) const {
    return box_row(0, z * c.stride[0], y * c.stride[1]);
  }

  Row<T> row_of(const Volume& v, int copy, int z, int y, int x, int length) const {
    T* data = v.at<T>(batch, channel, copy) + z * v.stride[0] + y * v.stride[1] + x * v.stride[2];
    return {data, v.channel_stride, v.stride[2], lanes, length};
  }

  Row<T> target_row(int copy, int z, int y) const {
    return row_of(c.target, copy, first[0] + z, first[1] + y, first[2], size[2]);
  }

  void fill_box() const {
    __builtin_memset(box, 0, c.source.copies * volume_of(tiling.box) * sizeof *box);
    int corner[3], low[3], high[3];
    for (int axis = 0; axis < 3; ++axis) {
      corner[axis] = first[axis] * c.stride[axis] + c.origin[axis];
      low[axis] = divide_up(larger(corner[axis], 0), c.spacing[axis]);
      const Index end = divide_up(larger(corner[axis] + tiling.box[axis], 0), c.spacing[axis]);
      high[axis] = smaller<Index>(end, c.source.size[axis]);
      if (low[axis] >= high[axis]) return;
    }
    const auto place = [&](int axis, int i) { return i * c.spacing[axis] - corner[axis]; };
    for (int copy = 0; copy < c.source.copies; ++copy)
      for (int z = low[0]; z < high[0]; ++z)
        for (int y = low[1]; y < high[1]; ++y)
          read_row(row_of(c.source, copy, z, y, low[2], high[2] - low[2]),
                   box_row(copy, place(0, z), place(1, y)) + place(2, low[2]), c.spacing[2]);
  }
};

// Calls work(task, copy) for each copy of the target of each task, with its box filled.
template <class T, class Work>
void each_task(const Correlation& c, const Tiling& tiling, int threads, const Work& work) {
  Index count = c.batch * divide_up(c.channels, kLanes<T>);
  for (int axis = 0; axis < 3; ++axis) count *= divide_up(c.target.size[axis], tiling.tile[axis]);
  parallel_for(threads, tiling.workers, [&](Index worker) {
    Task<T> task(c, tiling, worker);
    for (Index i = count * worker / tiling.workers; i < count * (worker + 1) / tiling.workers;
         ++i) {
      task.move_to(i);
      task.fill_box();
      for (int copy = 0; copy < c.target.copies; ++copy) work(task, copy);
    }
  });
}

template <class T>
INLINE void correlate_row(const Task<T>& task, const Vector<T>* inputs, Index stride,
                          Vector<T> bias) {
  const Index taps = Index(task.c.source.copies) * task.c.taps();
  for (int x = 0; x < task.size[2]; x += kOutputs, inputs += kOutputs * stride) {
    Vector<T> sums[kOutputs];
#pragma GCC unroll 8
    for (int i = 0; i < kOutputs; ++i) sums[i] = bias;
    for (Index tap = 0; tap < taps; ++tap) {
      const Vector<T>* from = inputs + task.offsets[tap];
#pragma GCC unroll 8
      for (int i = 0; i < kOutputs; ++i)
        sums[i] = multiply_add(from[i * stride], task.weights[tap], sums[i]);
    }
#pragma GCC unroll 8
    for (int i = 0; i < kOutputs; ++i) task.tile[x + i] = sums[i];
  }
}

template <class T>
void depthwise_tiles(const CorrelateTiles& a, int threads) {
  using W = Wide<T>;
  const Correlation& c = a.correlation;
  each_task<T>(c, a.tiling, threads, [&](const Task<T>& task, int copy) {
    Vector<T>*next = task.weights, bias{};
    for (int from = 0; from < c.source.copies; ++from)
      for (int tap = 0; tap < c.taps(); ++tap) {
        const Index index = c.weight_index(tap, from + copy, task.channel);
        *next++ = load(static_cast<const W*>(a.weight) + index, task.lanes);
      }
    for (int i = 0; a.bias && i < task.lanes; ++i)
      bias[i] = static_cast<const W*>(a.bias)[Index(task.channel + i) * c.target.copies + copy];
    for (int z = 0; z < task.size[0]; ++z)
      for (int y = 0; y < task.size[1]; ++y) {
        if (c.stride[2] == 1) correlate_row(task, task.inputs_of(z, y), 1, bias);
        else correlate_row(task, task.inputs_of(z, y), c.stride[2], bias);
        write_row(task.target_row(copy, z, y), task.tile);
      }
  });
}

// The sums for kCount taps from `first` on, against the gradient that the tile holds.
template <int kCount, class T>
void sum_taps(const SumTiles& a, const Task<T>& task, int copy, int first) {
  const Index stride = task.c.stride[2];
  const Vector<T>* grad = task.tile;
  Index offsets[kCount];
  Vector<T> sums[kCount];
#pragma GCC unroll 9
  for (int i = 0; i < kCount; ++i) offsets[i] = task.offsets[first + i], sums[i] = Vector<T>{};
  for (int z = 0; z < task.size[0]; ++z)
    for (int y = 0; y < task.size[1]; ++y) {
      const Vector<T>* from = task.inputs_of(z, y);
      for (const Vector<T>* end = grad + task.size[2]; grad < end; ++grad, from += stride)
#pragma GCC unroll 9
        for (int i = 0; i < kCount; ++i) sums[i] = multiply_add(from[offsets[i]], *grad, sums[i]);
    }
#pragma GCC unroll 9
  for (int i = 0; i < kCount; ++i) {
    const Index index = task.c.sum_index(task.part, first + i, copy, task.channel);
    store(static_cast<Wide<T>*>(a.sums) + index, sums[i], task.lanes);
  }
}

template <class T>
void depthwise_filter_tiles(const SumTiles& a, int threads) {
  const Correlation& c = a.correlation;
  each_task<T>(c, a.tiling, threads, [&](const Task<T>& task, int copy) {
    Vector<T>*row = task.tile, bias{};
    for (int z = 0; z < task.size[0]; ++z)
      for (int y = 0; y < task.size[1]; ++y, row += task.size[2]) {
        read_row(task.target_row(copy, z, y), row, 1);
        Vector<T> sum{};
        for (int x = 0; x < task.size[2]; ++x) sum += row[x];
        bias += sum;
      }
    const Index index = c.sum_index(task.part, c.taps(), copy, task.channel);
    store(static_cast<Wide<T>*>(a.sums) + index, bias, task.lanes);
    int tap = 0;
    for (; tap + kTaps <= c.taps(); tap += kTaps) sum_taps<kTaps>(a, task, copy, tap);
    for (; tap + 4 <= c.taps(); tap += 4) sum_taps<4>(a, task, copy, tap);
    for (; tap < c.taps(); ++tap) sum_taps<1>(a, task, copy, tap);
  });
}
