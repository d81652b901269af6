#include "common/statistics.h"
#include "cuda/lists.cuh"
