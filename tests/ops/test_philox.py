"""The random stream, which never changes: from Philox's published vectors up to the values of a seeded fill."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import torch_nvops as nv
from torch_nvops._backends.eager.philox import philox
from torch_nvops.triton_kernels.philox import philox as philox_on_device

from ..support.fill_parts import write_part
from ..support.philox import FLOATS, SEEDS, WORD, assert_normal, call, textbook, uniform

COUNTERS = (0, 1, WORD - 1, WORD, 2**63 - 1)


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [  # the known answers that come with Random123
        ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([WORD - 1] * 4, [WORD - 1] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xA4093822, 0x299F31D0],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_the_reference_gives_the_published_vectors(counter, key, expected):
    assert textbook(counter, key) == expected


@pytest.mark.parametrize("stream", [0, 1])
def test_philox_on_the_host(stream):
    for seed in SEEDS:
        words = philox(seed, np.array(COUNTERS, dtype=np.uint64), stream)
        assert words.tolist() == [call(seed, counter, stream) for counter in COUNTERS]


@triton.jit
def write_words(arguments, out, STREAM: tl.constexpr):
    row = tl.program_id(0) + tl.arange(0, 1)
    words = philox_on_device(tl.load(arguments + 2 * row), tl.load(arguments + 2 * row + 1), STREAM)
    for i in tl.static_range(4):
        tl.store(out + 4 * row + i, words[i].to(tl.int64))


@pytest.mark.parametrize("stream", [0, 1])
def test_philox_on_the_device(triton_device, stream):
    pairs = list(zip(SEEDS, COUNTERS, strict=True))
    arguments = torch.from_numpy(np.array(pairs, dtype=np.uint64).view(np.int64)).to(triton_device)
    out = arguments.new_empty(len(pairs), 4)
    write_words[(len(pairs),)](arguments, out, stream)
    assert out.tolist() == [call(seed, counter, stream) for seed, counter in pairs]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_uniform_is_the_documented_stream_bit_for_bit(device, dtype):
    for seed in (1, 0x299F31D0A4093822, -1):
        values = nv.fill_uniform((3, 67), seed=seed, dtype=dtype, device=device)
        assert torch.equal(values.cpu().flatten(), uniform(seed, range(201), dtype))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_normal_is_the_documented_stream(device, dtype):
    assert_normal(nv.fill_normal((2000,), seed=2**63 + 5, dtype=dtype, device=device), 2**63 + 5)


def test_released_values(device):
    def drawn(fill, dtype):
        return fill((4,), seed=2026, dtype=dtype, device=device).tolist()

    assert drawn(nv.fill_uniform, torch.bfloat16) == [0.431640625, 0.72265625, 0.5234375, 0.5390625]
    assert drawn(nv.fill_uniform, torch.float32) == [
        0.4310784339904785,
        0.5223349332809448,
        0.7023729085922241,
        0.2965354323387146,
    ]
    assert drawn(nv.fill_uniform, torch.float64) == [
        0.5223349545689017,
        0.2965354427467968,
        0.34886249410646974,
        0.8183378662070692,
    ]
    assert drawn(nv.fill_normal, torch.float32) == pytest.approx([-1.284525, -0.181456, -0.242292, 0.804907], abs=4e-6)


@pytest.mark.parametrize("start", [2**31 - 8, 2**34 - 3, 2**40])
def test_indices_beyond_32_bits(device, start):
    part = torch.empty(21, device=device)
    write_part(part, "fill_uniform", (2**41,), (start,), seed=7)
    assert torch.equal(part.cpu(), uniform(7, range(start, start + 21), torch.float32))


@pytest.mark.parametrize(
    ("dtype", "seed"),  # found by search: the first Philox call has a word near 0
    [(torch.float16, 1343428), (torch.bfloat16, 1343428), (torch.float32, 138874391), (torch.float64, 293046734)],
    ids=str,
)
def test_the_tails_pass_six_sigma(device, dtype, seed):
    values = nv.fill_normal((8,), seed=seed, dtype=dtype, device=device)
    assert values.abs().max() > 6
    assert_normal(values, seed)


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
def test_a_word_near_the_top_gives_neither_one_nor_nan(device, dtype):
    seed = 16390493
    assert call(seed, 0)[0] > WORD - 100
    assert nv.fill_uniform((8,), seed=seed, dtype=dtype, device=device)[0] == 1 - torch.finfo(dtype).eps / 2
    assert nv.fill_normal((8,), seed=seed, dtype=dtype, device=device)[:2].tolist() == [0, 0]
