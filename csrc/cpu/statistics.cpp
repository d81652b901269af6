// The vector maths must be declared before the rules that call it.
#include "cpu/lists.h"

#include "common/statistics.h"

void merge_ranks(const MergeRanks& merge, int) {
  for (int channel = 0; channel < merge.channels; ++channel) merge.run(channel);
}
