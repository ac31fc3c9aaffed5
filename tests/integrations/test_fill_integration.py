"""The fills under autograd, torch.func, torch.compile, export and the machinery of training."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.utils.checkpoint import checkpoint

import torch_nvops as nv

from ..conftest import TRITON_DEVICE, needs_gpu
from ..support.memory import bytes_kept
from ..support.subjects import Log

pytestmark = pytest.mark.slow

ops = torch.ops.nvops
SHAPE, F64 = (2, 5), torch.float64
each_fill = pytest.mark.parametrize("name", ["fill_linspace", "fill_uniform", "fill_normal"])
each_random = pytest.mark.parametrize("name", ["fill_uniform", "fill_normal"])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def seeded(name, space=nv, **place):
    """The fill as a function of alpha and beta."""
    place = {"dtype": F64} | place | ({} if name == "fill_linspace" else {"seed": 3})
    return lambda alpha, beta: getattr(space, name)(SHAPE, alpha, beta, **place)


def in_torch(name):
    standard = seeded(name)(0, 1)
    return lambda alpha, beta: alpha + (beta - alpha if name == "fill_uniform" else beta) * standard


def parameters(device="cpu", requires_grad=True):
    return tuple(torch.tensor(value, dtype=F64, device=device, requires_grad=requires_grad) for value in (0.5, 2.0))


@each_fill
def test_derivatives_of_two_orders(device, name):
    function, given = seeded(name, device=device), parameters(device)
    assert torch.autograd.gradcheck(function, given, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda *p: function(*p) ** 2, given, check_fwd_over_rev=True, fast_mode=True)


def test_each_step_gets_a_gradient():
    steps = torch.ones(2, requires_grad=True)
    nv.fill_linspace((2, 3), 0, steps).sum().backward()
    assert steps.grad.tolist() == [3, 6]


@each_random
def test_backward_keeps_only_the_seed_and_sums_in_float32(device, name):
    fill, beta = getattr(nv, name), torch.ones(1, device=device, requires_grad=True)
    assert bytes_kept(lambda: fill((1000,), 0, beta, dtype=torch.bfloat16)) == 8
    values = fill((1000,), 0, beta, dtype=torch.bfloat16)
    values.backward(values.detach())
    assert beta.grad.item() == pytest.approx(values.double().square().sum().item(), rel=5e-4)


@each_fill
@pytest.mark.parametrize("space", [nv, ops], ids=["nv", "ops"])
@pytest.mark.filterwarnings("error:.*batching rule")
def test_transforms(name, space):
    def results(function):
        def loss(alpha, beta):
            return function(alpha, beta).sin().sum()

        def slope(beta):
            return jvp(lambda beta: loss(alpha, beta), (beta,), (alpha,))[1]

        alpha, beta = parameters(requires_grad=False)
        betas = torch.tensor([1.0, 2.0, 3.0], dtype=F64)
        return [
            *(transform(function, (0, 1))(alpha, beta) for transform in (jacrev, jacfwd)),
            hessian(loss, (0, 1))(alpha, beta),
            jvp(slope, (beta,), (alpha,)),
            vmap(function, (None, 0))(alpha, betas),
            vmap(vmap(function, (None, 0)), (0, None))(-betas, betas),
            vmap(grad(loss, 1), (None, 0))(alpha, betas),
            grad(lambda betas: vmap(loss, (None, 0))(alpha, betas).sum())(betas),
        ]

    torch.testing.assert_close(results(seeded(name, space)), results(in_torch(name)))


@each_random
@pytest.mark.parametrize("space", [nv, ops], ids=["nv", "ops"])
def test_vmap_follows_its_randomness_flag(name, space):
    fill, in_place, ones = getattr(space, name), getattr(space, name.removeprefix("fill_") + "_"), torch.ones(3)
    for function in (lambda x: x * fill([8]), lambda x: fill([8], x - 1, x), lambda x: in_place(x.new_empty(8))):
        assert len(vmap(function, randomness="same")(ones).unique(dim=0)) == 1
        assert len(vmap(function, randomness="different")(ones).unique(dim=0)) == 3
        with pytest.raises(RuntimeError, match="randomness"):
            vmap(function)(ones)
    slopes, sums = vmap(torch.func.grad_and_value(lambda x: fill([8], 0 * x, x).sum()), randomness="different")(ones)
    torch.testing.assert_close(slopes, sums)


def test_a_batched_uniform_stays_in_range():
    betas = torch.tensor([1.0, 0.7])
    values = vmap(lambda beta: nv.fill_uniform((4000,), 0, beta, seed=0, dtype=torch.bfloat16))(betas)
    assert (values < betas[:, None]).all()
    assert torch.equal(values[0], nv.fill_uniform((4000,), seed=0, dtype=torch.bfloat16))


@each_fill
def test_opcheck(name):
    op, seed = getattr(ops, name), {} if name == "fill_linspace" else {"seed": 3}
    torch.library.opcheck(op.default, ([2, 3], 0.5, 2), seed | {"dtype": torch.float16})
    torch.library.opcheck(op.Tensor, ([2, 3], *parameters()), seed)
    if seed:
        torch.library.opcheck(getattr(ops, name.removeprefix("fill_") + "_").default, (torch.zeros(2, 3).t(),), seed)
    else:
        torch.library.opcheck(op.steps, ([2, 3], 1, [10, 1]), {"dtype": torch.int64})


def all_fills(x, alpha, beta, seed):
    return (
        nv.fill_linspace(x.shape, alpha, (beta, 0.25), device=x.device),
        nv.fill_linspace(x.shape, seed, -1, dtype=torch.int64),
        nv.fill(x.shape, "RANDOM_UNIFORM", alpha, beta, seed=seed, dtype=torch.bfloat16),
        nv.normal_(x.clone(), alpha, beta, seed=seed),
    )


def test_a_new_length_number_or_seed_is_no_recompile():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(all_fills, backend=counter, fullgraph=True, dynamic=True)
    for n in range(3, 8):
        arguments = torch.empty(n, 2 * n), n / 8, n + 0.1, 2**40 + n
        torch.testing.assert_close(compiled(*arguments), all_fills(*arguments), rtol=0, atol=0)
    assert counter.frame_count == 1


def test_a_generator_may_break_the_graph_but_keeps_its_draws():
    def function(x):
        return x + nv.fill_uniform((2,), generator=generator), nv.normal_(x.clone(), generator=generator)

    generator = torch.Generator().manual_seed(1)
    results = torch.compile(function, backend="aot_eager")(torch.ones(2))
    generator.manual_seed(1)
    torch.testing.assert_close(results, function(torch.ones(2)), rtol=0, atol=0)


def test_inductor_gives_the_eager_values_and_gradients():
    def function(x, beta):
        place = {"device": x.device}
        drawn = [nv.fill_normal(x.shape, 0, beta, **place), nv.uniform_(x.clone()), nv.fill_uniform(x.shape, **place)]
        fixed = [nv.fill_normal(x.shape, 0.1, 0.7, seed=2**64 - 1, **place), nv.fill_linspace(x.shape, 1, 0.5, **place)]
        return torch.stack(drawn), torch.stack(fixed)

    compiled = torch.compile(function, fullgraph=True)
    x, beta = torch.empty(3, 5, device=TRITON_DEVICE), torch.tensor(2.0, device=TRITON_DEVICE, requires_grad=True)
    torch.manual_seed(1)
    drawn, fixed = compiled(x, beta)
    assert torch.equal(fixed, function(x, beta)[1])
    assert not torch.equal(drawn[1], drawn[2])
    assert not torch.equal(drawn, compiled(x, beta)[0])
    torch.manual_seed(1)
    assert torch.equal(drawn, compiled(x, beta)[0])
    torch.testing.assert_close(torch.autograd.grad(drawn.sum(), beta)[0], drawn[0].sum() / beta)


class Noisy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.noise = nv.nn.Fill((), "RANDOM_NORMAL", beta=torch.nn.Parameter(torch.tensor(2.0)))

    def forward(self, x):
        ramps = nv.fill_linspace(x.shape, 1, (0.5, 2)) + nv.fill_linspace(x.shape, self.noise.beta)
        return nv.uniform_(x.clone(), seed=2**63) + self.noise(x.shape) + ramps


@pytest.mark.parametrize("decompose", [False, True])
def test_export_holds_only_public_operators(decompose):
    model, file = Noisy(), io.BytesIO()
    program = torch.export.export(model, (torch.empty(3, 4),), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    torch.export.save(program.run_decompositions() if decompose else program, file)
    program = torch.export.load(file)
    ours = {str(node.target).split(".")[1] for node in program.graph.nodes if str(node.target).startswith("nvops")}
    assert ours == {"fill_linspace", "fill_normal", "fill_uniform" if decompose else "uniform_"}

    def run(module):
        torch.manual_seed(1)
        values = module(torch.empty(6, 4))
        return values, torch.autograd.grad(values.sum(), list(module.parameters()))

    torch.testing.assert_close(run(program.module()), run(model))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_again(device, reentrant):
    x = torch.ones(8, device=device, requires_grad=True)
    y = checkpoint(lambda x: x * nv.fill_uniform((8,), device=device), x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, y)


@each_fill
def test_modes_change_nothing(device, name):
    function = seeded(name, device=device, dtype=torch.float32)
    expected, given = function(0.5, 2), parameters(device)
    for mode in (torch.inference_mode, lambda: torch.autocast(device.type, torch.bfloat16), Log):
        with mode():
            results = function(0.5, 2), function(*given)
        assert all(torch.equal(result, expected) for result in results)
    with Log() as log:
        function(0.5, 2)
    assert log.names == [f"nvops::{name}"]


@each_fill
def test_the_meta_device(name):
    given = parameters("meta")
    values = seeded(name)(*given)
    assert (values.shape, values.dtype, values.device.type) == (SHAPE, F64, "meta")
    assert all(each.is_meta for each in torch.autograd.grad(values.sum(), given))


@needs_gpu
@each_random
def test_each_replay_of_a_cuda_graph_draws_anew(name):
    alpha, graph = torch.zeros((), device="cuda"), torch.cuda.CUDAGraph()
    getattr(nv, name)((64,), alpha, 200)  # compiles
    with torch.cuda.graph(graph):  # which also refuses any wait
        values = getattr(nv, name)((64,), alpha, 200)

    def replayed():
        graph.replay()
        return values.clone()

    torch.manual_seed(1)
    first, second = replayed(), replayed()
    assert not torch.equal(first, second)
    torch.manual_seed(1)
    alpha.fill_(100)
    torch.testing.assert_close(replayed(), 100 + (first / 2 if name == "fill_uniform" else first), rtol=0, atol=1e-3)


def test_the_operators_take_a_number_beside_a_tensor(device):
    steps, deviation = torch.tensor([100, 10], device=device), torch.zeros((), device=device, requires_grad=True)
    assert torch.ops.nvops.fill_linspace((2, 2), 1, steps, device=device).tolist() == [[1, 11], [101, 111]]
    assert torch.ops.nvops.fill((2,), 0, steps[0], 2, device=device).tolist() == [100, 102]
    sample = torch.ops.nvops.fill_normal((2,), 3.0, deviation, device=device)
    assert sample.requires_grad
    assert (
        sample.tolist() == torch.ops.nvops.normal_(torch.empty(2, device=device), steps[0] - 97, 0).tolist() == [3, 3]
    )
