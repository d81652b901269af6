"""The status of every apex name: provided here, or left out in favour of a replacement."""

__all__ = ["LEFT_OUT", "PROVIDED", "left_out", "to_apex", "to_compat", "unlisted"]

_FUNCTION_CASTS = (
    "float_function half_function promote_function register_float_function "
    "register_half_function register_promote_function"
)
_FP16_HELPERS = (
    "BN_convert_float FP16Model clip_grad_norm convert_module convert_network "
    "master_params_to_model_params model_grads_to_master_grads network_to_half prep_param_lists "
    "to_python_float tofp16"
)
_DENSE = (
    "DenseNoBiasFunc FusedDense FusedDenseFunc FusedDenseGeluDense FusedDenseGeluDenseFunc "
    "dense_no_bias_function fused_dense_function fused_dense_gelu_dense_function"
)
_NORMS = "FusedLayerNorm FusedRMSNorm MixedFusedLayerNorm MixedFusedRMSNorm"

_PROVIDED = {
    "apex": "",
    "apex.amp": (
        "_amp_state disable_casts init initialize load_state_dict master_params scale_loss "
        f"state_dict {_FUNCTION_CASTS}"
    ),
    "apex.amp._amp_state": "_amp_state master_params maybe_print",
    "apex.amp.amp": f"init {_FUNCTION_CASTS}",
    "apex.amp.frontend": "initialize load_state_dict state_dict",
    "apex.amp.handle": "AmpHandle NoOpHandle disable_casts scale_loss",
    "apex.amp.lists": "",
    "apex.amp.lists.functional_overrides": "BANNED_FUNCS FP16_FUNCS FP32_FUNCS",
    "apex.amp.lists.tensor_overrides": "CASTS FP16_FUNCS FP32_FUNCS SEQUENCE_CASTS",
    "apex.amp.lists.torch_overrides": "CASTS FP16_FUNCS FP32_FUNCS SEQUENCE_CASTS",
    "apex.amp.opt": "OptimWrapper",
    "apex.amp.scaler": "LossScaler",
    "apex.contrib": "",
    "apex.contrib.clip_grad": "clip_grad_norm_",
    "apex.contrib.clip_grad.clip_grad": "clip_grad_norm_",
    "apex.contrib.group_norm": "GroupNorm",
    "apex.contrib.group_norm.group_norm": (
        "GroupNorm cuda_group_norm_nhwc_one_pass cuda_group_norm_nhwc_two_pass"
    ),
    "apex.contrib.layer_norm": "FastLayerNorm",
    "apex.contrib.layer_norm.layer_norm": "FastLayerNorm FastLayerNormFN",
    "apex.contrib.optimizers": "FP16_Optimizer FusedAdam FusedLAMB",
    "apex.contrib.optimizers.fp16_optimizer": "FP16_Optimizer",
    "apex.contrib.optimizers.fused_adam": "FusedAdam",
    "apex.contrib.optimizers.fused_lamb": "FusedLAMB",
    "apex.contrib.optimizers.fused_sgd": "FusedSGD",
    "apex.contrib.xentropy": "SoftmaxCrossEntropyLoss",
    "apex.contrib.xentropy.softmax_xentropy": "SoftmaxCrossEntropyLoss",
    "apex.fp16_utils": f"DynamicLossScaler FP16_Optimizer LossScaler {_FP16_HELPERS}",
    "apex.fp16_utils.fp16_optimizer": "FP16_Optimizer",
    "apex.fp16_utils.fp16util": _FP16_HELPERS,
    "apex.fp16_utils.loss_scaler": "DynamicLossScaler LossScaler to_python_float",
    "apex.fused_dense": _DENSE,
    "apex.fused_dense.fused_dense": _DENSE,
    "apex.mlp": "MLP MlpFunction mlp_function",
    "apex.mlp.mlp": "MLP MlpFunction mlp_function",
    "apex.multi_tensor_apply": "MultiTensorApply multi_tensor_applier",
    "apex.multi_tensor_apply.multi_tensor_apply": "MultiTensorApply",
    "apex.normalization": _NORMS,
    "apex.normalization.fused_layer_norm": (
        f"{_NORMS} FusedLayerNormAffineFunction FusedLayerNormAffineMixedDtypesFunction "
        "FusedLayerNormFunction FusedRMSNormAffineFunction FusedRMSNormAffineMixedDtypesFunction "
        "FusedRMSNormFunction fused_layer_norm fused_layer_norm_affine fused_rms_norm "
        "fused_rms_norm_affine manual_rms_norm mixed_dtype_fused_layer_norm_affine "
        "mixed_dtype_fused_rms_norm_affine"
    ),
    "apex.optimizers": (
        "FP16_Optimizer FusedAdagrad FusedAdam FusedLAMB FusedMixedPrecisionLamb FusedNovoGrad "
        "FusedSGD"
    ),
    "apex.optimizers.fp16_optimizer": "FP16_Optimizer",
    "apex.optimizers.fused_adagrad": "FusedAdagrad",
    "apex.optimizers.fused_adam": "FusedAdam",
    "apex.optimizers.fused_lamb": "FusedLAMB",
    "apex.optimizers.fused_mixed_precision_lamb": "FusedMixedPrecisionLamb",
    "apex.optimizers.fused_novograd": "FusedNovoGrad",
    "apex.optimizers.fused_sgd": "FusedSGD",
    "apex.parallel": (
        "DistributedDataParallel ReduceOp Reducer SyncBatchNorm convert_syncbn_model "
        "create_syncbn_process_group"
    ),
    "apex.parallel.LARC": "LARC",
    "apex.parallel.distributed": (
        "DistributedDataParallel Reducer apply_flat_dist_call flat_dist_call flatten unflatten"
    ),
    "apex.parallel.multiproc": "",
    "apex.parallel.optimized_sync_batchnorm": "SyncBatchNorm",
    "apex.parallel.sync_batchnorm": "SyncBatchNorm",
    "apex.reparameterization": (
        "Reparameterization WeightNorm apply_reparameterization apply_weight_norm "
        "remove_reparameterization remove_weight_norm"
    ),
    "apex.reparameterization.reparameterization": "Reparameterization",
    "apex.reparameterization.weight_norm": "WeightNorm",
}

#: Each module of apex that exists here, and the names in it.
PROVIDED = {module: tuple(sorted(names.split())) for module, names in _PROVIDED.items()}

#: What this package adds to apex's modules.
_ADDED = {
    "apex": ("install", "protect", "uninstall"),
    "apex.amp": ("Report", "autocast", "keep_fp32", "report", "restore"),
}

_ATTENTION = "torch.nn.functional.scaled_dot_product_attention"
_SHARDING = "torch.distributed.fsdp or torch.distributed.optim.ZeroRedundancyOptimizer, at O1 or O4"

#: Each module of apex that does not exist here, and what to use instead.
LEFT_OUT = {
    "apex.RNN": "torch.nn.LSTM, torch.nn.GRU or torch.nn.RNN",
    "apex.pyprof": "torch.profiler or torch.autograd.profiler.emit_nvtx",
    "apex.transformer": "Megatron Core or torch.distributed.tensor.parallel",
    "apex.contrib.bottleneck": "torchvision.models.resnet.Bottleneck with torch.compile",
    "apex.contrib.conv_bias_relu": "torch.nn.Conv2d and torch.relu with torch.compile",
    "apex.contrib.cudnn_gbn": "torch.nn.SyncBatchNorm",
    "apex.contrib.fmha": _ATTENTION,
    "apex.contrib.focal_loss": "torchvision.ops.sigmoid_focal_loss",
    "apex.contrib.gpu_direct_storage": "torch.cuda.gds",
    "apex.contrib.groupbn": "torch.nn.BatchNorm2d or torch.nn.SyncBatchNorm in channels_last",
    "apex.contrib.index_mul_2d": "a[index] * b with torch.compile",
    "apex.contrib.multihead_attn": f"torch.nn.MultiheadAttention or {_ATTENTION}",
    "apex.contrib.nccl_allocator": "torch.cuda.MemPool",
    "apex.contrib.openfold_triton": _ATTENTION,
    "apex.contrib.optimizers.distributed_fused_adam": _SHARDING,
    "apex.contrib.optimizers.distributed_fused_lamb": _SHARDING,
    "apex.contrib.peer_memory": "torch.distributed.batch_isend_irecv",
    "apex.contrib.sparsity": "torch.sparse.to_sparse_semi_structured or torchao.sparsity",
    "apex.contrib.transducer": "torchaudio.functional.rnnt_loss",
    "fast_layer_norm": "apex_compat.contrib.layer_norm",
    "fused_dense_cuda": "apex_compat.fused_dense",
    "fused_rotary_positional_embedding": "plain torch operations with torch.compile",
    "mlp_cuda": "apex_compat.mlp",
}


def to_compat(name: str) -> str | None:
    """``apex.x.y`` as ``apex_compat.x.y``, and None for a name outside apex."""
    top, dot, rest = name.partition(".")
    return f"apex_compat{dot}{rest}" if top == "apex" else None


def to_apex(name: str) -> str:
    """``apex_compat.x.y`` as ``apex.x.y``. Any other name is returned as it is."""
    top, dot, rest = name.partition(".")
    return f"apex{dot}{rest}" if top == "apex_compat" else name


def left_out(name: str) -> str | None:
    """The message for a dotted name that is, or lies in, a module that was left out."""
    module = to_apex(name)
    while module:
        if module in LEFT_OUT:
            return f"{module} is not part of apex_compat. Use {LEFT_OUT[module]} instead."
        module = module.rpartition(".")[0]
    return None


def unlisted(name: str) -> str | None:
    """The shortest start of a dotted ``apex`` name that the table does not know, if any."""
    module, *parts = name.split(".")
    for part in parts:
        if part in PROVIDED[module] or part in _ADDED.get(module, ()) or part.startswith("__"):
            return None
        module = f"{module}.{part}"
        if module not in PROVIDED:
            return module
    return None
