"""`nv.patch` on real architectures, with random weights."""

import copy
import json

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_nvops as nv

from ..conftest import TRITON_DEVICE
from ..support import architectures
from ..support.memory import bytes_kept

pytestmark = pytest.mark.slow

hf, peft, timm = map(pytest.importorskip, ("transformers", "peft", "timm"))
VOCABULARY = {"vocab_size": 1000, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
SIZES = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}


def gpt2(**options):
    config = hf.GPT2Config(n_embd=256, n_layer=4, n_head=4, attn_pdrop=0, **VOCABULARY, **options)
    return hf.GPT2LMHeadModel(config)


def t5():
    sizes = {"d_model": 256, "d_ff": 688, "num_layers": 2, "num_heads": 4}
    config = hf.T5Config(**sizes, feed_forward_proj="gated-gelu", decoder_start_token_id=0, **VOCABULARY)
    model = hf.T5ForConditionalGeneration(config)
    for module in model.modules():
        if type(module).__name__ == "T5Attention":  # the config has one rate for all dropouts
            module.dropout = 0.0
    return model


def gemma():
    config = hf.GemmaConfig(**SIZES, intermediate_size=2048, num_key_value_heads=4, head_dim=64, **VOCABULARY)
    return hf.GemmaForCausalLM(config)


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, intermediate_size=688, **VOCABULARY))


def bert():
    config = hf.BertConfig(**SIZES, intermediate_size=1024, attention_probs_dropout_prob=0, **VOCABULARY)
    return hf.BertForMaskedLM(config)


def whisper():
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 1024}
    both = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config = hf.WhisperConfig(d_model=256, max_source_positions=128, decoder_start_token_id=1, **both, **VOCABULARY)
    return hf.WhisperForConditionalGeneration(config)


def text_loss(model, tokens=128):
    ids = torch.randint(3, 1000, (2, tokens), generator=torch.Generator().manual_seed(0))
    return model(input_ids=ids, labels=ids).loss


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def speech_loss(model):
    return model(input_features=noise(2, 80, 256), labels=torch.arange(256).view(2, 128)).loss


def patches_loss(model):
    return (model(noise(2, 3, 224, 224)).pooler_output * noise(2, 256)).mean()


def image_loss(model):
    device = next(model.parameters()).device
    return nn.functional.cross_entropy(model(noise(2, 3, 64, 64).to(device)), torch.arange(2, device=device))


# How to build each, its loss, and the least share of the bytes kept for backward that must go.
MODELS = {
    "GPT-2": (gpt2, text_loss, 0.35),
    "T5 v1.1": (t5, text_loss, 0.25),
    "Gemma": (gemma, text_loss, 0.15),
    "CLIP vision": (
        lambda: hf.CLIPVisionModel(hf.CLIPVisionConfig(**SIZES, intermediate_size=1024)),
        patches_loss,
        0.15,
    ),
    "Llama": (llama, text_loss, 0.10),
    "MobileNetV2": (lambda: timm.create_model("mobilenetv2_100"), image_loss, 0.28),
    "BERT": (bert, text_loss, -0.01),
    "ViT": (lambda: hf.ViTModel(hf.ViTConfig(**SIZES, intermediate_size=1024, patch_size=32)), patches_loss, -0.01),
    "Whisper": (whisper, speech_loss, -0.01),
    "ResNet-18": (lambda: timm.create_model("resnet18"), image_loss, 0),
    "EfficientNet-B0": (lambda: timm.create_model("efficientnet_b0"), image_loss, -0.01),
}


def activations_kept(model, loss):
    """Saving every parameter as well makes their share known, whichever of them the model itself saves."""
    parameters = list(model.parameters())
    everything = bytes_kept(lambda: (loss(model), [p * p.new_ones((), requires_grad=True) for p in parameters]))
    return everything - sum(p.nbytes + p.itemsize * p.requires_grad for p in parameters)


def kept_before_and_after(model, loss):
    before = activations_kept(model.train(), loss)
    nv.patch(model)
    return before, activations_kept(model, loss)


def without_dropout(model):
    """The masks of a patched model are other masks."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model


def loss_and_gradient(model, loss):
    value = loss(model)
    model.zero_grad()
    value.backward()
    return value, architectures.gradients_of(model)


def assert_same(actual, expected):
    assert_close(actual[0], expected[0])
    architectures.assert_each_gradient_close(actual[1], expected[1])


@pytest.mark.parametrize("name", MODELS)
def test_less_is_kept_and_loss_and_gradients_match(name):
    build, loss, share = MODELS[name]
    model = build()
    before, after = kept_before_and_after(model, loss)
    assert 1 - after / before >= share
    patched = loss_and_gradient(without_dropout(model), loss)
    nv.unpatch(model)
    assert_same(patched, loss_and_gradient(model, loss))


def test_mobilenet_keeps_less_on_the_triton_path(launches, few_blocks):
    build, loss, share = MODELS["MobileNetV2"]
    before, after = kept_before_and_after(build().to(TRITON_DEVICE), loss)
    assert 1 - after / before >= share
    assert len(launches) == 35  # one for each ReLU6


def short_loss(model):
    return text_loss(model, tokens=16)


def test_save_pretrained_writes_the_same_model(tmp_path):
    model = llama()
    nv.patch(model)
    expected = short_loss(model)
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == ["LlamaForCausalLM"]
    assert_close(short_loss(hf.AutoModelForCausalLM.from_pretrained(tmp_path)), expected)


@pytest.mark.parametrize(("build", "targets"), [(llama, ["gate_proj", "up_proj"]), (t5, ["wi_1", "wo"])])
@pytest.mark.parametrize("patched_first", [False, True])
def test_lora_adapters(build, targets, patched_first):
    model = without_dropout(build())
    if patched_first:
        nv.patch(model)
        short_loss(model)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, init_lora_weights=False))
    report = nv.patch(model)
    plain = copy.deepcopy(model)
    nv.unpatch(plain)
    assert_same(loss_and_gradient(model, short_loss), loss_and_gradient(plain, short_loss))
    assert activations_kept(model, short_loss) < 0.9 * activations_kept(plain, short_loss)
    assert any("silu(" in run.expression or "tanh(" in run.expression for run in report.runs)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_with_dropout(reentrant):
    model = gpt2(use_cache=False).train()
    nv.patch(model)
    plain = copy.deepcopy(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    results = []
    for each in (model, plain):
        torch.manual_seed(1)
        results.append(loss_and_gradient(each, short_loss))
    assert_same(*results)


def test_generation_with_a_cache():
    model, prompt = gpt2().eval(), torch.arange(3, 9)[None]
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(prompt, **options).logits
    report = nv.patch(model)
    assert_close(model.generate(prompt, **options).logits, expected)
    assert sum(name.endswith("mlp.act") for name in report.fused) == 4


@pytest.mark.parametrize("name", architectures.SAMPLE)
def test_an_architecture_matches_in_output_and_gradients(name):
    architectures.check(name)


def tiny_llama():
    return hf.LlamaForCausalLM(architectures.config_of("llama"))


def test_the_trainer_with_lora_and_checkpoints_learns_the_same(tmp_path):
    pytest.importorskip("accelerate")
    plain = peft.get_peft_model(tiny_llama(), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    report = nv.patch(patched := copy.deepcopy(plain))
    data = [{"input_ids": ids, "labels": ids, "unused": 0} for ids in torch.randint(3, 90, (4, 12))]
    options = {"optim": "sgd", "learning_rate": 0.5, "per_device_train_batch_size": 2, "num_train_epochs": 1}
    for model in (plain, patched):
        arguments = hf.TrainingArguments(tmp_path, gradient_checkpointing=True, use_cpu=True, report_to=[], **options)
        hf.Trainer(model, arguments, train_dataset=data).train()
    assert_close(patched.state_dict(), plain.state_dict())
    assert any("silu" in run.expression for run in report.runs)


@pytest.mark.parametrize("patched_first", [False, True])
def test_offloading_leaves_the_runs_as_they_are(patched_first):
    accelerate, model = pytest.importorskip("accelerate"), tiny_llama().eval()
    ids, usual = torch.randint(3, 90, (2, 12)), copy.deepcopy(model)
    expected, usual_report = model(ids).logits, nv.patch(usual)
    report = nv.patch(model) if patched_first else None
    accelerate.cpu_offload(model, torch.device("cpu"))
    report = report or nv.patch(model)
    with torch.no_grad():
        usual(ids)
        assert_close(model(ids).logits, expected)
    for name in ("model.layers.0.mlp", "model.layers.0.self_attn", "model.layers.0.input_layernorm"):
        assert report.fused[name] == usual_report.fused[name]
    assert model.lm_head.weight.is_meta
