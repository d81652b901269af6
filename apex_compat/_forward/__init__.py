"""Which dtype each op runs in: wrappers, replay, the op policy and repair."""
