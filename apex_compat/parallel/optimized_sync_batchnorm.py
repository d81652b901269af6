"""Where apex kept the SyncBatchNorm that used its extension. One class serves both paths."""

from apex_compat.parallel.sync_batchnorm import SyncBatchNorm

__all__ = ["SyncBatchNorm"]
