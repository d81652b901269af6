"""Each private torch name still means what we take it to mean."""

import pytest
import torch
from torch import nn

from apex_compat import _torch_private as private
from tests.training import Runs, backward, batch, start


def test_the_names_of_the_backward_pass():
    seen = []

    def hook(grad):
        seen.extend([private.in_backward(), private.current_node().name()])
        private.queue_callback(lambda: seen.append("ended"))

    out = torch.ones(1, requires_grad=True).exp()
    out.register_hook(hook)
    private.run_backward((out,), (torch.ones(1),), False, False, (), True, True)
    assert (seen, private.graph_task_id()) == ([True, "ExpBackward0", "ended"], -1)


def test_the_names_of_custom_functions():
    class Careful(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
        def forward(ctx, x):
            return x * 2

    with torch.autocast("cpu"):
        ctx = Careful.apply(torch.ones(1, requires_grad=True)).grad_fn
    assert isinstance(ctx, private.FunctionContext)
    assert (private.function_of(ctx), private.opted_out_of_autocast(ctx)) == (Careful, True)


def test_the_names_of_the_dispatcher():
    assert private.has_kernel("aten::mm", "AutocastCPU")
    assert not private.has_kernel("aten::relu", "AutocastCPU")
    ops = (torch.ops.aten.exp.default, torch.ops.aten.exp.out, torch.ops.aten.exp.int)
    assert list(map(private.is_functional_tensor_op, ops)) == [True, False, False]
    assert not private.any_autocast_enabled()
    with torch.autocast("cpu"), private.without_key(private.DispatchKey.AutocastCPU):
        assert (torch.eye(2) @ torch.eye(2)).dtype == torch.float32
    with torch.autocast("cpu"):
        assert private.any_autocast_enabled()


def test_the_names_of_tensors():
    tensor = torch.ones(2, 2)
    handle = private.storage_handle(tensor)
    users, view = private.storage_use_count(handle), tensor.add_(1).t()
    assert (private.version(view), private.storage_use_count(handle)) == (1, users + 1)
    guard = private.layout_guard([tensor])
    assert guard is None or (guard(tensor.clone()), guard(view)) == (True, False)
    assert private.stored_values(torch.sparse_coo_tensor([[0, 0]], [1, 2], [1])).tolist() == [1, 2]


def test_the_names_of_modules():
    module = nn.Linear(1, 1)
    handle = module.register_forward_pre_hook(print)
    assert private.forward_pre_hooks(module) == {handle.id: print}
    assert list(private.own_parameters(module)) == ["weight", "bias"]
    assert list(private.own_children(nn.Sequential(module)).values()) == [module]
    assert private.uncompiled(torch.compile(module, backend="eager")) is module
    assert type(getattr(module, private.REPLICATE)()) is nn.Linear
    assert issubclass(nn.SyncBatchNorm, private.BatchNorm)


def test_the_profiler_is_noticed():
    with torch.profiler.profile():
        assert private.profiling()
    assert not private.profiling()


def test_the_names_of_optimizers():
    param = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([param], lr=1)
    assert not private.has_step_hooks(optimizer)
    optimizer.register_step_post_hook(print)
    assert private.has_step_hooks(optimizer)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert hasattr(optimizer.step, private.STEP_IS_TRACKED)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    scaler.scale(param.sum() * torch.inf).backward()
    scale, counts = private.ask_grad_scaler(scaler, optimizer)
    assert (scale.item(), [count.item() for count in counts]) == (4.0, [1.0])


@pytest.mark.parametrize(
    ("name", "feature"), [("has_kernel", "op policy"), ("FunctionContext", "replay")]
)
def test_a_missing_name_turns_off_its_feature_and_nothing_else(name, feature, monkeypatch):
    monkeypatch.setattr(private, name, None)
    private._warn_missing.cache_clear()
    with pytest.warns(UserWarning, match=feature) as caught:
        model, optimizer = start(nn.Sequential(Runs(torch.relu), nn.Linear(4, 1)), "O1")
    backward(model(batch()).sum(), optimizer)
    assert (len(caught), model[1].bias.grad.item()) == (1, 6.0)
