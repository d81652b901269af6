// The vector maths must be declared before the rules that call it.
#include "cpu/lists.h"

#include "common/step.h"

void update_scale(const ScaleUpdate& update, int) { update.run(); }
