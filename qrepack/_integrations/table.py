"""Every change that qrepack makes to a library other than quanto: what is wrapped, when, and why."""

from . import accelerate, diffusers, fsdp, loaders, peft, quanto_configs, savers, transformers_models
from .library_layers import Change, LibraryLayer

_MODEL = "transformers.modeling_utils:PreTrainedModel"
_DIFFUSION_MODEL = "diffusers.models.modeling_utils:ModelMixin"
_PIPELINE = "diffusers.pipelines.pipeline_utils:DiffusionPipeline"
_SAVES_SAFELY = "The library would save without the map and the marker, over any checkpoint, and in many steps."
_READS_CODES = "The library would skip quanto's keys, and return random weights."
_KEEPS_SUBCLASSES = "The library would replace a subclass of Linear by a class that lacks its `forward`."

# These act only on models that hold qrepack's weights, and stay in place for good.
ALWAYS = [
    Change(f"{_MODEL}.save_pretrained", "save_directory", savers.save_model, _SAVES_SAFELY),
    Change(f"{_DIFFUSION_MODEL}.save_pretrained", "save_directory", savers.save_model, _SAVES_SAFELY),
    Change(f"{_PIPELINE}.save_pretrained", "save_directory", savers.save_pipeline, _SAVES_SAFELY),
    Change(
        f"{_MODEL}.tie_weights",
        "self",
        transformers_models.keep_frozen,
        "A quantized head would get the float embedding, and quantize it again in every call.",
    ),
    Change(
        f"{_MODEL}.resize_token_embeddings",
        "self",
        transformers_models.keep_frozen,
        "A quantized head would be replaced by a float one.",
    ),
    Change(
        f"{_MODEL}.get_memory_footprint",
        "self",
        transformers_models.packed_footprint,
        "A quantized weight would count as the floats that it stands for.",
    ),
    Change(
        f"{_DIFFUSION_MODEL}.get_memory_footprint",
        "self",
        transformers_models.packed_footprint,
        "A quantized weight would count as the floats that it stands for.",
    ),
    Change(
        "accelerate.hooks:AlignDevicesHook.init_hook",
        "module",
        accelerate.init_hook,
        "An offloading hook looks a weight up whole, in a state dict that has only its parts.",
    ),
    Change(
        "diffusers.loaders.lora_pipeline:FluxLoraLoaderMixin._maybe_expand_lora_state_dict",
        "transformer lora_state_dict",
        diffusers.with_whole_weights,
        "FLUX's LoRA loader looks a weight up whole, in a state dict that has only its parts.",
    ),
    Change(
        "diffusers.hooks.group_offloading:ModuleGroup._offload_to_disk",
        "self",
        diffusers.refuse_group_on_disk,
        "Group offloading writes each tensor's raw memory, which a quantized weight lacks.",
    ),
    Change(
        "diffusers.hooks.layerwise_casting:apply_layerwise_casting_hook",
        "module",
        diffusers.cast_only_floats,
        "Layerwise casting would round a quantized layer's scales to float8.",
    ),
    Change(
        "peft.utils.other:ModulesToSaveWrapper.update",
        "self",
        peft.train_copies_as_floats,
        "The trainable copy of a quantized layer would lose each step to rounding.",
    ),
    Change(
        "peft.tuners.lora.layer:_ConvNd.update_layer",
        "self",
        peft.adapt_with_float_layers,
        "PEFT builds a convolution's adapter from the class of its base layer, which is a quantized one.",
    ),
    Change(
        "torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam.__init__",
        "self",
        fsdp.shard_quantized,
        "FSDP2 would dequantize a weight in order to shard it.",
    ),
]

# These also change what the libraries do with other models and checkpoints, so they wait for `patch()`.
UNDER_PATCH = [
    Change(f"{_MODEL}.from_pretrained", "pretrained_model_name_or_path", loaders.load_transformers_model, _READS_CODES),
    Change(
        f"{_DIFFUSION_MODEL}.from_pretrained",
        "pretrained_model_name_or_path",
        loaders.load_diffusers_model,
        _READS_CODES,
    ),
    Change(
        f"{_PIPELINE}.from_pretrained",
        "pretrained_model_name_or_path",
        loaders.load_pipeline,
        "diffusers would leave the components' maps on the hub, and cast the float components to float32.",
    ),
    Change(
        "transformers.quantizers.quantizer_quanto:QuantoHfQuantizer._process_model_before_weight_loading",
        "model",
        quanto_configs.keep_subclasses,
        _KEEPS_SUBCLASSES,
    ),
    Change(
        "diffusers.quantizers.quanto.quanto_quantizer:QuantoQuantizer._process_model_before_weight_loading",
        "model",
        quanto_configs.keep_subclasses,
        _KEEPS_SUBCLASSES,
    ),
    Change(
        "transformers.integrations.quanto:QuantoQuantize.convert",
        "input_dict model full_layer_name",
        quanto_configs.quantize_every_part,
        "Of a tensor that transformers splits into several layers, it would quantize only the first part.",
    ),
]

ALWAYS_LAYER, PATCH_LAYER = LibraryLayer("qrepack", 0, ALWAYS), LibraryLayer("patch()", 1, UNDER_PATCH)
