"""Flash and memory-efficient attention. The seed of dropout travels where theirs does."""

import torch

from . import SCRATCH, dropout_factors, gradients, seed, values_of


def _attend(query, key, value, bias, p, seed, causal, scale):
    groups = query.size(1) // key.size(1)
    key, value = (tensor.repeat_interleave(groups, 1) for tensor in (key, value))
    scores = query @ key.mT * (query.size(-1) ** -0.5 if scale is None else scale)
    if bias is not None:
        scores = scores + bias
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    hidden = scores.isneginf().all(-1, keepdim=True)  # such a row gives zeros, not NaN
    weights = scores.masked_fill(hidden, 0).softmax(-1) * ~hidden
    return (weights * dropout_factors(weights, p, seed) if p else weights) @ value


@values_of("_scaled_dot_product_efficient_attention")
def _efficient(query, key, value, bias, _, p=0.0, causal=False, *, scale=None):
    out = _attend(query, key, value, bias, p, seed(), causal, scale)
    return out, SCRATCH, torch.tensor(seed()), SCRATCH


@values_of("_scaled_dot_product_efficient_attention_backward")
def _efficient_backward(
    grad, query, key, value, bias, _out, _sums, seed, _offset, p, _wanted, causal=False, scale=None
):
    def attend(query, key, value, bias=None):
        return [_attend(query, key, value, bias, p, int(seed) if p else 0, causal, scale)]

    inputs = [tensor for tensor in (query, key, value, bias) if tensor is not None]
    return (*gradients(attend, inputs, [grad]), SCRATCH)[:4]


@values_of("_scaled_dot_product_flash_attention")
def _flash(query, key, value, p=0.0, causal=False, _debug=False, *, scale=None):
    out = _attend(query, key, value, None, p, seed(), causal, scale)
    state = torch.tensor([seed(), 0]).view(torch.uint64)
    return out, SCRATCH, SCRATCH, SCRATCH, 0, 0, state, SCRATCH, SCRATCH


@values_of("_scaled_dot_product_flash_attention_backward")
def _flash_backward(grad, query, key, value, *saved, scale=None):
    *_, p, causal, state, _ = saved

    def attend(*inputs):
        return [_attend(*inputs, None, p, int(state.view(torch.int64)[0]), causal, scale)]

    return tuple(gradients(attend, [query, key, value], [grad]))
