"""It does not matter when a pretrained model is patched: before or after whatever else prepares it for training.

Each test patches at every place in a sequence of preparations, and lists the bytes that each of our kernels is given.
"""

import collections
import contextlib
import functools
import tempfile

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import torch_nvops as nv
from benchmarks.kernels.launches import launches_of

from ..support.ranks import SIZE, on_ranks

pytestmark = pytest.mark.slow

hf, peft, accelerate = map(pytest.importorskip, ("transformers", "peft", "accelerate"))
pytest.importorskip("kernels")  # with it, transformers resets the forwards of its norms in `train` and `eval`

LAYERS = 2
TOKENS = torch.arange(32).view(2, 16)
LEAST_LAUNCHES = 2 * 4 * LAYERS  # two norms, RoPE and the gate in each layer, both ways


def save_a_llama(folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 48}
    hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=LAYERS, use_cache=False, **sizes)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_a_llama(tmp_path_factory.mktemp("llama"))


def forget_accelerators():
    """Accelerate keeps its settings in globals."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(autouse=True)
def without_accelerators():
    yield
    forget_accelerators()


# Preparations: each takes a model, and gives the one to go on with


def lora(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))


def checkpointing(model):
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def reentrant_checkpointing(model):
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.enable_input_require_grads()
    return model


def train(model):
    return model.train()


def evaluate(model):
    return model.eval()


def generate(model):
    model.generate(input_ids=TOKENS[:, :4], max_new_tokens=2, do_sample=False, pad_token_id=0)
    return model


def mixed_precision(model):
    return accelerate.Accelerator(mixed_precision="bf16", cpu=True).prepare(model)


def shard(model):
    mesh = init_device_mesh("cpu", (SIZE,))
    for module in [each for each in model.modules() if type(each).__name__ == "LlamaDecoderLayer"] + [model]:
        fully_shard(module, mesh=mesh)
    return model


def patch(model, recompute=False):
    nv.patch(model, recompute=recompute)
    return model


def prepared(folder, preparations):
    model = hf.AutoModelForCausalLM.from_pretrained(folder, local_files_only=True)
    for prepare in preparations:
        model = prepare(model)
    return model


def orders_of(preparations, recompute=False):
    """With the patch last, and then at each earlier place."""
    patching = functools.partial(patch, recompute=recompute)
    for place in reversed(range(len(preparations) + 1)):
        yield place, [*preparations[:place], patching, *preparations[place:]]


# Steps


def step(model):
    loss = model(input_ids=TOKENS, labels=TOKENS).loss
    loss.backward()
    return loss.detach(), {name: each.grad for name, each in model.named_parameters()}


def bytes_of_launches(call):
    """How many launches are given each number of bytes. The kernels do not run."""
    tensors_given = (filter(torch.is_tensor, tree_leaves(launch.arguments)) for launch in launches_of(call))
    return collections.Counter(sum(tensor.nbytes for tensor in tensors) for tensors in tensors_given)


def assert_order_does_not_matter(folder, preparations, recompute=False, run=step):
    expected = None
    for place, order in orders_of(preparations, recompute):
        launched = bytes_of_launches(functools.partial(run, prepared(folder, order)))
        expected = expected or launched
        assert launched.total() >= LEAST_LAUNCHES, f"patched after {place} preparations"
        assert launched == expected, f"patched after {place} preparations"


SEQUENCES = [
    [train],
    [evaluate],
    [checkpointing, train, evaluate, train],
    [lora, checkpointing, train],
    [reentrant_checkpointing, lora, train],
    [lora, evaluate, generate, train],
    [mixed_precision, train],
    [lora, checkpointing, mixed_precision, train],
]


def each_of(sequences):
    return pytest.mark.parametrize("preparations", sequences, ids=lambda own: "-".join(each.__name__ for each in own))


@each_of(SEQUENCES)
def test_the_same_bytes_are_moved(folder, preparations):
    assert_order_does_not_matter(folder, preparations)


@each_of([[train], [lora, mixed_precision, train]])
def test_the_same_results_are_recomputed(folder, preparations):
    assert_order_does_not_matter(folder, preparations, recompute=True)


@each_of([[lora, checkpointing, train], [reentrant_checkpointing, lora, train]])
def test_the_gradients_are_the_plain_models(folder, preparations):
    expected = step(prepared(folder, preparations))
    for _, order in orders_of(preparations):
        assert_close(step(prepared(folder, order)), expected)


def test_merging_the_adapters_leaves_the_model_fused(folder):
    def merge(model):
        return model.merge_and_unload().requires_grad_()

    assert_order_does_not_matter(folder, [lora, merge, train])


def test_the_report_lists_what_the_latest_step_fused(folder):
    model = prepared(folder, [])
    report = nv.patch(model)
    step(train(checkpointing(lora(model))))
    assert sum("rsqrt" in run.expression for run in report.runs) >= 2 * LAYERS


@contextlib.contextmanager
def trainer_of(model):
    with tempfile.TemporaryDirectory() as output:
        arguments = hf.TrainingArguments(
            output,
            max_steps=2,
            per_device_train_batch_size=len(TOKENS),
            gradient_checkpointing=True,
            bf16=True,
            use_cpu=True,
            report_to=[],
            save_strategy="no",
            disable_tqdm=True,
        )
        yield hf.Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in TOKENS])


@each_of([[], [lora]])
def test_a_trainer(folder, preparations):
    def train_patched_before(model):
        with trainer_of(model) as trainer:
            trainer.train()

    def train_patched_after(model):
        with trainer_of(model) as trainer:
            nv.patch(trainer.model)
            trainer.train()

    assert_order_does_not_matter(folder, preparations, run=train_patched_before)
    before = bytes_of_launches(functools.partial(train_patched_before, prepared(folder, [*preparations, patch])))
    assert bytes_of_launches(functools.partial(train_patched_after, prepared(folder, preparations))) == before


@on_ranks
def test_fsdp2(folder):
    assert_order_does_not_matter(folder, [lora, checkpointing, shard, train])
