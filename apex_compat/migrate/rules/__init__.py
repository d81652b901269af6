"""The rules, one to a file. docs/cli.md says how to add one."""

from apex_compat.migrate.rules.apex_imports import apex_imports
from apex_compat.migrate.rules.async_argument import async_argument
from apex_compat.migrate.rules.byte_index import byte_index
from apex_compat.migrate.rules.byte_masks import byte_masks
from apex_compat.migrate.rules.clipping import clipping
from apex_compat.migrate.rules.extension_imports import extension_imports
from apex_compat.migrate.rules.integer_betas import integer_betas
from apex_compat.migrate.rules.iterator_next import iterator_next
from apex_compat.migrate.rules.local_rank import local_rank
from apex_compat.migrate.rules.module_strings import module_strings
from apex_compat.migrate.rules.real_stft import real_stft
from apex_compat.migrate.rules.removed_imports import removed_imports
from apex_compat.migrate.rules.removed_names import removed_names
from apex_compat.migrate.rules.sampler_init import sampler_init
from apex_compat.migrate.rules.scheduler_verbose import scheduler_verbose
from apex_compat.migrate.rules.sliced_view import sliced_view
from apex_compat.migrate.rules.torch_load import torch_load
from apex_compat.migrate.rules.unsupported_names import unsupported_names
from apex_compat.migrate.rules.yaml_load import yaml_load

__all__ = ["IMPORT_RULES", "RULES"]

RULES = (
    apex_imports,
    extension_imports,
    module_strings,
    unsupported_names,
    removed_imports,
    removed_names,
    async_argument,
    byte_masks,
    byte_index,
    sliced_view,
    scheduler_verbose,
    sampler_init,
    integer_betas,
    real_stft,
    yaml_load,
    iterator_next,
    local_rank,
    clipping,
    torch_load,
)

#: The rules that ``run`` applies to the user's modules as they are imported.
IMPORT_RULES = tuple(rule for rule in RULES if rule.on_import)
