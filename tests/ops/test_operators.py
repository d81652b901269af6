"""The convolutions as torch operators: autograd, autocast, amp, checkpoints and compilers."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

from apex_compat import amp, ops
from tests import torchscript

from .reference import LAYOUTS, Deform, Depthwise, assert_agree, expected, leaves, results

PAIR = [
    Deform(size=(3, 4), kernel=(2, 3), stride=(2, 1), padding=(1, 0), batch=1, outputs=2),
    Depthwise(size=(2, 3, 4), kernel=(2, 2, 3), stride=(2, 2, 1), channels=2, batch=1),
]
CASES = pytest.mark.parametrize("case", PAIR, ids=["deform", "depthwise"])


class Both(nn.Module):
    def __init__(self):
        super().__init__()
        self.deform = ops.DCN(4, 6, 3, 1, 1, deformable_groups=2)
        self.depthwise = ops.DepthwiseConv3d(2, 4, 3, padding=1, groups=2)
        nn.init.normal_(self.deform.conv_offset_mask.weight, std=0.02)
        # Away from whole pixels, where a rounded offset would have a different slope.
        nn.init.constant_(self.deform.conv_offset_mask.bias, 0.5)

    def forward(self, x):
        return self.depthwise(self.deform(x).unflatten(1, (2, 3))).mul_(2)


def model_results(function, model, x):
    return results(lambda x, *_: function(x), [*leaves([x]), *model.parameters()])


@CASES
@pytest.mark.slow
def test_gradcheck(device, case):
    assert gradcheck(case.ours, leaves(case.tensors(), device, torch.double), nondet_tol=1e-12)


@CASES
def test_gradgradcheck(device, case):
    tensors = leaves(case.tensors(), device, torch.double)
    assert gradgradcheck(case.ours, tensors, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")
def test_forward_mode_is_refused_and_the_way_round_works():
    model, (x, direction) = Both().double(), torch.randn(2, 2, 4, 4, 4, dtype=torch.double)
    for layer in (model.deform, model.depthwise):
        with pytest.raises(NotImplementedError, match=r"functional\.jvp"):
            torch.func.jvp(layer, (x,), (direction,))
    slope = (model(x + 1e-7 * direction) - model(x - 1e-7 * direction)) / 2e-7
    torch.testing.assert_close(torch.autograd.functional.jvp(model, x, direction)[1], slope)


def test_a_differentiable_backward_counts_each_path_once(device):
    model, x = Both().to(device).double(), torch.randn(2, 4, 5, 5, dtype=torch.double)
    (x,) = leaves([x], device)
    plain, with_graph = (
        torch.autograd.grad(model(x).square().sum(), x, create_graph=flag) for flag in (False, True)
    )
    assert with_graph[0].requires_grad
    torch.testing.assert_close(with_graph, plain)


@pytest.mark.parametrize(("layout", "dtype"), [(0, torch.float32), (1, torch.float16)], ids=str)
@CASES
@pytest.mark.slow
def test_opcheck(device, case, layout, dtype):
    first, *rest = (LAYOUTS[layout](tensor.to(device)) for tensor in case.tensors())
    tensors = leaves([first.to(dtype), *rest])
    name, options = "depthwise_conv3d", case.window
    if isinstance(case, Deform):
        name, options = "deform_conv2d", (*options, case.groups)
    torch.library.opcheck(getattr(torch.ops.apex_compat, name).default, (*tensors, *options))
    plain = [tensor.detach() for tensor in (case.ours(*tensors), *tensors)]
    wanted = [index != layout for index in range(len(tensors))]
    backward = getattr(torch.ops.apex_compat, f"{name}_backward").default
    torch.library.opcheck(backward, (*plain, *options, wanted))


@pytest.mark.parametrize("layout", LAYOUTS[:2], ids=["contiguous", "channels_last"])
@CASES
def test_results_keep_the_memory_format_of_their_tensors(device, case, layout):
    tensors = [layout(tensor.to(device)).requires_grad_() for tensor in case.tensors()]
    for result in results(case.ours, tensors)[:2]:
        assert result.stride()[1:] == layout(result.contiguous()).stride()[1:]


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
@CASES
def test_autocast_rounds_only_the_input(device, case, half):
    tensors = leaves(case.tensors(), device)
    if isinstance(case, Deform):
        tensors[1] = tensors[1] + 1 / 3
    with torch.autocast(device, half):
        got = results(case.ours, tensors)
        assert torch.is_autocast_enabled(device)
        assert case.ours(*leaves(tensors, torch.double)).dtype == torch.double
    assert [result.dtype for result in got] == [half] + [torch.float32] * len(tensors)
    assert torch.equal(got[0], case.ours(tensors[0].to(half), *tensors[1:]))
    assert_agree(got, expected(case, [tensors[0].to(half), *tensors[1:]]), half)


@pytest.mark.parametrize("level", ["O1", "O2", "O3", "O5"])
def test_amp_gives_the_fp32_gradients(device, level):
    model, x = Both().to(device), torch.randn(2, 4, 5, 5, device=device)
    plain = copy.deepcopy(model)
    plain(x).square().mean().backward()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer = amp.initialize(
        model, optimizer, opt_level=level, loss_scale=128, verbosity=0
    )
    dtypes = []
    model.depthwise.register_forward_pre_hook(lambda _, args: dtypes.append(args[0].dtype))
    with amp.scale_loss(model(x).square().mean(), optimizer) as scaled:
        scaled.backward()
    assert dtypes == [torch.bfloat16 if level == "O5" else torch.float16]
    for master, parameter in zip(amp.master_params(optimizer), plain.parameters(), strict=True):
        error = (master.grad - parameter.grad).norm() / parameter.grad.norm()
        assert error < (4e-2 if level == "O5" else 5e-3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_under_autocast_changes_no_gradient(device, reentrant):
    model, x = Both().to(device), torch.randn(2, 4, 5, 5, device=device, requires_grad=True)
    found = []
    for call in (model, lambda x: checkpoint(model, x, use_reentrant=reentrant)):
        model.zero_grad()
        with torch.autocast(device, torch.float16):
            output = call(x)
        output.float().square().sum().backward()
        found.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*found, rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.slow
def test_compiles_as_one_graph_for_any_size(device, autocast):
    model = Both().to(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for size in (5, 7):
        x = torch.randn(2, 4, size, size + 3, device=device)
        with torch.autocast(device, torch.float16, enabled=autocast):
            got, wanted = model_results(compiled, model, x), model_results(model, model, x)
        assert_agree(got, wanted, got[0].dtype)


@CASES
def test_the_functions_compile_as_one_graph(device, case):
    compiled = torch.compile(case.ours, fullgraph=True, backend="aot_eager")
    tensors = leaves(case.tensors(), device)
    assert_agree(results(compiled, tensors), expected(case, tensors), torch.float32)


@pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")
@pytest.mark.parametrize("how", ["script", "trace"])
def test_torchscript_keeps_the_operators(device, how):
    model, x = Both().to(device), torch.randn(2, 4, 5, 5, device=device)
    converted = torchscript.script(model) if how == "script" else torchscript.trace(model, x)
    x = torch.randn(3, 4, 6, 7, device=device)
    torch.testing.assert_close(converted(x), model(x))


def test_meta_tensors_get_shapes():
    output = Both().to("meta")(torch.empty(2, 4, 5, 7, device="meta"))
    assert (output.shape, output.device.type) == ((2, 4, 3, 5, 7), "meta")
