"""Data-parallel training on torch.distributed."""

from torch.distributed import ReduceOp

from apex_compat.parallel import LARC, distributed, optimized_sync_batchnorm, sync_batchnorm
from apex_compat.parallel.distributed import DistributedDataParallel, Reducer
from apex_compat.parallel.sync_batchnorm import (
    SyncBatchNorm,
    convert_syncbn_model,
    create_syncbn_process_group,
)

__all__ = [
    "LARC",
    "DistributedDataParallel",
    "ReduceOp",
    "Reducer",
    "SyncBatchNorm",
    "convert_syncbn_model",
    "create_syncbn_process_group",
    "distributed",
    "optimized_sync_batchnorm",
    "sync_batchnorm",
]
