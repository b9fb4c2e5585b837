"""The changes that qrepack makes to other libraries: what is changed, when, and why.

Two small ones are made where they are needed. While quanto compiles, `bounded_lock_waits` gives torch's build lock a
time limit. And `give_methods` tells `copyreg` how to copy a quantized module to which it has bound methods.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial

import optimum.quanto
from optimum.quanto import ActivationQBytesTensor, QTensor, WeightQBitsTensor, WeightQBytesTensor
from optimum.quanto.nn import QModuleMixin
from optimum.quanto.tensor.weights.awq import AWQWeightQBitsTensor
from optimum.quanto.tensor.weights.marlin import MarlinF8QBytesTensor, MarlinInt4WeightQBitsTensor
from optimum.quanto.tensor.weights.tinygemm import TinyGemmWeightQBitsTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._libraries.transformers import HAS_VALUES
from .._model.module_methods import freeze, load_from_state_dict
from .._runtime.torch_private import guard_data_assignment
from .._tensor.tensor import Dequantize, Repackable, refuse_as_data
from . import (
    accelerate,
    diffusers,
    fsdp,
    loaders,
    peft,
    quanto,
    quanto_configs,
    savers,
    single_files,
    torch,
    transformers,
)
from . import quanto_tensors as tensors
from .overrides import Change, ChangeSet, Override, OverrideSet

_MODEL = "transformers.modeling_utils:PreTrainedModel"
_DIFFUSION_MODEL = "diffusers.models.modeling_utils:ModelMixin"
_PIPELINE = "diffusers.pipelines.pipeline_utils:DiffusionPipeline"
_AUTO_CLASSES = "transformers.models.auto.auto_factory"
_SINGLE_FILE = "diffusers.loaders.single_file_model:FromOriginalModelMixin"
_FLUX_LORAS = "diffusers.loaders.lora_pipeline:FluxLoraLoaderMixin"
_ADAPTED_LAYER = "peft.tuners.tuners_utils:BaseTunerLayer"
_QUANTIZER = "transformers.quantizers.quantizer_quanto:QuantoHfQuantizer"
_DIFFUSION_QUANTIZER = "diffusers.quantizers.quanto.quanto_quantizer:QuantoQuantizer"
_FUSING_ATTENTIONS = [
    "diffusers.models.attention:AttentionModuleMixin",
    "diffusers.models.attention_processor:Attention",
    "diffusers.models.transformers.transformer_chronoedit:WanAttention",
    "diffusers.models.transformers.transformer_helios:HeliosAttention",
    "diffusers.models.transformers.transformer_skyreels_v2:SkyReelsV2Attention",
    "diffusers.models.transformers.transformer_wan:WanAttention",
    "diffusers.models.transformers.transformer_wan_animate:WanAttention",
    "diffusers.models.transformers.transformer_wan_animate_2:WanAnimate2Attention",
]

# These act only on models that hold qrepack's weights. They need no `patch()`, and stay in place for good.
ALWAYS = [
    # The library would save without the map and the marker, over any checkpoint, and in many steps.
    Change(f"{_MODEL}.save_pretrained", "save_directory", savers.save_model),
    Change(f"{_DIFFUSION_MODEL}.save_pretrained", "save_directory", savers.save_model),
    Change(f"{_PIPELINE}.save_pretrained", "save_directory", savers.save_pipeline),
    # A quantized head would get float weights, and quantize them again in every call, or be replaced by a float one.
    Change(f"{_MODEL}.tie_weights", "self", transformers.keep_frozen),
    Change(f"{_MODEL}.resize_token_embeddings", "self", transformers.keep_frozen),
    # transformers 4 would draw random values for a quantized weight.
    Change(f"{_MODEL}.initialize_weights", "self", transformers.spare_quantized_weights),
    # The adapter of an offloaded layer would never get its values.
    Change(
        "transformers.integrations.peft:PeftAdapterMixin.load_adapter", "self", transformers.refuse_adapter_if_offloaded
    ),
    # A quantized weight would count as the floats that it stands for.
    Change(f"{_MODEL}.get_memory_footprint", "self", transformers.packed_footprint),
    Change(f"{_DIFFUSION_MODEL}.get_memory_footprint", "self", transformers.packed_footprint),
    # These look a weight up whole, in a state dict that has only its parts.
    Change("accelerate.hooks:AlignDevicesHook.init_hook", "module", accelerate.init_hook),
    Change(f"{_FLUX_LORAS}._maybe_expand_lora_state_dict", "transformer lora_state_dict", diffusers.with_whole_weights),
    # Group offloading writes each tensor's raw memory, which a quantized weight lacks.
    Change("diffusers.hooks.group_offloading:ModuleGroup._offload_to_disk", "self", diffusers.refuse_group_on_disk),
    # diffusers 0.44 would move a weight's inner tensors one by one, which leaves it in the other device's layout.
    Change("diffusers.hooks.group_offloading:is_traceable_wrapper_subclass", "", diffusers.false_for_weights),
    Change("diffusers.hooks.group_offloading:_can_stage", "", diffusers.false_for_weights),
    # Layerwise casting would round a quantized layer's scales to float8.
    Change("diffusers.hooks.layerwise_casting:apply_layerwise_casting_hook", "module", diffusers.cast_only_floats),
    # The fused layers would be dense copies.
    *(Change(f"{attention}.fuse_projections", "self", diffusers.fuse_codes) for attention in _FUSING_ATTENTIONS),
    # With `strict=False`, a float layer would skip a quantized weight, and quantized experts would skip a float stack.
    Change("torch.nn.modules.module:Module._load_from_state_dict", "state_dict prefix", torch.load_either_form),
    # The trainable copy of a quantized layer would lose each step to rounding.
    Change("peft.utils.other:ModulesToSaveWrapper.update", "self", peft.train_copies_as_floats),
    # PEFT builds a convolution's adapter from the class of its base layer, which is a quantized one.
    Change("peft.tuners.lora.layer:_ConvNd.update_layer", "self", peft.adapt_with_float_layers),
    # PEFT would take a list of quantized experts for a layer, and would skip an adapter that is meant for their stack.
    # Rounding would shift the outputs of a base that the adapter's initialisation rewrites.
    Change("peft.tuners.tuners_utils:BaseTuner.inject_adapter", "model", peft.adapt_like_the_float_model),
    Change("peft.tuners.tuners_utils:BaseTuner._inject_parameters", "peft_config model", peft.adapt_stacks_as_floats),
    # Rounding would erase most of a merged update, and unmerging would round a second time.
    Change(f"{_ADAPTED_LAYER}.merge", "self", peft.merge_and_keep_update, in_subclasses=True),
    Change(f"{_ADAPTED_LAYER}.unmerge", "self", peft.unmerge_and_restore_base, in_subclasses=True),
    # The update of a head would also go into the embedding that it is tied to, and the other way round.
    Change("peft.tuners.tuners_utils:BaseTuner._check_merge_allowed", "self", peft.untie_before_merging),
    # A later adapter would name the unmerged checkpoint as its base. PEFT 0.17 has the method in each tuner.
    Change("peft.tuners.tuners_utils:BaseTuner.merge_and_unload", "self", peft.merge_and_forget_base),
    Change("peft.tuners.lora.model:LoraModel.merge_and_unload", "self", peft.merge_and_forget_base),
    # diffusers would have scaled the adapter of a layer that then refuses to merge, and would scale it again next time.
    Change("diffusers.loaders.peft:PeftAdapterMixin.fuse_lora", "self", peft.check_before_merging),
    # These write their update into the weight, or into a copy of it, in each forward pass, where it would be rounded.
    Change("peft.tuners.shira.layer:Linear.forward", "self", peft.run_on_floats),
    Change("peft.tuners.paca.layer:PacaLayer._get_weight_for_matmul", "self", peft.run_on_floats),
    # An adapter would name its float base, and not say how that was quantized.
    Change("peft.peft_model:PeftModel.save_pretrained", "self", peft.save_with_base_record),
    Change("peft.config:PeftConfigMixin.save_pretrained", "self", peft.keep_base_record),
    # FSDP2 would dequantize a weight in order to shard it.
    Change("torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam.__init__", "self", fsdp.shard_quantized),
]

# These also change what the libraries do with other models and checkpoints, so they wait for `patch()`.
UNDER_PATCH = [
    # The library would skip quanto's keys, and return random weights.
    Change(f"{_MODEL}.from_pretrained", "pretrained_model_name_or_path", loaders.load_transformers_model),
    Change(f"{_DIFFUSION_MODEL}.from_pretrained", "pretrained_model_name_or_path", loaders.load_diffusers_model),
    # PEFT would load the float base of an adapter that was trained on a quantized one.
    Change("peft.auto:_BaseAutoPeftModel.from_pretrained", "pretrained_model_name_or_path", loaders.load_peft_model),
    # diffusers would skip the scales or the codes of a quantized single file, and leave a `QuantoConfig`'s on `meta`.
    Change(f"{_SINGLE_FILE}.from_single_file", "pretrained_model_link_or_path_or_dict", single_files.load_single_file),
    # diffusers would leave the components' maps on the hub, and cast the float components to float32.
    Change(f"{_PIPELINE}.from_pretrained", "pretrained_model_name_or_path", loaders.load_pipeline),
    # An Auto class reads the config before qrepack sees the folder, and would refuse one with a BOM.
    Change("transformers.configuration_utils:PretrainedConfig._dict_from_json_file", "json_file", loaders.read_config),
    # It would also load the float base that an adapter names, in place of the quantized weights beside the adapter.
    Change(f"{_AUTO_CLASSES}:find_adapter_config_file", "model_id", loaders.find_adapter_to_follow),
    # A `QuantoConfig` would replace a subclass of Linear by a class that lacks its `forward`.
    Change(f"{_QUANTIZER}._process_model_before_weight_loading", "model", quanto_configs.keep_subclasses),
    Change(f"{_DIFFUSION_QUANTIZER}._process_model_before_weight_loading", "model", quanto_configs.keep_subclasses),
    # Of a tensor that transformers splits into several layers, it would quantize only the first part.
    Change(
        "transformers.integrations.quanto:QuantoQuantize.convert",
        "input_dict model",
        quanto_configs.quantize_every_part,
    ),
]

# These are quanto's classes for the plain layout, each with the parameters of its `create`.
_PLAIN = {
    WeightQBitsTensor: "qtype axis group_size size stride data scale shift requires_grad",
    WeightQBytesTensor: "qtype axis size stride data scale activation_qtype requires_grad",
}
# These are its classes for the other layouts, each with the method that converts to the plain one.
_PACKED = dict.fromkeys(
    (TinyGemmWeightQBitsTensor, AWQWeightQBitsTensor, MarlinInt4WeightQBitsTensor), "weight_qbits_tensor"
)
_PACKED[MarlinF8QBytesTensor] = "weight_qbytes_tensor"
_WRAPPERS = [getattr(optimum.quanto, f"Quantized{name}Model", None) for name in ("Diffusers", "Transformers")]
_LOADING = "self state_dict prefix local_metadata strict missing_keys unexpected_keys error_msgs"
_QUANTIZING = "model weights activations optimizer include exclude"
_REQUANTIZING = "model state_dict quantization_map device"


def _each(
    classes: Iterable[type | None], name: str, parameters: str | None, make: Callable[..., object]
) -> list[Override]:
    return [Override(cls, name, parameters, make) for cls in classes if cls is not None]


# `patch()` makes these changes to quanto itself.
_QUANTO = [
    # quanto changes a weight's layout by unpacking every code.
    *(Override(cls, "create", taken, partial(tensors.create_repacked, cls)) for cls, taken in _PLAIN.items()),
    *_each(_PLAIN, "optimize", "self", tensors.if_readable(tensors.optimized_copy)),
    *(
        Override(cls, name, "self", tensors.if_readable(Repackable.weight_qbits_tensor))
        for cls, name in _PACKED.items()
    ),
    *_each([WeightQBitsTensor, *_PACKED], "dequantize", "self", tensors.if_readable(Dequantize.apply)),
    *_each(_PLAIN, "__repr__", "self", tensors.if_readable(Repackable.__repr__)),
    # quanto's tensors lose writes, and fail under torch.compile and in inference mode.
    *_each(_PLAIN, "__torch_dispatch__", "op types args kwargs", tensors.adopting_dispatch),
    *_each([*_PLAIN, *_PACKED], "__torch_function__", "func types args kwargs", tensors.adopting_function),
    Override(ActivationQBytesTensor, "__torch_dispatch__", "op types args kwargs", tensors.dispatch_activation),
    # quanto's comparison is False for a subclass, and for one weight in two layouts.
    Override(QTensor, "equal", "self other", tensors.equal_across_layouts),
    # transformers would draw random values for a quantized weight after loading it.
    *_each(_PLAIN, HAS_VALUES, None, lambda _: True),
    # quanto's modules drop a subclass's code, freeze and load slowly, and mishandle a layer without a quantized weight.
    Override(QModuleMixin, "from_module", "module weights activations optimizer", quanto.keeping_subclasses),
    Override(QModuleMixin, "freeze", "self", lambda _: freeze),
    Override(QModuleMixin, "_load_from_state_dict", _LOADING, lambda _: load_from_state_dict),
    Override(QModuleMixin, "_save_to_state_dict", "self destination prefix keep_vars", quanto.without_absent_weight),
    Override(QModuleMixin, "qweight", "self", quanto.float_weight_if_unquantized),
    # Replacing a function's code, not its name, also reaches everyone who has already imported it.
    Override(optimum.quanto.requantize, "__code__", _REQUANTIZING, lambda _: quanto.requantize_trampoline.__code__),
    Override(optimum.quanto.quantize, "__code__", _QUANTIZING, lambda _: quanto.quantize_trampoline.__code__),
    Override(optimum.quanto.freeze, "__code__", "model", lambda _: quanto.freeze_trampoline.__code__),
    # Pipelines move and hook only modules, which quanto's wrappers of a whole model are not.
    *_each(_WRAPPERS, "__getattribute__", "self name", quanto.pose_as_module),
    *_each(_WRAPPERS, "__setattr__", "self name value", quanto.pass_to_module),
    *_each(_WRAPPERS, "__delattr__", "self name", quanto.pass_to_module),
    # The wrappers do not find the map of a checkpoint that quanto alone would misread.
    *_each(_WRAPPERS, "from_pretrained", "pretrained_model_name_or_path kwargs", quanto.with_own_map),
]

# These are in place only inside `disable_optimizations()`, where quanto must not choose a layout.
_PLAIN_ONLY = [
    *(Override(cls, "create", taken, partial(tensors.create_plain_if_asked, cls)) for cls, taken in _PLAIN.items()),
    Override(WeightQBitsTensor, "optimize", "self", tensors.optimize_unless_plain),
]

QUANTO_UNDER_PATCH, LIBRARIES_UNDER_PATCH = OverrideSet("patch()", 1, _QUANTO), ChangeSet("patch()", 1, UNDER_PATCH)
WHILE_PLAIN = OverrideSet("disable_optimizations()", 0, _PLAIN_ONLY)


@cache
def install_for_good() -> None:
    """Make the changes that need no `patch()`. The first use of a public name, or of a pickle, calls this."""
    (changes := ChangeSet("qrepack", 0, ALWAYS)).watch()
    changes.hold()
    # `dense.data = weight` would crash the process, and torch tells the weight's class nothing of that assignment.
    guard_data_assignment(refuse_as_data)
    # Rounding would erase most of each step that an optimizer takes on a quantized weight.
    register_optimizer_step_pre_hook(torch.refuse_quantized_steps)
