"""Transformers with random weights, and the ways to speed a model up."""

import contextlib
import copy
import pkgutil
import sys
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_nvops as nv

Inputs = dict[str, Tensor]
_IN_LIGER = ("llama", "qwen3", "gemma3_text", "gpt_oss")


class Heads(NamedTuple):
    queries: int
    keys: int  # and values
    size: int


class Model(NamedTuple):
    """A transformer, with no dropout: the CPU runs that in more passes than a GPU."""

    kind: str  # its model type in transformers, or "dit"
    layers: int
    width: int
    feed_forward: int
    heads: Heads
    vocabulary: int
    tokens: tuple[int, int]  # batch and length
    has_lora: bool = False
    has_loss: bool = False  # and a head. Without them, a step starts its backward at the last hidden state
    autocast: bool = False  # to bfloat16. The weights that are trained are then in float32

    def __str__(self) -> str:
        return f"{self.layers} layers of {self.width}, {self.tokens[0]} × {self.tokens[1]} tokens"

    @property
    def packages(self) -> tuple[str, ...]:
        if self.kind == "dit":
            return ("diffusers",)
        return ("transformers", "peft") if self.has_lora else ("transformers",)

    @property
    def peers(self) -> tuple[str, ...]:
        return ("compiled", "liger") if self.kind in _IN_LIGER else ("compiled",)

    def build(self, dtype: torch.dtype, device: torch.device, with_head: bool = False) -> tuple[nn.Module, Inputs]:
        torch.manual_seed(0)
        if self.autocast and not self.has_lora:  # PEFT keeps its adapters in float32 by itself
            dtype = torch.float32
        with device:
            if self.kind == "dit":
                return self._diffusion(dtype)
            return self._language(dtype, with_head or self.has_loss)

    def _config(self) -> object:
        from transformers import AutoConfig

        options = {
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "num_attention_heads": self.heads.queries,
            "vocab_size": self.vocabulary,
            "bos_token_id": 0,
            "eos_token_id": 0,
            "pad_token_id": 0,
            "use_cache": False,
        }
        if self.kind == "gpt2":
            options.update(n_inner=self.feed_forward, attn_pdrop=0, resid_pdrop=0, embd_pdrop=0)
        else:
            options.update(intermediate_size=self.feed_forward)
            options.update(num_key_value_heads=self.heads.keys, head_dim=self.heads.size)
        if self.kind == "gpt_oss":
            options.update(num_local_experts=4, num_experts_per_tok=2)
        return AutoConfig.for_model(self.kind, **options)

    def _language(self, dtype: torch.dtype, with_head: bool) -> tuple[nn.Module, Inputs]:
        from transformers import AutoModel, AutoModelForCausalLM

        factory = AutoModelForCausalLM if with_head else AutoModel
        model = factory.from_config(self._config()).to(dtype).train()
        if self.has_lora:
            from peft import LoraConfig, get_peft_model

            adapters = LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
            model = get_peft_model(model, adapters).get_base_model()
        tokens = torch.randint(1, self.vocabulary, self.tokens)
        return model, {"input_ids": tokens, "labels": tokens} if self.has_loss else {"input_ids": tokens}

    def _diffusion(self, dtype: torch.dtype) -> tuple[nn.Module, Inputs]:
        from diffusers import DiTTransformer2DModel

        batch, length = self.tokens
        side = 2 * round(length**0.5)  # a token is 2 × 2 pixels
        model = DiTTransformer2DModel(
            self.heads.queries, self.heads.size, num_layers=self.layers, sample_size=side, num_embeds_ada_norm=10
        )
        labels = torch.arange(batch)
        images = torch.randn(batch, 4, side, side, dtype=dtype)
        # In training mode it would drop labels at random.
        return model.type(dtype).eval(), {"hidden_states": images, "timestep": labels, "class_labels": labels}


_QWEN3 = Model("qwen3", 28, 1024, 3072, Heads(16, 8, 128), vocabulary=151936, tokens=(4, 2048))
LARGE = {
    "Qwen3-0.6B with its loss": _QWEN3._replace(has_loss=True, tokens=(2, 2048)),
    "Llama-3-8B's layers": Model("llama", 4, 4096, 14336, Heads(32, 8, 128), vocabulary=1024, tokens=(2, 4096)),
    "Qwen3-0.6B": _QWEN3,
}
_EIGHTH = Model("llama", 2, 512, 1792, Heads(8, 2, 64), vocabulary=256, tokens=(2, 256))  # of Llama-3-8B's width
_WITH_LOSS = _EIGHTH._replace(has_loss=True, vocabulary=16000)  # also an eighth
SMALL = {
    "Llama": _EIGHTH,
    "Qwen3": _EIGHTH._replace(kind="qwen3"),
    "Gemma 3": _EIGHTH._replace(kind="gemma3_text"),
    "GPT-2": _EIGHTH._replace(kind="gpt2", feed_forward=2048),
    "gpt-oss": _EIGHTH._replace(kind="gpt_oss", feed_forward=512),
    "Phi-3": _EIGHTH._replace(kind="phi3"),
    "OLMo 2": _EIGHTH._replace(kind="olmo2"),
    "DiT": _EIGHTH._replace(kind="dit", feed_forward=2048),
    "Llama with its loss": _WITH_LOSS,
    "Gemma 2 with its loss": _WITH_LOSS._replace(kind="gemma2"),
    "Llama under autocast": _EIGHTH._replace(autocast=True),
    "Llama with LoRA": _EIGHTH._replace(has_lora=True),
    "Llama with LoRA under autocast": _EIGHTH._replace(has_lora=True, autocast=True),
}
TINY = Model("llama", 4, 64, 128, Heads(4, 2, 16), vocabulary=64, tokens=(1, 8))


def _use_liger(model: nn.Module) -> None:
    """Liger also replaces functions that other models share. So those are replaced only during this model's forward.

    Its loss is the one that is given the whole logits, as the other contenders' are.
    """
    from liger_kernel.transformers.functional import liger_cross_entropy

    apply = pkgutil.resolve_name(f"liger_kernel.transformers:apply_liger_kernel_to_{model.config.model_type}")
    source = sys.modules[type(model).__module__]
    with mock.patch.dict(vars(source)):
        apply(model=model, fused_linear_cross_entropy=False)
        with_ligers_rope = mock.patch.object(source, "apply_rotary_pos_emb", source.apply_rotary_pos_emb)
    with_ligers_loss = mock.patch.object(F, "cross_entropy", liger_cross_entropy)
    model.forward = with_ligers_rope(with_ligers_loss(model.forward))


def _compile_layers(model: nn.Module) -> None:
    """And the last norm, and the loss.

    Compiled whole, a model takes far longer, and transformers builds a dense attention mask.
    """
    torch.compiler.reset()
    body = getattr(model, "base_model", model)
    for child in body.children():
        if isinstance(child, nn.ModuleList):
            for layer in child:
                layer.compile(dynamic=False)
        elif "Norm" in type(child).__name__:
            child.compile(dynamic=False)
    if body is not model:
        model.loss_function = torch.compile(model.loss_function, dynamic=False)


_SPEED_UPS: dict[str, Callable[[nn.Module], object]] = {
    "eager": lambda model: None,
    "compiled": _compile_layers,
    "liger": _use_liger,
    "ours": nv.patch,
    "recompute": lambda model: nv.patch(model, recompute=True),
}
CONTENDERS = tuple(_SPEED_UPS)


def sped_up(plain: nn.Module, contender: str) -> nn.Module:
    model = copy.deepcopy(plain)
    _SPEED_UPS[contender](model)
    return model


class Step:
    """Of training: forward, then backward from a loss, or from a dense gradient that is drawn at the first call."""

    def __init__(self, model: nn.Module, forward: Callable[[], Tensor]) -> None:
        self.model = model
        self.forward = forward
        self.grad: Tensor | None = None

    @classmethod
    def of(cls, model: nn.Module, inputs: Inputs, autocast: bool = False) -> "Step":
        device = next(iter(inputs.values())).device

        def forward() -> Tensor:
            with torch.autocast(device.type, torch.bfloat16) if autocast else contextlib.nullcontext():
                outputs = model(**inputs)
            return outputs if torch.is_tensor(outputs) else outputs[0]

        return cls(model, forward)

    def __call__(self) -> None:
        result = self.forward()
        if self.grad is None:
            self.grad = torch.randn_like(result) if result.dim() else torch.ones_like(result)
        result.backward(self.grad)
        self.model.zero_grad()
