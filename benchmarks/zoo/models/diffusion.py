"""Models from diffusers, at the sizes of Stable Diffusion 1.5, SDXL, DiT-XL/2 and FLUX.1."""

import diffusers
import torch
from torch import nn

from .model import Flat, Model, image_sizes, noise

_LATENTS = image_sizes(32, 128)


def unet() -> Model:
    network = diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
    return Model(
        Flat(network, lambda own, *inputs: own(*inputs).sample),
        lambda batch: noise(4, 64, 64)(batch) | {"step": _steps(batch), "text": torch.randn(batch, 77, 768)},
        _LATENTS,
    )


def sdxl_unet() -> Model:
    network = diffusers.UNet2DConditionModel(
        sample_size=128,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(320, 640, 1280),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )

    def call(own: nn.Module, *inputs: torch.Tensor) -> torch.Tensor:
        return own(*inputs[:3], added_cond_kwargs={"text_embeds": inputs[3], "time_ids": inputs[4]}).sample

    def inputs(batch: int) -> dict[str, torch.Tensor]:
        text = {"text": torch.randn(batch, 77, 2048), "pooled": torch.randn(batch, 1280)}
        crop = torch.tensor([1024.0, 1024, 0, 0, 1024, 1024]).repeat(batch, 1)
        return noise(4, 128, 128)(batch) | {"step": _steps(batch)} | text | {"crop": crop}

    return Model(Flat(network, call), inputs)


def _steps(batch: int) -> torch.Tensor:
    return torch.randint(1, 1000, (batch,))


def _vae() -> nn.Module:
    return diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
    )


def vae_decoder() -> Model:
    return Model(Flat(_vae().decoder), noise(4, 64, 64), _LATENTS)


def vae_decoder_1024() -> Model:
    return Model(Flat(_vae().decoder), noise(4, 128, 128))


def vae_encoder() -> Model:
    return Model(Flat(_vae().encoder), noise(3, 512, 512))


def dit() -> Model:
    return Model(
        Flat(diffusers.DiTTransformer2DModel(), lambda own, *inputs: own(*inputs).sample),
        lambda batch: noise(4, 32, 32)(batch) | {"step": _steps(batch), "label": _steps(batch)},
    )


def flux() -> Model:
    """Six of its blocks, for an image of 1024 by 1024."""

    def inputs(batch: int) -> dict[str, torch.Tensor]:
        places = torch.cartesian_prod(torch.zeros(1), torch.arange(64.0), torch.arange(64.0))
        text = {"text": torch.randn(batch, 512, 4096), "pooled": torch.randn(batch, 768)}
        steps = {"step": torch.full((batch,), 0.5), "image_places": places, "text_places": torch.zeros(512, 3)}
        return noise(4096, 64)(batch) | text | steps

    network = diffusers.FluxTransformer2DModel(num_layers=2, num_single_layers=4)
    return Model(Flat(network, lambda own, *tensors: own(*tensors).sample), inputs)
