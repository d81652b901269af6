#include "common/updates.h"
#include "cuda/lists.cuh"
