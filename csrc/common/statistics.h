// Batch norm's statistics: keeping them finite, and merging those of several ranks.
#pragma once

#include "common/rule.h"

// value = backup = value if it is finite, else backup
struct KeepFinite : ListRule {
  static constexpr const char* kSlots = "==";

  INLINE auto bind(Row) const {
    return [](auto& e) {
      auto& [value, backup] = e.slot;
      value = backup = bits_of(non_finite(value)) != 0 ? backup : value;
    };
  }
};

// Merges what each rank knows of a batch: the mean and biased variance of each channel, and the
// count. A rank may have no values. The running statistics move unless there is at most one in all.
struct MergeRanks {
  const float* ranks;   // [size][3][channels]: means, variances, and the count in each place
  float* mean;          // [channels]
  float* invstd;        // [channels]
  int* samples;         // [1]
  float* running_mean;  // [channels], or null
  float* running_var;
  int size, channels;
  float momentum, eps;

  INLINE void run(int channel) const {
    const auto at = [&](int rank, int row) {
      return ranks[(Index(rank) * 3 + row) * channels + channel];
    };
    float total = 0, average = 0, variance = 0;
    for (int rank = 0; rank < size; ++rank) total += at(rank, 2);
    const float divisor = larger(total, 1.0f);
    for (int rank = 0; rank < size; ++rank) average += at(rank, 2) / divisor * at(rank, 0);
    for (int rank = 0; rank < size; ++rank) {
      const float distance = at(rank, 0) - average;
      variance += at(rank, 2) / divisor * (at(rank, 1) + distance * distance);
    }
    mean[channel] = average;
    invstd[channel] = 1.0f / sqrtf(variance + eps);
    if (channel == 0) *samples = int(smaller(total, 2147483520.0f));  // the largest that fits
    if (!running_mean || total <= 1) return;
    running_mean[channel] += momentum * (average - running_mean[channel]);
    running_var[channel] += momentum * (variance * (total / (total - 1)) - running_var[channel]);
  }
};
