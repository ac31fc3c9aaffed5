"""Tiny models of many architectures, with random weights, beside their patched copies.

The tests take a sample. `python -m tests.support.architectures [NAME ...]` checks them all.
"""

import copy
import sys

import pytest
import torch

import torch_nvops as nv

from .memory import bytes_kept

TEXT = """albert bert bloom codegen cohere deberta-v2 deepseek_v3 distilbert electra falcon gemma2 gemma3_text glm4 gpt2
    gpt_bigcode gpt_neox gpt_oss gptj granite llama mamba mistral mixtral modernbert mpt nemotron olmo2 opt phi phi3
    qwen2_moe qwen3 roformer stablelm starcoder2 xlm-roberta"""
PAIRS = "bart t5"
IMAGES = """beit_base_patch16_224 convnextv2_atto efficientnet_b0 eva02_tiny_patch14_224 ghostnet_050
    mobilenetv3_small_050 mobilevit_xxs nf_regnet_b0 poolformer_s12 regnety_002 test_vit xcit_nano_12_p16_224"""
DIFFUSION = "dit flux pixart unet vae"
NAMES = f"{TEXT} {PAIRS} {IMAGES} {DIFFUSION}".split()
# What their code has to fuse. The steps in one string must be in one run.
SAMPLE = {
    "bloom": ["** *"],
    "falcon": ["cat neg *"],
    "gpt_oss": ["sigmoid clamp", "+ rsqrt"],
    "gptj": ["tanh **", "+ layer_norm"],
    "mamba": ["silu *", "rsqrt"],
    "qwen3": ["silu *", "rsqrt cat", "+ rsqrt"],
    "t5": ["+ rsqrt"],
    "convnextv2_atto": ["gelu"],
    "flux": ["layer_norm *"],
    "unet": ["group_norm silu", "gelu *"],
}

_SIZES = {
    32: "hidden_size d_model n_embd dim embedding_size word_embed_proj_dim",
    48: "intermediate_size d_ff ffn_dim hidden_dim encoder_ffn_dim decoder_ffn_dim shared_expert_intermediate_size",
    2: """num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers
        num_experts_per_tok""",
    4: """num_attention_heads n_head n_heads num_heads num_key_value_heads encoder_attention_heads num_local_experts
        decoder_attention_heads num_experts n_routed_experts rotary_dim qk_rope_head_dim""",
    8: "head_dim d_kv kv_lora_rank q_lora_rank qk_nope_head_dim v_head_dim moe_intermediate_size",
    1: "n_group topk_group first_k_dense_replace bos_token_id eos_token_id",
    0: "pad_token_id",
    99: "vocab_size",
}


def config_of(kind):
    hf = pytest.importorskip("transformers")
    fields = hf.AutoConfig.for_model(kind).to_dict()
    options = {name: size for size, names in _SIZES.items() for name in names.split() if name in fields}
    options |= {name: 0.0 for name, value in fields.items() if "drop" in name and isinstance(value, float)}
    if kind == "deepseek_v3":
        options.pop("head_dim", None)
    return hf.AutoConfig.for_model(kind, use_cache=False, **options)


def _diffusion(name):
    diffusers, steps = pytest.importorskip("diffusers"), torch.tensor([1, 500])
    images, words = torch.randn(2, 4, 8, 8), torch.randn(2, 5, 16)
    heads = {"num_attention_heads": 2, "attention_head_dim": 8, "in_channels": 4, "num_layers": 2}
    blocks = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1, "in_channels": 4}
    if name == "dit":
        return diffusers.DiTTransformer2DModel(**heads, sample_size=8).eval(), (images, steps, steps)
    if name == "pixart":
        return diffusers.PixArtTransformer2DModel(**heads, sample_size=8, cross_attention_dim=16), (
            images,
            words,
            steps,
        )
    if name == "flux":
        sizes = {"joint_attention_dim": 16, "pooled_projection_dim": 16, "axes_dims_rope": (2, 2, 4)}
        inputs = torch.randn(2, 6, 4), words, words[:, 0], steps / 1000, torch.rand(6, 3), torch.rand(5, 3)
        return diffusers.FluxTransformer2DModel(**heads, **sizes, num_single_layers=2), inputs
    if name == "unet":
        kinds = {"down_block_types": ["CrossAttnDownBlock2D"] * 2, "up_block_types": ["CrossAttnUpBlock2D"] * 2}
        model = diffusers.UNet2DConditionModel(**blocks, **kinds, cross_attention_dim=16, attention_head_dim=2)
        return model, (images, steps, words)
    kinds = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return diffusers.AutoencoderKL(**blocks, **kinds), (images,)


def build(name):
    """The model, and its arguments."""
    if name in DIFFUSION.split():
        return _diffusion(name)
    if name in IMAGES.split():
        is_transformer = name.startswith(("beit", "eva", "test_vit"))
        side, options = (56 if "eva" in name else 64), {"depth": 2} if is_transformer else {}
        model = pytest.importorskip("timm").create_model(name, **options, **{"img_size": side} if options else {})
        return model.eval(), (torch.randn(2, 3, side, side),)
    ids = torch.randint(3, 90, (2, 12))
    model = pytest.importorskip("transformers").AutoModel.from_config(config_of(name))
    return model.train(), (ids, None, ids) if name in PAIRS.split() else (ids,)


def _output(model, inputs):
    output = model(*inputs)
    return output if isinstance(output, torch.Tensor) else output[0]


def gradients_of(model):
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


def assert_each_gradient_close(actual, expected):
    """Some gradients are 0 but for rounding, as that of a key's bias is. The largest one sets the scale of that."""
    assert actual.keys() == expected.keys()
    rounding = 1e-6 * max(gradient.norm() for gradient in expected.values())
    for name, gradient in expected.items():
        assert (actual[name] - gradient).norm() <= 1e-4 * gradient.norm() + rounding, name


def check(name):
    """Output and gradients match; the output does not depend on the grad mode; no more is kept; it is fused."""
    torch.manual_seed(0)
    plain, inputs = build(name)
    report, results = nv.patch(patched := copy.deepcopy(plain)), []
    for model in (plain, patched):
        output = _output(model, inputs)
        (output * torch.linspace(-1, 1, output.numel()).sin().view(output.shape)).sum().backward()
        results.append((output, gradients_of(model)))
    (expected, expected_gradients), (actual, gradients) = results
    assert (actual - expected).norm() <= 1e-4 * expected.norm()
    assert_each_gradient_close(gradients, expected_gradients)
    with torch.no_grad():
        if torch.equal(_output(plain, inputs), expected):  # torch's attention may choose another kernel
            assert torch.equal(_output(patched, inputs), actual)
    assert bytes_kept(patched, *inputs) <= bytes_kept(plain, *inputs)
    assert report.fused
    for steps in SAMPLE.get(name, ()):
        assert any(all(step in run.expression for step in steps.split()) for run in report.runs), steps
    return report


if __name__ == "__main__":
    for each in sys.argv[1:] or NAMES:
        print(f"{each}: {len(check(each).runs)} runs fused")
