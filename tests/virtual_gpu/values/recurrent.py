"""cuDNN's recurrent layers, and the fused cells that torch uses without cuDNN."""

from typing import NamedTuple

import torch

from . import SCRATCH, dropout_factors, gradients, values_of

_LSTM = 2
_RUN = (torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru)
_GATES = (1, 1, 4, 3)


class _Options(NamedTuple):
    mode: int
    hidden_size: int
    proj_size: int
    layers: int
    batch_first: bool
    dropout: float
    train: bool
    bidirectional: bool
    batch_sizes: list


def _as_bytes(seed):
    return torch.tensor([seed]).view(torch.uint8)


def _shaped(weights, stride, options):
    """Autocast hands the weights over flat. ``stride`` of them belong to each direction."""
    gates = options.hidden_size * _GATES[options.mode]
    biases = 2 if stride >= 4 else 0
    shapes = [(gates, -1), (gates, -1), *[(-1,)] * biases, (options.proj_size, -1)]
    return [weight.reshape(shapes[i % stride]) for i, weight in enumerate(weights)]


def _recurrent(x, h, c, weights, stride, options, seed):
    """One layer at a time, with our own dropout between. In fp64, which oneDNN leaves to torch."""
    ways = 1 + options.bidirectional
    weights = [weight.double() for weight in _shaped(weights, stride, options)]
    x, states = x.double(), []
    for layer in range(options.layers):
        if layer and options.train and options.dropout:
            x = x * dropout_factors(x, options.dropout, seed + layer)
        state = [part[layer * ways :][:ways].double() for part in (h, c)]
        own = weights[layer * ways * stride :][: ways * stride]
        shared = (state if options.mode == _LSTM else state[0], own, stride >= 4, 1, 0.0, False)
        if options.batch_sizes:
            arguments = (torch.tensor(options.batch_sizes), *shared, options.bidirectional)
        else:
            arguments = (*shared, options.bidirectional, options.batch_first)
        x, *final = _RUN[options.mode](x, *arguments)
        states.append(final)
    return x, *map(torch.cat, zip(*states, strict=True))


@values_of("_cudnn_init_dropout_state")
def _dropout_state(_p, _train, seed, **_):
    return _as_bytes(seed)


@values_of("_cudnn_rnn")
def _rnn(x, weights, stride, _flat, h, c, *rest):
    options, state = _Options(*rest[:-1]), rest[-1]
    seed = 0
    if state is not None and state.numel():  # like cuDNN, each call moves the state on
        seed = int(state.view(torch.int64).add_(options.layers))
    out, h, *c = _recurrent(x, h, h if c is None else c, weights, stride, options, seed)
    return out, h, c[0] if c else SCRATCH, _as_bytes(seed), SCRATCH


@values_of("_cudnn_rnn_backward")
def _rnn_backward(x, weights, stride, _flat, h, c, _out, d_out, d_h, d_c, *rest):
    *options, _state, reserve, _wanted = rest

    def run(x, h, c, *weights):
        return _recurrent(
            x, h, c, weights, stride, _Options(*options), int(reserve.view(torch.int64))
        )

    grads = gradients(run, [x, h, h if c is None else c, *weights], [d_out, d_h, d_c])
    return *grads[:3], grads[3:]


def _plus(gates, bias):
    return gates if bias is None else gates + bias


@values_of("_thnn_fused_lstm_cell")
def _lstm_cell(from_input, from_state, c, input_bias=None, state_bias=None):
    i, f, g, o = (_plus(from_input, input_bias) + _plus(from_state, state_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    c = f * c + i * g
    return o * c.tanh(), c, torch.cat([i, f, g, o], 1)


@values_of("_thnn_fused_lstm_cell_backward_impl")
def _lstm_cell_backward(d_h, d_c, c_before, c, gates, _has_bias):
    i, f, g, o = gates.chunk(4, 1)
    d_h, squashed = torch.zeros_like(c) if d_h is None else d_h, c.tanh()
    d_c = _plus(d_h * o * (1 - squashed**2), d_c)
    d_i, d_f = d_c * g * i * (1 - i), d_c * c_before * f * (1 - f)
    d_gates = torch.cat([d_i, d_f, d_c * i * (1 - g**2), d_h * squashed * o * (1 - o)], 1)
    return d_gates, d_c * f, d_gates.sum(0)


@values_of("_thnn_fused_gru_cell")
def _gru_cell(from_input, from_state, h, input_bias=None, state_bias=None):
    x_r, x_z, x_n = _plus(from_input, input_bias).chunk(3, 1)
    h_r, h_z, h_n = _plus(from_state, state_bias).chunk(3, 1)
    r, z = (x_r + h_r).sigmoid(), (x_z + h_z).sigmoid()
    n = (x_n + r * h_n).tanh()
    return n + z * (h - n), torch.cat([r, z, n, h, h_n], 1)


@values_of("_thnn_fused_gru_cell_backward")
def _gru_cell_backward(d_h, saved, _has_bias):
    r, z, n, h, h_n = saved.chunk(5, 1)
    d_n = d_h * (1 - z) * (1 - n**2)
    d_r, d_z = d_n * h_n * r * (1 - r), d_h * (h - n) * z * (1 - z)
    d_input, d_state = torch.cat([d_r, d_z, d_n], 1), torch.cat([d_r, d_z, d_n * r], 1)
    return d_input, d_state, d_h * z, d_input.sum(0), d_state.sum(0)
