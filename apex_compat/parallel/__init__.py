"""Data-parallel training on torch.distributed."""
