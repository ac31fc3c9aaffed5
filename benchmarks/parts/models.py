"""A training step of a whole model with random weights, as it is and after `nv.patch`."""

import copy
import importlib.util
from functools import partial

import torch
from torch import Tensor, nn

import torch_nvops as nv

from ..harness.jobs import Job, Row
from ..harness.settings import MIB, Settings, name_of
from ..harness.timing import wall_times
from ..workloads.contenders import WrongResult, kept_for_backward

# For each model type: its configuration and its batch of tokens, on a GPU and on the CPU.
_LARGE = {
    "gpt2": ({"n_embd": 768, "n_layer": 12, "n_head": 12, "attn_pdrop": 0.0, "vocab_size": 50304}, (8, 1024)),
    "llama": (
        {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 8, "num_attention_heads": 16},
        (8, 1024),
    ),
}
_SMALL = {
    "gpt2": ({"n_embd": 256, "n_layer": 4, "n_head": 4, "attn_pdrop": 0.0, "vocab_size": 1024}, (2, 128)),
    "llama": (
        {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4, "num_attention_heads": 4}
        | {"vocab_size": 1024},
        (2, 128),
    ),
}


def _build(name: str, settings: Settings) -> tuple[dict[str, nn.Module], Tensor]:
    from transformers import AutoConfig, AutoModelForCausalLM

    options, batch = (_LARGE if settings.on_gpu else _SMALL)[name]
    config = AutoConfig.for_model(name, use_cache=False, bos_token_id=0, eos_token_id=0, **options)
    with settings.device:
        plain = AutoModelForCausalLM.from_config(config).to(torch.bfloat16 if settings.on_gpu else torch.float32)
    patched = copy.deepcopy(plain)
    nv.patch(patched)
    return {"eager": plain, "ours": patched}, torch.randint(config.vocab_size, batch, device=settings.device)


def _step(model: nn.Module, tokens: Tensor) -> None:
    model(tokens, labels=tokens).loss.backward()
    model.zero_grad()


def _compare(models: dict[str, nn.Module], tokens: Tensor) -> None:
    """By the logits, since with random weights the loss is near the logarithm of the vocabulary whatever runs."""
    with torch.no_grad():
        expected, found = (model.eval()(tokens[:1]).logits.float() for model in models.values())
    error = (found - expected).norm() / expected.norm()
    if not error < max(8 * torch.finfo(models["ours"].dtype).eps, 1e-4):
        raise WrongResult(f"the patched model's logits are off by {error:.2g}")


def _warm(name: str, settings: Settings) -> None:
    models, tokens = _build(name, settings)
    _compare(models, tokens)
    _step(models["ours"].train(), tokens[:2])


def _peak_mib(model: nn.Module, tokens: Tensor) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    _step(model, tokens)
    return (torch.cuda.max_memory_allocated() - before) / MIB


def _measure(name: str, settings: Settings) -> list[Row]:
    models, tokens = _build(name, settings)
    _compare(models, tokens)
    steps = {key: partial(_step, model.train(), tokens) for key, model in models.items()}
    rows = []
    for key, time in wall_times(steps, settings.device, min(settings.rounds, 7)).items():
        model = models[key]
        with kept_for_backward(excluded=model.parameters()) as kept:
            _step(model, tokens)
        config = model.config
        shape = (
            f"{config.num_hidden_layers} layers of {config.hidden_size}, {tokens.shape[0]} × {tokens.shape[1]} tokens"
        )
        row = {"model": name, "shape": f"{shape}, {name_of(model.dtype)}", "contender": key, "ms": time / 1e3}
        peak = _peak_mib(model, tokens) if settings.on_gpu else None
        rows.append(row | {"kept_mib": sum(kept.values()) / MIB, "peak_mib": peak})
    return rows


def jobs(settings: Settings) -> list[Job]:
    names = list(_SMALL)[: 1 if settings.quick else None] if importlib.util.find_spec("transformers") else []
    return [Job(name, partial(_measure, name, settings), partial(_warm, name, settings), True) for name in names]
