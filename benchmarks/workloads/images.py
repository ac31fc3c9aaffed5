"""Small image models with random weights. Their norms and activations are mostly torch's own operators."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from .models import Inputs


class ImageModel(NamedTuple):
    """It offers what `Model` does."""

    packages: tuple[str, ...]
    make: Callable[[], tuple[nn.Module, Inputs]]  # in float32
    peers: tuple[str, ...] = ()
    autocast: bool = False

    def build(self, dtype: torch.dtype, device: torch.device) -> tuple[nn.Module, Inputs]:
        torch.manual_seed(0)
        with device:
            model, inputs = self.make()
        converted = {name: each.to(dtype) if each.is_floating_point() else each for name, each in inputs.items()}
        return model.type(dtype).train(), converted


def _autoencoder() -> tuple[nn.Module, Inputs]:
    from diffusers import AutoencoderKL

    model = AutoencoderKL(
        block_out_channels=(32, 64),
        down_block_types=("DownEncoderBlock2D", "DownEncoderBlock2D"),
        up_block_types=("UpDecoderBlock2D", "UpDecoderBlock2D"),
    )
    return model, {"sample": torch.randn(2, 3, 48, 48)}


def _denoiser() -> tuple[nn.Module, Inputs]:
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        sample_size=32,
        block_out_channels=(64, 128),
        layers_per_block=1,
        cross_attention_dim=64,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
    )
    inputs = {
        "sample": torch.randn(2, 4, 32, 32),
        "timestep": torch.arange(1, 3),
        "encoder_hidden_states": torch.randn(2, 8, 64),
    }
    return model, inputs


def _classifier(name: str, **options: int) -> tuple[nn.Module, Inputs]:
    import timm

    return timm.create_model(name, num_classes=10, **options), {"x": torch.randn(4, 3, 64, 64)}


def _from_timm(name: str, **options: int) -> ImageModel:
    return ImageModel(("timm",), partial(_classifier, name, **options))


IMAGE_MODELS = {
    "VAE": ImageModel(("diffusers",), _autoencoder),
    "UNet": ImageModel(("diffusers",), _denoiser),
    "EfficientNet-B0": _from_timm("efficientnet_b0"),
    "ConvNeXt-Atto": _from_timm("convnext_atto"),
    "ViT-Tiny": _from_timm("vit_tiny_patch16_224", img_size=64, patch_size=8, depth=4),
}
