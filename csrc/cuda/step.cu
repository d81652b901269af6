#include "common/step.h"
#include "cuda/lists.cuh"

// One thread.
INLINE void update_scale(const ScaleUpdate& update) { update.run(); }
