// Makes the entries of a source ask for four resident blocks on each multiprocessor. Told only the
// size of a block, ptxas spills a few registers whenever that reaches the next step of occupancy.
#pragma once

#include "common/entry.h"

// A source may specialise this for an entry that needs more registers than four blocks leave it.
template <class Args> constexpr int kResident = 4;

#undef ENTRY
#define ENTRY(symbol, Args, threads, ...)                                \
  extern "C" __global__ void __launch_bounds__(threads, kResident<Args>) \
      symbol(const IN_PLACE Args args) {                                 \
    __VA_ARGS__(args);                                                   \
  }
