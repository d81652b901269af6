"""Writes the files in data/. Run it with torch 1.4.0 on Python 2.7 and 3.8, and with torch 1.7.1.

The tests call `values` on today's torch, and compare.
"""

import argparse
import collections
import datetime
import os
import pickle
import sys

import numpy
import torch


def values():
    weight = torch.arange(12.0).view(3, 4)
    norm = torch.nn.BatchNorm1d(2)
    counts = collections.defaultdict(list)
    counts["seen"].append(3)
    return {
        "state": collections.OrderedDict([("weight", weight), ("column", weight[1:, 2])]),
        "norm": norm.state_dict(),
        "parameter": torch.nn.Parameter(torch.tensor([0.5, -2.0]).half()),
        "others": [torch.tensor(7), torch.tensor([True, False]), torch.zeros(0, 3)],
        "sparse": torch.tensor([[0.0, 2.0], [3.0, 0.0]]).to_sparse(),
        "quantized": torch.quantize_per_tensor(weight, 0.5, 1, torch.quint8),
        "args": argparse.Namespace(lr=0.1, name=b"caf\xc3\xa9".decode("utf-8"), layers=(2, 3)),
        "containers": [{1, 2}, counts, collections.deque([0.5], 4), collections.Counter("aab")],
        "numpy": [numpy.float32(-0.75), numpy.linspace(-1, 1, 6).reshape(2, 3).T],
        "started": datetime.datetime(2019, 12, 31, 23, 59, 1, 999999),
        "steps": 2**70,
    }


if __name__ == "__main__":
    stem = "torch" + torch.__version__.split("+")[0] + "-python" + str(sys.version_info[0])
    stem = os.path.join(os.path.dirname(os.path.abspath(__file__)), "data", stem)
    torch.save(values(), stem + ".pt")
    if pickle.HIGHEST_PROTOCOL >= 4:
        torch.save(values(), stem + "-protocol4.pt", pickle_protocol=4)
