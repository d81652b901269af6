// Threads, from the OpenMP pool that torch already runs.
#pragma once

#include "common/base.h"

// Calls work(i) for each i below count. Results must not depend on which thread does which.
template <class Work>
void parallel_for(int threads, Index count, const Work& work) {
  // One thread never enters OpenMP, whose pool does not survive a fork.
  if (threads <= 1 || count <= 1) {
    for (Index i = 0; i < count; ++i) work(i);
    return;
  }
#pragma omp parallel for num_threads(threads) schedule(guided)
  for (Index i = 0; i < count; ++i) work(i);
}
