"""All the rules of ``migrate``."""

from apex_compat.migrate.rules import IMPORT_RULES
from apex_compat.migrate.rules.apex_imports import apex_imports
from apex_compat.migrate.rules.clipping import clipping
from apex_compat.migrate.rules.extension_imports import extension_imports
from apex_compat.migrate.rules.iterator_next import iterator_next
from apex_compat.migrate.rules.local_rank import local_rank
from apex_compat.migrate.rules.module_strings import module_strings
from apex_compat.migrate.rules.real_stft import real_stft
from apex_compat.migrate.rules.removed_imports import removed_imports
from apex_compat.migrate.rules.removed_names import removed_names
from apex_compat.migrate.rules.torch_load import torch_load
from apex_compat.migrate.rules.unsupported_names import unsupported_names

__all__ = ["RULES"]

RULES = (
    apex_imports,
    extension_imports,
    module_strings,
    unsupported_names,
    removed_imports,
    removed_names,
    *IMPORT_RULES,
    real_stft,
    iterator_next,
    local_rank,
    clipping,
    torch_load,
)
