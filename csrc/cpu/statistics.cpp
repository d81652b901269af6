// The vector maths must be declared before the rules that call it.
#include "cpu/lists.h"

#include "common/statistics.h"
