"""Transformers with random weights, and the ways to speed one up."""

import copy
import pkgutil
import sys
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

import torch_nvops as nv

Inputs = dict[str, Tensor]
_IN_LIGER = ("llama", "qwen3", "gemma3_text", "gpt_oss")


class Model(NamedTuple):
    kind: str  # its model type in transformers, or "dit"
    layers: int
    width: int
    feed_forward: int
    heads: tuple[int, int, int]  # the number for queries, the number for keys and values, and their size
    vocabulary: int
    tokens: tuple[int, int]  # batch and length
    has_lora: bool = False

    def __str__(self) -> str:
        return f"{self.layers} layers of {self.width}, {self.tokens[0]} × {self.tokens[1]} tokens"

    @property
    def packages(self) -> tuple[str, ...]:
        return ("diffusers",) if self.kind == "dit" else ("transformers", *["peft"] * self.has_lora)

    @property
    def is_in_liger(self) -> bool:
        return self.kind in _IN_LIGER

    def build(self, dtype: torch.dtype, device: torch.device, with_head: bool = False) -> tuple[nn.Module, Inputs]:
        """With no dropout, which the CPU runs in more passes than a GPU."""
        torch.manual_seed(0)
        with device:
            return self._diffusion(dtype) if self.kind == "dit" else self._language(dtype, with_head)

    def _language(self, dtype: torch.dtype, with_head: bool) -> tuple[nn.Module, Inputs]:
        from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

        options = {"num_hidden_layers": self.layers, "hidden_size": self.width, "num_attention_heads": self.heads[0]}
        options |= {"vocab_size": self.vocabulary, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
        if self.kind == "gpt2":
            options |= {"n_inner": self.feed_forward, "attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}
        else:
            options |= {"intermediate_size": self.feed_forward}
            options |= {"num_key_value_heads": self.heads[1], "head_dim": self.heads[2]}
        if self.kind == "gpt_oss":
            options |= {"num_local_experts": 4, "num_experts_per_tok": 2}
        config = AutoConfig.for_model(self.kind, use_cache=False, **options)
        model = (AutoModelForCausalLM if with_head else AutoModel).from_config(config).to(dtype).train()
        if self.has_lora:
            from peft import LoraConfig, get_peft_model

            adapters = LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
            model = get_peft_model(model, adapters).get_base_model()
        return model, {"input_ids": torch.randint(1, self.vocabulary, self.tokens)}

    def _diffusion(self, dtype: torch.dtype) -> tuple[nn.Module, Inputs]:
        from diffusers import DiTTransformer2DModel

        batch, side = self.tokens[0], 2 * round(self.tokens[1] ** 0.5)  # a token is 2 × 2 pixels
        sizes = {"num_layers": self.layers, "sample_size": side, "num_embeds_ada_norm": 10}
        model = DiTTransformer2DModel(self.heads[0], self.heads[2], **sizes).type(dtype).eval()  # or it drops labels
        images, labels = torch.randn(batch, 4, side, side, dtype=dtype), torch.arange(batch)
        return model, {"hidden_states": images, "timestep": labels, "class_labels": labels}


LARGE = {
    "Llama-3-8B's layers": Model("llama", 4, 4096, 14336, (32, 8, 128), 1024, (2, 4096)),
    "Qwen3-0.6B": Model("qwen3", 28, 1024, 3072, (16, 8, 128), 151936, (4, 2048)),
}
_EIGHTH = Model("llama", 2, 512, 1792, (8, 2, 64), 256, (2, 256))  # of Llama-3-8B's width
SMALL = {
    "Llama": _EIGHTH,
    "Qwen3": _EIGHTH._replace(kind="qwen3"),
    "Gemma 3": _EIGHTH._replace(kind="gemma3_text"),
    "GPT-2": _EIGHTH._replace(kind="gpt2", feed_forward=2048),
    "gpt-oss": _EIGHTH._replace(kind="gpt_oss", feed_forward=512),
    "Llama with LoRA": _EIGHTH._replace(has_lora=True),
    "DiT": _EIGHTH._replace(kind="dit", feed_forward=2048),
}
TINY = Model("llama", 4, 64, 128, (4, 2, 16), 64, (1, 8))


def _use_liger(model: nn.Module) -> None:
    """Liger also replaces globals of the model's source file, which the other contenders must not see."""
    apply = pkgutil.resolve_name(f"liger_kernel.transformers:apply_liger_kernel_to_{model.config.model_type}")
    source = sys.modules[type(model).__module__]
    with mock.patch.dict(vars(source)):
        apply(model=model, fused_linear_cross_entropy=False)
        model.forward = mock.patch.object(source, "apply_rotary_pos_emb", source.apply_rotary_pos_emb)(model.forward)


def _compile_layers(model: nn.Module) -> None:
    """And the last norm. Compiled whole, a model takes far longer, and transformers builds a dense attention mask."""
    torch.compiler.reset()
    for child in model.children():
        if isinstance(child, nn.ModuleList) or "Norm" in type(child).__name__:
            for layer in child if isinstance(child, nn.ModuleList) else [child]:
                layer.compile(dynamic=False)


_SPEED_UPS: dict[str, Callable[[nn.Module], object]] = {
    "eager": lambda model: None,
    "compiled": _compile_layers,
    "liger": _use_liger,
    "ours": nv.patch,
    "recompute": lambda model: nv.patch(model, recompute=True),
}
CONTENDERS = tuple(_SPEED_UPS)


def sped_up(plain: nn.Module, contender: str) -> nn.Module:
    _SPEED_UPS[contender](model := copy.deepcopy(plain))
    return model


class Step:
    """Of training: forward, then backward from a dense gradient, which is drawn at the first call."""

    def __init__(self, model: nn.Module, forward: Callable[[], Tensor]) -> None:
        self.model, self.forward, self.grad = model, forward, None

    @classmethod
    def of(cls, model: nn.Module, inputs: Inputs) -> "Step":
        return cls(model, lambda: model(**inputs)[0])

    def __call__(self) -> None:
        result = self.forward()
        if self.grad is None:
            self.grad = torch.randn_like(result)
        result.backward(self.grad)
        self.model.zero_grad()
