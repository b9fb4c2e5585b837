"""Small random diffusers pipelines."""

import diffusers
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers


def tiny_tokenizer(vocabulary=("a", "cat")):
    ids = {word: id for id, word in enumerate(["<pad>", "<unk>", *vocabulary])}
    words = Tokenizer(models.WordLevel(ids, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", model_max_length=8)


def _clip(cls=transformers.CLIPTextModel):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "projection_dim": 32}
    tokens = {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 2}
    return cls(transformers.CLIPTextConfig(num_hidden_layers=1, num_attention_heads=2, **sizes, **tokens))


def _vae(**options):
    return diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=2, latent_channels=4, **options)


def _finished(pipeline, dtype):
    for part in pipeline.components.values():
        if isinstance(part, torch.nn.Module):
            torch.nn.Module.to(part, dtype).eval()
    return pipeline


def tiny_flux_pipeline(dtype=torch.bfloat16):
    t5 = transformers.T5Config(vocab_size=8, d_model=256, d_kv=16, d_ff=64, num_layers=1, num_heads=2)
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=256,
        pooled_projection_dim=32,
        axes_dims_rope=[4, 4, 8],
    )
    pipeline = diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=_vae(shift_factor=0.1),
        text_encoder=_clip(),
        tokenizer=tiny_tokenizer(),
        text_encoder_2=transformers.T5EncoderModel(t5),
        tokenizer_2=tiny_tokenizer(),
        transformer=transformer,
    )
    return _finished(pipeline, dtype)


def tiny_sdxl_pipeline(dtype=torch.float32):
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=2,
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        attention_head_dim=2,
        cross_attention_dim=64,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=80,
    )
    pipeline = diffusers.StableDiffusionXLPipeline(
        vae=_vae(),
        text_encoder=_clip(),
        text_encoder_2=_clip(transformers.CLIPTextModelWithProjection),
        tokenizer=tiny_tokenizer(),
        tokenizer_2=tiny_tokenizer(),
        unet=unet,
        scheduler=diffusers.EulerDiscreteScheduler(),
        force_zeros_for_empty_prompt=False,
    )
    return _finished(pipeline, dtype)


def image_of(pipeline):
    options = {"max_sequence_length": 8} if isinstance(pipeline, diffusers.FluxPipeline) else {}
    generator = torch.Generator().manual_seed(0)
    pipeline.set_progress_bar_config(disable=True)
    size = {"height": 8, "width": 8}
    image = pipeline("a cat", num_inference_steps=2, generator=generator, output_type="pt", **size, **options).images
    assert image.float().std() > 0.01
    return image.cpu()
