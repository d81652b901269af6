"""Mixed precision with apex.amp's interface.

model, optimizer = amp.initialize(model, optimizer, opt_level="O2")
with amp.scale_loss(loss, optimizer) as scaled_loss:
    scaled_loss.backward()
optimizer.step()
"""

from apex_compat.amp import amp, frontend, handle, lists, opt, scaler

# As in apex, `amp._amp_state` is the state object, which shadows the module of that name.
from apex_compat.amp._amp_state import _amp_state, master_params
from apex_compat.amp._control import autocast, keep_fp32, restore
from apex_compat.amp._report import Report, report
from apex_compat.amp.amp import (
    float_function,
    half_function,
    init,
    promote_function,
    register_float_function,
    register_half_function,
    register_promote_function,
)
from apex_compat.amp.frontend import initialize, load_state_dict, state_dict
from apex_compat.amp.handle import disable_casts, scale_loss

__all__ = [
    "Report",
    "_amp_state",
    "amp",
    "autocast",
    "disable_casts",
    "float_function",
    "frontend",
    "half_function",
    "handle",
    "init",
    "initialize",
    "keep_fp32",
    "lists",
    "load_state_dict",
    "master_params",
    "opt",
    "promote_function",
    "register_float_function",
    "register_half_function",
    "register_promote_function",
    "report",
    "restore",
    "scale_loss",
    "scaler",
    "state_dict",
]
