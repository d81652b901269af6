"""Uses the package as if torch had renamed one private name, and prints what happened as JSON.

python hide_private_name.py [name]
"""

import ast
import importlib.util
import json
import os
import sys
import tempfile
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint


def hide(name):
    """Load ``_torch_private`` with the name misspelled, so that torch itself goes on working."""
    spec = importlib.util.find_spec("apex_compat._torch_private")
    tree = ast.parse(spec.loader.get_source(spec.name))
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr == name:
            node.attr += "_gone"
        elif isinstance(node, ast.Constant) and str(node.value).rpartition(".")[2] == name:
            node.value += "_gone"
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    exec(compile(tree, spec.origin, "exec"), vars(module))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.GELU(), nn.Linear(4, 2))


def loss_of(model):
    return model(torch.arange(16.0).view(4, 4).sin()).square().mean()


def weights(model):
    return [value for param in model.parameters() for value in param.flatten().tolist()]


def users_own_autocast():
    model = network()
    with torch.autocast("cpu", torch.bfloat16):
        loss = checkpoint(loss_of, model, use_reentrant=False).exp().sum()
    loss.backward()
    return [str(loss.dtype), model[0].weight.grad.tolist()]


def under_amp(level, fused):
    from apex_compat import amp, optimizers

    model = network()
    optimizer = (optimizers.FusedSGD if fused else torch.optim.SGD)(model.parameters(), lr=0.1)
    scheduler, before = torch.optim.lr_scheduler.StepLR(optimizer, 1), weights(model)
    try:
        amp.initialize(model, optimizer, opt_level=level, loss_scale=128, verbosity=0)
    except RuntimeError:
        assert weights(model) == before and "_amp_casts" not in vars(model)
        raise
    try:
        for _ in range(3):
            optimizer.zero_grad()
            with amp.scale_loss(loss_of(model), optimizer) as scaled:
                scaled.backward()
            optimizer.step()
            scheduler.step()
    except RuntimeError as error:
        raise AssertionError("it is too late for an error") from error
    return weights(model)


def under_grad_scaler():
    from apex_compat.optimizers import FusedAdam

    model, scaler = network(), torch.amp.GradScaler("cpu")
    scaler.scale(loss_of(model)).backward()
    scaler.step(FusedAdam(model.parameters(), capturable=True))
    return weights(model)


def data_parallel():
    from apex_compat.parallel import DistributedDataParallel

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=0, world_size=1)
        model = DistributedDataParallel(network())
        loss_of(model).backward()
    return model.module[0].weight.grad.flatten().tolist()


def larc():
    from apex_compat.parallel.LARC import LARC

    model = network()
    loss_of(model).backward()
    LARC(torch.optim.SGD(model.parameters(), lr=0.1)).step()
    return weights(model)


def weight_norm():
    from apex_compat.reparameterization import apply_weight_norm, remove_weight_norm

    return weights(remove_weight_norm(apply_weight_norm(network(), "0.weight"), "0.weight"))


def protected():
    import apex_compat

    with apex_compat.protect():
        return [value for row in users_own_autocast()[1] for value in row]


USES = {
    "O1": lambda: under_amp("O1", fused=False),
    "O2": lambda: under_amp("O2", fused=False),
    "O2 fused": lambda: under_amp("O2", fused=True),
    **{
        use.__name__: use
        for use in (under_grad_scaler, data_parallel, larc, weight_norm, protected)
    },
}

if __name__ == "__main__":
    outside = users_own_autocast()
    if sys.argv[1:] == ["_verify_options"]:  # too slow to import for every name
        import torch.distributed.checkpoint.state_dict
    if sys.argv[1:]:
        hide(sys.argv[1])
    results, errors = {}, []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for title, use in USES.items():
            try:
                results[title] = use()
            except RuntimeError as error:
                errors.append(str(error))
    assert users_own_autocast() == outside
    ours = [str(each.message) for each in caught if "apex_compat" in str(each.message)]
    print(json.dumps({"results": results, "errors": errors, "warnings": ours}), flush=True)
    os._exit(0)  # torch 2.4 can hang as it frees a process group
