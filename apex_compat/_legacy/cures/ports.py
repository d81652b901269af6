"""Ports above 65535, of which torch used to keep the low 16 bits."""

import os
import re
from typing import Any

from apex_compat._legacy.cures import INCURABLE
from apex_compat._legacy.targets import Function

_PORTS = 2**16


def wrapped_port(
    init: Function, backend: Any = None, init_method: Any = None, *args: Any, **kwargs: Any
) -> Any:
    url = re.fullmatch(r"(tcp://.+:)(\d+)(.*)", init_method or "")
    port = int(url[2] if url else os.environ.get("MASTER_PORT", 0))
    if port < _PORTS or not port % _PORTS:
        return INCURABLE
    if url:
        init_method = f"{url[1]}{port % _PORTS}{url[3]}"
    else:
        os.environ["MASTER_PORT"] = str(port % _PORTS)
    return init(backend, init_method, *args, **kwargs)
