"""Questions that qrepack puts to other libraries. Nothing here changes a library, or imports it unasked."""

from . import (
    accelerate,
    diffusers,
    diffusers_pipelines,
    fsdp,
    mmgp,
    peft,
    transformers,
    transformers_configs,
    transformers_keys,
)
