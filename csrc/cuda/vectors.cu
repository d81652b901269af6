#include "common/vectors.h"
#include "cuda/lists.cuh"
