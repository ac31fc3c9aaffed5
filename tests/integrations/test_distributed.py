"""DTensors, DDP, FSDP2 and tensor parallelism, on two processes. Expected values come from whole tensors."""

import copy
import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_nvops as nv
from torch_nvops._backends.eager import noise as eager_noise

from .. import conftest
from ..support import architectures
from ..support.dtensors import check, mesh, placed
from ..support.operators import OPERATORS
from ..support.ranks import SIZE, on_ranks
from ..support.seeded_draws import INITIALISERS, normal_draw

pytestmark = pytest.mark.slow

PLACEMENTS = (Shard(0), Shard(1), Replicate(), Partial())
DROP_INS = [name for name in nv.nn.__all__ if hasattr(nn, name)]


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def gathered(tensor):
    """Every rank's own version of a plain tensor."""
    versions = [torch.empty_like(tensor) for _ in range(SIZE)]
    dist.all_gather(versions, tensor.detach().contiguous())
    return versions


def gated(x, bias, up):
    return F.silu(x + bias) * up


@on_ranks
def test_every_operator_and_its_slope():
    for op, placement in itertools.product(OPERATORS, PLACEMENTS):
        whole = op.sample(5, 3, dtype=torch.float64)
        x = placed(whole.requires_grad_(not op.is_predicate), placement)
        y = getattr(nv, op.name)(x, **op.parameters)
        assert y.placements == (Replicate() if placement.is_partial() else placement,), op
        assert_close(y.full_tensor(), op.reference(whole, **op.parameters))
        if not op.is_predicate:
            y.sum().backward()
            assert_close(x.grad.full_tensor(), op.reference_slope(whole, **op.parameters))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@on_ranks
def test_every_overload(mode):
    import torch_nvops.distributed  # noqa: F401

    for op in OPERATORS:
        whole, numbers = op.sample(5, 3, dtype=torch.float64), op.parameters.values()
        expected, packet = op.reference(whole, **op.parameters), getattr(torch.ops.nvops, op.name)
        with mode():
            x, out = placed(whole, Shard(0)), placed(torch.zeros_like(expected), Shard(1))
            tensors = [placed(whole.new_full((3,), number), Replicate()) for number in numbers]
            assert packet(x, *numbers, out=out) is out
            results = [out, packet(x, *numbers), packet(x, *tensors)]
            for parameters in () if op.is_predicate else (numbers, tensors):
                results.append(x.clone())
                getattr(torch.ops.nvops, f"{op.name}_")(results[-1], *parameters)
            for result in results:
                assert_close(result.full_tensor(), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@on_ranks
def test_by_enum_fused_and_dropout_without_autograd(mode):
    whole = torch.randn(5, 3)
    with mode():
        x = placed(whole, Shard(0))
        assert_close(nv.swiglu(x, x).full_tensor(), F.silu(whole) * whole)
        assert_close(torch.ops.nvops.activation(x, nv.ActivationType.ELU, 0.5).full_tensor(), F.elu(whole, 0.5))
        assert_close(torch.ops.nvops.unary(x, nv.UnaryOperation.SIN).full_tensor(), whole.sin())
        assert set((torch.ops.nvops.dropout(x).full_tensor() / whole).unique().tolist()) == {0, 2}


@on_ranks
def test_partial_sums_are_reduced_first():
    x = DTensor.from_local(torch.full((4,), (1.0, -1.0)[dist.get_rank()]), mesh(), [Partial()])
    assert_close(nv.relu(x).full_tensor(), torch.zeros(4))
    assert_close(nv.fuse(lambda x: x.abs() + 1)(x).full_tensor(), torch.ones(4))
    assert_close(nv.exp(x, inplace=True).full_tensor(), torch.ones(4))


@on_ranks
def test_in_place_has_a_gradient():
    for placement in PLACEMENTS:
        check(lambda x: nv.elu(x * 2, inplace=True), lambda x: F.elu(x * 2), leaves((5, 3)), [placement])
        check(lambda x: nv.elu(x).mul_(2), lambda x: F.elu(x) * 2, leaves((5, 3)), [placement])


@pytest.mark.parametrize("shapes", [((5, 3), (1, 3), (5, 3)), ((1, 3), (4, 1), (1, 1))], ids=["uneven", "outer"])
@on_ranks
def test_fused_operands_may_lie_anywhere(shapes):
    for placements in itertools.product(PLACEMENTS, repeat=3):
        check(nv.fuse(gated), gated, leaves(*shapes), placements)


@on_ranks
def test_tensor_parameters():
    for placements in itertools.product(PLACEMENTS, [Shard(0), Replicate(), Partial()]):
        check(nv.leaky_relu, F.prelu, leaves((5, 3), (3,)), placements)


@on_ranks
def test_work_on_shards_needs_no_communication():
    x, bias, up = map(placed, leaves((5, 3), (3,), (5, 3)), [Shard(0), Replicate(), Shard(0)])
    with CommDebugMode() as communication:
        y = nv.dropout(nv.tanh(nv.fuse(gated)(x, bias, up)))
        y.backward(torch.ones_like(y))
    assert communication.get_total_counts() == 0
    assert (x.grad.placements, bias.grad.placements) == ((Shard(0),), (Partial(),))


@on_ranks
def test_one_kernel_each_way():
    conftest._logs.append(launches := [])
    for function in (nv.swiglu, nv.elu, nv.fuse(lambda x, y: nv.dropout(x) + y)):
        tensors = [placed(whole, Shard(0)) for whole in leaves((5, 3), (5, 3))]
        launches.clear()
        with nv.backend("triton"):
            y = function(*tensors)
        assert len(launches) == 1
        y.backward(torch.ones_like(y))
        assert len(launches) == 2
    conftest._logs.pop()


@on_ranks
def test_second_derivatives():
    def penalty(function):
        def with_gradient(*tensors):
            grads = torch.autograd.grad(function(*tensors).square().sum(), tensors, create_graph=True)
            return grads[0] * grads[1].square()

        return with_gradient

    for placement in PLACEMENTS:
        placements = [placement, Replicate(), Shard(0)]
        check(penalty(nv.fuse(gated)), penalty(gated), leaves((5, 3), (3,), (5, 3)), placements)


@on_ranks
def test_a_change_to_a_kept_input_is_noticed():
    x = placed(*leaves((4, 3)), Shard(0)) * 2
    y = nv.sin(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@on_ranks
def test_channels_last_stays_so():
    whole = torch.randn(4, 3, 2, 5).to(memory_format=torch.channels_last)
    y = nv.relu(placed(whole, Shard(0)).contiguous(memory_format=torch.channels_last))
    assert y.stride() == y.to_local().stride() == whole.stride()


@on_ranks
def test_two_dimensional_meshes():
    x, bias, up = wholes = leaves((5, 3), (3,), (5, 3))
    for shape, placements in itertools.product([(1, 2), (2, 1)], itertools.product(PLACEMENTS[:3], repeat=2)):
        tensors = map(distribute_tensor, wholes, [mesh(*shape)] * 3, [placements, None, placements[::-1]])
        assert_close(nv.fuse(gated)(*tensors).full_tensor(), gated(x, bias, up))


@on_ranks
def test_a_rank_outside_the_mesh_does_nothing():
    whole = torch.ones(5, 3)
    x = distribute_tensor(whole, DeviceMesh("cpu", [0]), [Shard(0)])
    y = nv.maxout(nv.dropout(nv.swiglu(nv.normal_(x), nv.relu(x))), 1, 1)
    assert y.shape == whole.shape
    assert y.to_local().numel() == (15, 0)[dist.get_rank()]


@on_ranks
def test_plain_tensors_join_as_in_torch():
    whole, slope = leaves((5, 3), ())
    x = placed(whole, Shard(0))
    nv.leaky_relu(x, slope).sum().backward()
    assert_close(slope.grad, whole.clamp_max(0).sum())
    with pytest.raises(RuntimeError, match=r"DTensors mixed with a plain tensor of shape \(5, 3\)"):
        nv.swiglu(x, whole)
    with implicit_replication():
        assert_close(nv.swiglu(x, whole).full_tensor(), F.silu(whole) * whole)
    with pytest.raises(RuntimeError, match="on one mesh"):
        nv.swiglu(x, distribute_tensor(whole, mesh(1, 2)))


@on_ranks
def test_modules():
    for name, placement in itertools.product(sorted({*DROP_INS} - {"PReLU"}), PLACEMENTS):
        check(getattr(nv.nn, name)(), getattr(nn, name)(), leaves((5, 4)), [placement])
    for placement in PLACEMENTS:
        check(nv.nn.SwiGLU(), lambda x: F.silu(x[:, :2]) * x[:, 2:], leaves((5, 4)), [placement])
        check(
            lambda x, weight: torch.func.functional_call(nv.nn.PReLU(4), {"weight": weight}, x),
            F.prelu,
            leaves((5, 4, 2), (4,)),
            [placement, Shard(0)],
        )


def check_mask(dropout, placement):
    x = placed(torch.ones(32, 32, requires_grad=True), placement)
    y = dropout(x)
    ours, theirs = gathered(y.to_local())
    agreement = (ours == theirs).float().mean()
    assert 0.4 < agreement < 0.6 if placement.is_shard() else agreement == 1
    assert 0.4 < (ours == 0).float().mean() < 0.6
    assert not torch.equal(dropout(x).to_local(), y.to_local())
    y.sum().backward()
    assert_close(x.grad.full_tensor(), y.full_tensor())


@pytest.mark.parametrize("seeded_alike", [True, False])
@on_ranks
def test_masks_differ_between_shards_and_agree_among_replicas(seeded_alike):
    torch.manual_seed(0 if seeded_alike else dist.get_rank())
    recomputed = functools.partial(checkpoint, nv.dropout, use_reentrant=False)
    for dropout in (nv.dropout, nv.fuse(lambda x: F.dropout(x.relu())), recomputed):
        for placement in PLACEMENTS:
            check_mask(dropout, placement)


@on_ranks
def test_a_broadcast_mask_is_one_mask():
    @nv.fuse
    def both(bias, x):
        dropped = nv.dropout(bias)
        return dropped, dropped * x

    torch.manual_seed(dist.get_rank())
    for placements in itertools.product([Shard(0), Replicate()], PLACEMENTS):
        bias, x = map(placed, [torch.ones(64, requires_grad=True), torch.ones(4, 64)], placements)
        dropped, product = (each.full_tensor() for each in both(bias, x))
        assert_close(product, dropped.expand(4, 64))
        product.sum().backward()
        assert_close(bias.grad.full_tensor(), 4 * dropped)


def plain_maxout(x, pieces, dim, grouping):
    adjacent = grouping == "adjacent"
    return x.unflatten(dim, (-1, pieces) if adjacent else (pieces, -1)).amax(dim + adjacent)


@on_ranks
def test_maxout():
    for dim, grouping, placement in itertools.product((0, 1), ("adjacent", "strided"), PLACEMENTS):
        arguments = {"pieces": 3, "dim": dim, "grouping": grouping}
        y = check(nv.nn.Maxout(**arguments), functools.partial(plain_maxout, **arguments), leaves((9, 12)), [placement])
        stays = placement == Shard(1 - dim) or (placement, grouping) == (Shard(1), "adjacent")  # no group is parted
        assert y.placements == (placement if stays else Replicate(),)
    with torch.inference_mode():
        whole = torch.randn(1, 4)
        x, out = placed(whole, Shard(0)), placed(torch.empty(1, 2), Shard(1))
        for y in (nv.maxout(x, 2), torch.ops.nvops.maxout(x, 2, out=out)):
            assert_close(y.full_tensor(), plain_maxout(whole, 2, 1, "adjacent"))


@on_ranks
def test_fused_losses_and_maxout():
    labels = torch.tensor([0, 11, -100, 3, 5, 7])
    for placement, reduction in itertools.product((Shard(0), Shard(1)), ("none", "mean")):

        def loss(x, labels, reduction=reduction):
            return F.cross_entropy(nv.maxout(x * 2, 2), labels, reduction=reduction, label_smoothing=0.1).expand(6)

        fused = functools.partial(nv.fuse(loss), labels=placed(labels, Shard(0)))
        check(fused, functools.partial(loss, labels=labels), leaves((6, 24)), [placement])


@on_ranks
def test_a_fill_beside_a_dtensor_counts_through_the_whole():
    x = placed(torch.zeros(4, 6), Shard(0))
    with implicit_replication():
        as_argument = nv.fuse(lambda x: x + nv.fill_linspace(x.shape))(x)
        from_outside = nv.fuse(lambda: nv.fill_linspace(x.shape) + x)()
    for y in (as_argument, from_outside):
        assert y.full_tensor().flatten().tolist() == [*range(24)]


FILLS = ((nv.uniform_, nv.fill_uniform), (nv.normal_, nv.fill_normal))
assert_equal = functools.partial(assert_close, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["eager", "triton"])
@on_ranks
def test_seeded_fills_give_the_values_of_one_device(backend):
    dtypes = (torch.bfloat16, torch.float32, torch.float64)
    for (fill_, fill), dtype, shape, placement in itertools.product(FILLS, dtypes, [(5, 7), (1, 3, 2)], PLACEMENTS):
        with nv.backend(backend):
            x = placed(torch.zeros(shape, dtype=dtype), placement)
            assert fill_(x, -1, 2, seed=7) is x
            assert_equal(x.full_tensor(), fill(shape, -1, 2, seed=7, dtype=dtype))


@on_ranks
def test_a_rank_fills_only_its_own_part():
    x = placed(torch.zeros(64, 64), Shard(1))
    with nv.backend("eager"), mock.patch.object(eager_noise, "philox", wraps=eager_noise.philox) as philox:
        nv.normal_(x, seed=1)
    assert 4 * sum(call.args[1].size for call in philox.call_args_list) == x.numel() // SIZE
    with CommDebugMode() as communication:
        nv.normal_(x, seed=1)
    assert communication.get_total_counts() == 0


@pytest.mark.parametrize("seeded_alike", [True, False])
@on_ranks
def test_unseeded_shards_differ_and_replicas_agree(seeded_alike):
    seed = 0 if seeded_alike else dist.get_rank()
    for (fill_, _), placement in itertools.product(FILLS, PLACEMENTS[:3]):
        torch.manual_seed(seed)
        x = fill_(placed(torch.zeros(8, 8), placement))
        ours, theirs = gathered(x.to_local())
        assert (ours != theirs).all() if placement.is_shard() else torch.equal(ours, theirs)
        assert (fill_(x.clone()).to_local() != x.to_local()).all()
        assert_equal(fill_(x.clone(), generator=torch.Generator().manual_seed(seed)).to_local(), x.to_local())


@on_ranks
def test_fills_take_dtensors_as_parameters():
    for (fill_, fill), placement in itertools.product(FILLS, [Replicate(), Partial(), Shard(0)]):
        wholes = [torch.tensor([value], dtype=torch.float64, requires_grad=True) for value in (-1, 2)]
        create = functools.partial(fill, (5, 3), seed=1, dtype=torch.float64)
        x = placed(torch.zeros(5, 3, dtype=torch.float64), Shard(1))
        check(create, create, wholes, [placement] * 2)
        check(functools.partial(fill_, x, seed=1), create, wholes, [placement] * 2)
        with torch.inference_mode():
            parameters, x = [placed(whole.detach(), placement) for whole in wholes], torch.zeros_like(x)
            assert_equal(create(*parameters).full_tensor(), create(*wholes))
            assert_equal(
                getattr(torch.ops.nvops, fill_.__name__)(x, *parameters, seed=1).full_tensor(), create(*wholes)
            )
    linspace = functools.partial(nv.fill_linspace, (5, 3), dtype=torch.float64)
    check(linspace, linspace, leaves((), (2,)), [Replicate(), Shard(0)])


@on_ranks
def test_a_fill_is_a_write():
    weight = nn.Parameter(placed(torch.zeros(4, 3), Shard(0)))
    with pytest.raises(RuntimeError, match="leaf Variable that requires grad"):
        nv.normal_(weight)
    y = weight.sin()
    with torch.no_grad():
        nv.normal_(weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    assert nv.normal_(weight.detach().to("meta")).is_meta


@on_ranks
def test_compiled_fills_and_maxout():
    compiled = torch.compile(lambda x: nv.maxout(nv.normal_(x, seed=3), 2), backend="aot_eager", fullgraph=True)
    x, expected = placed(torch.zeros(5, 4), Shard(0)), nv.fill_normal((5, 4), seed=3)
    assert_equal(compiled(x).full_tensor(), plain_maxout(expected, 2, 1, "adjacent"))
    assert_equal(x.full_tensor(), expected)
    torch.manual_seed(dist.get_rank())
    x = torch.compile(nv.uniform_, backend="aot_eager", fullgraph=True)(placed(torch.zeros(4), Replicate()))
    assert_equal(*gathered(x.to_local()))


@on_ranks
def test_one_compile_serves_every_length():
    def ours(x, bias, up):
        # Only our operator broadcasts: on torch 2.14, torch's own `x + bias` fails to compile with dynamic DTensors.
        return torch.ops.nvops.elu(nv.leaky_relu(x, bias), 0.5) + nv.swiglu(x, up)

    def plain(x, bias, up):
        return F.elu(torch.where(x > 0, x, x * bias), 0.5) + F.silu(x) * up

    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    placements = [Shard(0), Partial(), Shard(0)]
    check(compiled, plain, leaves((8, 3), (3,), (8, 3)), placements)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(compiled, plain, leaves((10, 3), (3,), (10, 3)), placements)


@on_ranks
def test_compiled_masks():
    for placement in (Shard(0), Replicate()):
        check_mask(torch.compile(nv.dropout, backend="aot_eager", fullgraph=True), placement)


class Block(nn.Module):
    """With `ours` false, the same in plain torch."""

    def __init__(self, ours):
        super().__init__()
        torch.manual_seed(1)
        layers = nv.nn if ours else nn
        self.gate, self.up, self.down = nn.Linear(5, 8), nn.Linear(5, 8), nn.Linear(8, 5)
        self.inner, self.outer = layers.ELU(0.5), layers.PReLU(5)
        self.swiglu = nv.swiglu if ours else lambda gate, up: F.silu(gate) * up

    def forward(self, x):
        return self.outer(self.down(self.swiglu(self.gate(x), self.inner(self.up(x)))))


def tensor_parallel(model, local):
    plan = {name: ColwiseParallel(use_local_output=local) for name in ("gate", "up")}
    return parallelize_module(model, mesh(), {**plan, "down": RowwiseParallel()})


STRATEGIES = {
    "ddp": nn.parallel.DistributedDataParallel,
    "fsdp": lambda model: fully_shard(model, mesh=mesh()),
    "tp-on-shards": functools.partial(tensor_parallel, local=True),
    "tp-on-dtensors": functools.partial(tensor_parallel, local=False),
}


@pytest.mark.parametrize("strategy", STRATEGIES)
@on_ranks
def test_training_matches_one_process(strategy):
    def train(model, batches):
        optimizer = torch.optim.SGD(model.parameters(), 0.5, foreach=False)
        for batch in batches:
            optimizer.zero_grad()
            F.mse_loss(model(batch), batch).backward()
            optimizer.step()
        return [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]

    batches = torch.randn(4, 6, 5, dtype=torch.float64)
    own = batches if strategy.startswith("tp") else batches.chunk(SIZE, 1)[dist.get_rank()]
    assert_close(
        train(STRATEGIES[strategy](Block(ours=True).double()), own), train(Block(ours=False).double(), batches)
    )


# nv.seeded


@on_ranks
def test_seeded_draws_on_dtensors():
    names = set(INITIALISERS) - {"orthogonal", "sparse"}  # torch cannot run those on a DTensor
    draws = [torch.rand_like, torch.randn_like, torch.normal, *(INITIALISERS[name] for name in sorted(names))]
    torch.manual_seed(dist.get_rank())
    for draw, placement in itertools.product(draws, PLACEMENTS[:3]):
        with nv.seeded(4):
            expected = draw(torch.zeros(5, 3)), torch.rand(2)
        with nv.seeded(4):
            tensor, following = draw(placed(torch.zeros(5, 3), placement)), torch.rand(2)
        assert tensor.placements == (placement,)
        assert_close((tensor.full_tensor(), following), expected, rtol=0, atol=0)


@on_ranks
def test_a_seeded_rank_computes_only_its_shard():
    weight = nn.Parameter(placed(torch.zeros(64, 64), Shard(0)))
    with CommDebugMode() as communication, nv.seeded(4):
        nn.init.kaiming_uniform_(weight)
    assert communication.get_total_counts() == 0
    with nv.seeded(4), mock.patch.object(eager_noise, "philox", wraps=eager_noise.philox) as philox:
        nn.init.kaiming_uniform_(weight)
    assert sum(4 * call.args[1].size for call in philox.call_args_list) == weight.numel() // SIZE


@on_ranks
def test_seeded_refuses_a_factory_that_draws_plain_shards():
    with (
        mock.patch("torch.distributed.tensor._random._rng_tracker"),  # torch has none for the CPU
        pytest.raises(RuntimeError, match=r"seeded: cannot make a DTensor with aten\.randn"),
        nv.seeded(4),
    ):
        torch.distributed.tensor.randn(4, device_mesh=mesh(), placements=[Shard(0)])


@pytest.mark.parametrize("patched_first", [False, True])
@on_ranks
def test_a_patched_model_under_fsdp_has_the_gradients_of_one_process(patched_first):
    whole = architectures.build("gemma3_text")[0]  # its norms read their weights, and torch keeps none of them
    sharded, ids = copy.deepcopy(whole), torch.randint(3, 90, (SIZE, 12))
    report = nv.patch(sharded) if patched_first else None
    for module in (*sharded.layers, sharded):
        fully_shard(module, mesh=mesh())
    report = report or nv.patch(sharded)
    whole(ids)[0].sin().mean().backward()
    sharded(ids[dist.get_rank()][None])[0].sin().mean().backward()
    assert_close([p.grad.full_tensor() for p in sharded.parameters()], [p.grad for p in whole.parameters()])
    assert {"layers.0", "layers.0.mlp", "layers.0.self_attn"} < report.fused.keys()


@on_ranks
def test_a_model_made_on_meta_and_sharded_has_the_weights_of_one_process():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 33, "hidden_size": 8, "intermediate_size": 13, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=2, **sizes)
    torch.manual_seed(dist.get_rank())
    with torch.device("meta"):
        whole, sharded = (transformers.LlamaForCausalLM(config) for _ in range(2))
    for module in (*sharded.model.layers, sharded):
        fully_shard(module, mesh=mesh())
    for model in (whole, sharded):
        with nv.seeded(11):
            model.to_empty(device="cpu").init_weights()
    assert_close(whole.model.embed_tokens.weight.flatten(), 0.02 * normal_draw(11, 0, 33 * 8))
    gathered = {name: weight.full_tensor() for name, weight in sharded.state_dict().items()}
    assert_close(gathered, whole.state_dict(), rtol=0, atol=0)
