"""What a patched model saves on common kinds of code, while its gradients stay the plain model's."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_nvops as nv

from ..support.twins import module_of

pytestmark = pytest.mark.slow

WORDS = 4096
with_and_without_recompute = pytest.mark.parametrize("recompute", [False, True], ids=["kept", "recomputed"])


def each_of(name, *functions):
    return pytest.mark.parametrize(name, functions, ids=lambda function: function.__name__)


def twins(plain, **options):
    patched = copy.deepcopy(plain)
    return plain, patched, nv.patch(patched, **options)


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def bytes_held(call):
    """What the call allocates and does not free, with its result."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = call()  # noqa: F841 (it holds the graph)
    return sum(event.nbytes() for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]")


# A loss, in a model that returns its logits too


def padded_labels(logits, labels):
    logits = logits.float()
    labels = F.pad(labels, (0, 1), value=-100)[..., 1:].contiguous()
    return F.cross_entropy(logits.view(-1, WORDS), labels.view(-1))


def summed_and_divided(logits, labels):
    count = (labels >= 0).sum()
    total = F.cross_entropy(logits.float().view(-1, WORDS), labels.view(-1), reduction="sum")
    return total / count.to(total.device)


def loss_module(logits, labels):
    return nn.CrossEntropyLoss(label_smoothing=0.1)(logits.view(-1, WORDS), labels.view(-1))


def with_z_loss(logits, labels):
    logits = logits.float()
    return F.cross_entropy(logits.view(-1, WORDS), labels.view(-1)) + 1e-2 * logits.logsumexp(-1).square().mean()


def shifted(logits, labels):
    return F.cross_entropy(logits[..., :-1, :].contiguous().view(-1, WORDS), labels[..., 1:].contiguous().view(-1))


def log_probabilities(logits, labels):
    chosen = (logits[:, :-1] / 0.7).log_softmax(-1).gather(-1, labels[:, 1:].unsqueeze(-1)).squeeze(-1)
    return -chosen.mean()


def language_model(loss):
    def forward(self, hidden, labels):
        logits = self.head(hidden)
        return loss(logits, labels), logits

    torch.manual_seed(0)
    return module_of(forward, head=nn.Linear(8, WORDS))


def batch():
    generator = torch.Generator().manual_seed(1)
    return torch.randn(2, 66, 8, generator=generator), torch.randint(WORDS, (2, 66), generator=generator)


def address_of(tensor):
    """`data_ptr` would itself end any sharing."""
    return torch._C._data_address(tensor)


@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
@each_of("loss", padded_labels, summed_and_divided, loss_module, with_z_loss, shifted, log_probabilities)
def test_a_loss_keeps_no_tensor_of_the_size_of_the_logits(loss, autocast):
    plain, patched, _ = twins(language_model(loss))
    with torch.autocast("cpu", enabled=autocast):
        expected, logits = plain(*batch())
        actual, _ = patched(*batch())
        copies_in_the_code = loss is shifted
        assert bytes_held(lambda: patched(*batch())) < (1.2 + copies_in_the_code) * logits.nbytes
    expected.backward()
    actual.backward()
    assert_close(
        (actual, gradients(patched)), (expected, gradients(plain)), **{"rtol": 2e-2, "atol": 1e-3} if autocast else {}
    )


@with_and_without_recompute
def test_backward_does_not_copy_the_logits_either(recompute):
    _, patched, _ = twins(language_model(padded_labels), recompute=recompute)
    loss, logits = patched(*batch())
    loss.backward()
    before = address_of(logits)
    assert logits.data_ptr() == before  # it would move, if a clone were left
    loss, logits = patched(*batch())
    saved = []
    loss.grad_fn.register_hook(lambda *_: saved.extend(loss.grad_fn.saved_tensors))
    loss.backward()
    assert address_of(logits) in map(address_of, saved)


def in_place(loss, logits):
    logits.detach().mul_(3)
    loss.backward()


def through_data(loss, logits):
    logits.data.zero_()
    loss.backward()


def through_numpy(loss, logits):
    logits.detach().numpy()[:] = 1
    loss.backward()


def by_freeing_them(loss, logits):
    logits.untyped_storage().resize_(0)
    loss.backward()


def between_two_passes(loss, logits):
    loss.backward(retain_graph=True)
    logits.data.zero_()
    loss.backward()


def before_a_second_derivative(loss, logits):
    (gradient,) = torch.autograd.grad(loss, logits, create_graph=True)
    logits.data.zero_()
    gradient.square().sum().backward()


@pytest.mark.parametrize("way", ["kept", "recomputed", "checkpoint", "hooks"])
@each_of(
    "write", in_place, through_data, through_numpy, by_freeing_them, between_two_passes, before_a_second_derivative
)
def test_the_returned_logits_may_be_overwritten_before_backward(write, way):
    plain, patched, _ = twins(language_model(loss_module), recompute=way == "recomputed")
    for model in (plain, patched):
        if way == "hooks":
            with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
                results = model(*batch())
        else:
            results = (partial(checkpoint, model, use_reentrant=False) if way == "checkpoint" else model)(*batch())
        write(*results)
    assert_close(gradients(patched), gradients(plain))


def test_logits_that_other_code_has_a_pointer_to_stay_where_they_are():
    def forward(self, hidden, labels):
        logits = self.head(hidden)
        flat = logits.view(-1, WORDS)
        pointer = torch.from_dlpack(logits.detach())
        return F.cross_entropy(flat, labels.view(-1)), logits, pointer

    plain, patched, _ = twins(module_of(forward, head=nn.Linear(8, WORDS)))
    for model in (plain, patched):
        loss, logits, pointer = model(*batch())
        pointer.zero_()
        loss.backward()
        assert not logits.any()
    assert_close(gradients(patched), gradients(plain))


# Where runs are cut


def test_a_sum_over_experts_is_written_before_it_is_normalised():
    def forward(self, x, shares):
        total = (self.experts(x).view(64, 2, 32) * shares).sum(1).float()
        return (total * torch.rsqrt(total.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)

    plain, patched, report = twins(module_of(forward, experts=nn.Linear(8, 64)))
    inputs = torch.randn(64, 8), torch.rand(64, 2, 1, requires_grad=True)
    for model in (plain, patched):
        model(*inputs)[:, 0].sum().backward()
    assert_close(gradients(patched), gradients(plain), rtol=1e-4, atol=1e-4)
    assert not any("sum" in run.expression and "rsqrt" in run.expression for run in report.runs)
    assert any("sum" in run.expression for run in report.runs)


def test_a_sum_whose_halves_gate_each_other_is_kept_in_the_place_of_its_terms():
    def forward(self, x):
        hidden = self.first(x) + self.second(x)
        gate, up = hidden[..., ::2].clamp(max=7), hidden[..., 1::2].clamp(-7, 7)
        return (up + 1) * gate * torch.sigmoid(gate * 1.702)

    plain, patched, _ = twins(module_of(forward, first=nn.Linear(8, 64), second=nn.Linear(8, 64)))
    x = torch.randn(64, 8)
    for model in (plain, patched):
        model(x).square().mean().backward()
    assert_close(gradients(patched), gradients(plain))
    assert bytes_held(partial(patched, x)) == 4 * 64 * (64 + 32)  # the sum and the result


def test_slices_of_a_broadcast_operand_are_left_to_torch():
    def forward(self, x, condition):
        shift, scale = self.modulation(condition).chunk(2, dim=1)
        return F.layer_norm(self.first(x), (8,)) * (1 + scale[:, None]) + shift[:, None]

    plain, patched, report = twins(module_of(forward, first=nn.Linear(8, 8), modulation=nn.Linear(4, 16)))
    inputs = torch.randn(2, 32, 8), torch.randn(2, 4)
    for model in (plain, patched):
        model(*inputs).square().mean().backward()
    assert_close(gradients(patched), gradients(plain))
    assert report.fused == {"": ["(layer_norm(x, 1e-05) * (1 + y)) + z"]}


def test_a_tensor_that_passes_through_a_dict_of_keywords_is_not_copied():
    def width_of(hidden, scale):
        return scale * hidden.shape[-1]

    def forward(self, x):
        hidden = self.first(x)
        options = {"hidden": hidden, "scale": 2}
        width = width_of(**options)
        return torch.tanh(hidden * width) * torch.sigmoid(hidden * 2)

    plain, patched, _ = twins(module_of(forward, first=nn.Linear(8, 8)))
    x = torch.randn(16, 8)
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        patched(x).sum().backward()
    plain(x).sum().backward()
    assert_close(gradients(patched), gradients(plain), rtol=1e-4, atol=1e-4)
    assert "aten::clone" not in {event.name for event in profiler.events()}


def test_a_dict_of_keywords_is_still_a_dict():
    def forward(self, x):
        hidden = self.first(x) * 2
        options = {"hidden": hidden, "scale": 2}
        result = torch.tanh(hidden + 1) * torch.sigmoid(hidden + 2)
        options["hidden"].zero_()
        options["more"] = isinstance(options, dict), len(options), [*options]
        return result, options

    plain, patched, _ = twins(module_of(forward, first=nn.Linear(8, 8)))
    x = torch.randn(16, 8)
    (expected, options), (actual, patched_options) = plain(x), patched(x)
    expected.sum().backward()
    actual.sum().backward()
    assert patched_options.pop("more") == options.pop("more")
    assert_close((actual, patched_options, gradients(patched)), (expected, options, gradients(plain)))


# Recomputing torch's own norms and activations


def convolutions(*between):
    first, second, third = (nn.Conv2d(8, 8, 3, padding=1) for _ in range(3))
    return nn.Sequential(first, *between, second, *copy.deepcopy(between), third)


def batch_norm_and_silu_in_place():
    return convolutions(nn.BatchNorm2d(8), nn.SiLU(inplace=True))


def batch_norm_and_relu_in_place():
    return convolutions(nn.BatchNorm2d(8, momentum=None), nn.ReLU(inplace=True))


def frozen_batch_norm_and_hardswish():
    return convolutions(nn.BatchNorm2d(8), nn.Hardswish(inplace=True)).eval()


def instance_norm_with_statistics():
    return convolutions(nn.InstanceNorm2d(8, affine=True, track_running_stats=True), nn.LeakyReLU(inplace=True))


def group_norm_and_silu():
    return convolutions(nn.GroupNorm(2, 8), nn.SiLU())


def layer_norm_and_gelu():
    return nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))


def residual_block():
    def forward(self, x):
        out = self.body(x)
        out += x
        return self.head(F.relu(out, inplace=True))

    body = nn.Sequential(*batch_norm_and_relu_in_place(), nn.BatchNorm2d(8))
    return module_of(forward, body=body, head=nn.Conv2d(8, 8, 1))


@pytest.mark.parametrize("is_mixed", [False, True], ids=["float32", "autocast-channels_last"])
@each_of(
    "make",
    *(batch_norm_and_silu_in_place, batch_norm_and_relu_in_place, frozen_batch_norm_and_hardswish),
    *(instance_norm_with_statistics, group_norm_and_silu, layer_norm_and_gelu, residual_block),
)
def test_recomputation_keeps_less_and_changes_no_bit(make, is_mixed):
    torch.manual_seed(0)
    plain, kept, _ = twins(make())
    _, recomputed, _ = twins(plain, recompute=True)
    x = torch.randn(4, 8, 16, 16).contiguous(memory_format=torch.channels_last if is_mixed else torch.contiguous_format)

    def forward(model):
        with torch.autocast("cpu", enabled=is_mixed):
            return model(x)

    for model in (plain, kept, recomputed):
        loss = forward(model).float().square().mean()
        loss.backward(retain_graph=True)
        loss.backward()
    assert_close(gradients(recomputed), gradients(kept), rtol=0, atol=0)
    assert_close([*recomputed.buffers()], [*kept.buffers()], rtol=0, atol=0)
    if not is_mixed:
        assert_close((gradients(kept), [*kept.buffers()]), (gradients(plain), [*plain.buffers()]))
    if is_mixed and make is instance_norm_with_statistics:
        return  # torch keeps a copy of the input in another layout, which is no ingredient
    assert bytes_held(partial(forward, recomputed)) < 0.85 * bytes_held(partial(forward, plain))


def test_an_activation_before_a_grouped_product_is_recomputed():
    def forward(self, x):
        hidden = self.first(x)
        return F.grouped_mm(F.silu(hidden) * hidden, self.experts, offs=torch.tensor([24, 64], dtype=torch.int32))

    model = module_of(forward, first=nn.Linear(8, 64), experts=nn.Parameter(torch.randn(2, 64, 8)))
    plain, kept, _ = twins(model)
    _, recomputed, _ = twins(model, recompute=True)
    x = torch.randn(64, 8)
    for each in (plain, kept, recomputed):
        each(x).square().mean().backward()
    assert_close(gradients(kept), gradients(plain))
    assert_close(gradients(recomputed), gradients(kept), rtol=0, atol=0)
    assert bytes_held(partial(recomputed, x)) < 0.6 * bytes_held(partial(kept, x))


# The report


def test_the_report_prints_no_trifles_and_names_the_models_own_lines():
    _, patched, report = twins(language_model(padded_labels))
    patched(*batch())
    assert "pad" not in str(report)
    assert "1 small ones" in str(report)
    assert [each.file for each in report.unfused if each.reason.startswith("pad")] == [__file__]


def test_a_run_across_two_layers_belongs_to_the_module_that_calls_them():
    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

    _, patched, report = twins(module_of(forward, layers=nn.ModuleList([nn.Linear(2, 2), nn.SiLU(), nn.Tanh()])))
    patched(torch.zeros(2))
    assert report.fused == {"": ["tanh(silu(x))"]}
