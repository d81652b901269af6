#include "common/updates.h"
#include "cuda/lists.cuh"
#include "cuda/resident.cuh"  // four blocks of 256 threads leave each 64 registers
