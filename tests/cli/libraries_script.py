"""Trains a tiny model through a library's own apex code: ``libraries_script.py LIBRARY LEVEL...``.

Prints a line of JSON with, for each level, the losses, the dtype of a layer's output and the number
of backward passes that amp scaled. Level "none" is the same library without apex.
"""

import importlib.util
import json
import sys

import torch
from torch import nn

STEPS = 6
SCALE = 128.0  # low enough that no step is skipped, so that the curves can be compared


def regression():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    x = torch.randn(16, 4)
    return model, torch.optim.SGD(model.parameters(), lr=0.1), x, x.sum(1, keepdim=True)


def initialize(model, optimizer, level):
    from apex import amp

    return amp.initialize(model, optimizer, opt_level=level, loss_scale=SCALE, verbosity=0)


def ignite(level, watch):
    from ignite.engine import Events, create_supervised_trainer, supervised_training_step_apex
    from ignite.engine.engine import Engine

    model, optimizer, x, y = regression()
    watch(model[0])
    if level == "none":
        trainer = create_supervised_trainer(model, optimizer, nn.MSELoss())
    else:
        model, optimizer = initialize(model, optimizer, level)
        trainer = Engine(supervised_training_step_apex(model, optimizer, nn.MSELoss()))
    losses = []
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda e: losses.append(e.state.output))
    trainer.run([(x, y)] * STEPS)
    return losses


def timm(level, watch):
    from timm.utils import ApexScaler, NativeScaler

    model, optimizer, x, y = regression()
    watch(model[0])
    scaler = NativeScaler("cpu") if level == "none" else ApexScaler()
    if level != "none":
        model, optimizer = initialize(model, optimizer, level)
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        scaler(loss, optimizer, clip_grad=2.0, parameters=model.parameters())
        scaler.load_state_dict(scaler.state_dict())
        losses.append(loss.item())
    return losses


def mmengine(level, watch):
    importlib.import_module("mmengine.model")  # mmengine.optim cannot be imported first
    from mmengine.optim import ApexOptimWrapper, OptimWrapper

    model, optimizer, x, y = regression()
    watch(model[0])
    common = {"optimizer": optimizer, "clip_grad": {"max_norm": 2.0}}
    if level == "none":
        wrapper = OptimWrapper(**common)
    else:
        wrapper = ApexOptimWrapper(opt_level=level, loss_scale=SCALE, verbosity=0, **common)
    losses = []
    for _ in range(STEPS):
        with wrapper.optim_context(model):
            loss = nn.functional.mse_loss(model(x), y)
        wrapper.update_params(loss)
        wrapper.load_state_dict(wrapper.state_dict())
        losses.append(loss.item())
    return losses


def transformers(level, watch):
    from accelerate.state import AcceleratorState
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    AcceleratorState._reset_state(reset_partial_state=True)
    torch.manual_seed(0)
    dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    model = GPT2LMHeadModel(GPT2Config(32, 16, n_embd=16, n_layer=1, n_head=2, **dropout))
    watch(model.lm_head)
    apex = {"fp16": True, "half_precision_backend": "apex", "fp16_opt_level": level}
    arguments = TrainingArguments(
        "output",
        max_steps=STEPS,
        learning_rate=0.02,
        logging_steps=1,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
        **({} if level == "none" else apex),
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (8, 16))]
    trainer = Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def t5():
    from transformers import T5Config, T5Model

    torch.manual_seed(0)
    model = T5Model(T5Config(32, d_model=16, d_kv=4, d_ff=16, num_layers=2, num_heads=2)).eval()
    tokens = torch.randint(32, (2, 5))
    output = model(tokens, decoder_input_ids=tokens).last_hidden_state
    return {"norm": type(model.encoder.final_layer_norm).__name__, "output": output.tolist()}


def train(library, level):
    dtypes = set()

    def watch(layer):
        layer.register_forward_hook(lambda layer, inputs, output: dtypes.add(str(output.dtype)))

    result = {"losses": library(level, watch), "dtypes": sorted(dtypes)}
    if level != "none":
        from apex import amp

        result["passes"] = amp.state_dict()["loss_scaler0"]["unskipped"]
    return result


if __name__ == "__main__":
    name, *levels = sys.argv[1:]
    results = {level: train(globals()[name], level) for level in levels} if levels else t5()
    print(json.dumps(results))
