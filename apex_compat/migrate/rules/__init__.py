"""The rules, one to a file. docs/cli.md says how to add one.

Those that only ``migrate`` applies are listed in `every`, so that ``run`` starts without them.
"""

from apex_compat.migrate.rules.async_argument import async_argument
from apex_compat.migrate.rules.byte_index import byte_index
from apex_compat.migrate.rules.byte_masks import byte_masks
from apex_compat.migrate.rules.integer_betas import integer_betas
from apex_compat.migrate.rules.sampler_init import sampler_init
from apex_compat.migrate.rules.scheduler_verbose import scheduler_verbose
from apex_compat.migrate.rules.sliced_view import sliced_view
from apex_compat.migrate.rules.yaml_load import yaml_load

__all__ = ["IMPORT_RULES"]

#: The rules that ``run`` applies to the user's modules as they are imported.
IMPORT_RULES = (
    async_argument,
    byte_masks,
    byte_index,
    sliced_view,
    scheduler_verbose,
    sampler_init,
    integer_betas,
    yaml_load,
)
