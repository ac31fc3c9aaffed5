"""The random stream, which never changes: from Philox's published vectors up to the values of a seeded fill."""

import math

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import torch_nvops as nv
from torch_nvops._backends.eager.philox import philox
from torch_nvops.triton_kernels.philox import philox as philox_on_device

from .fill_parts import write_part

WORD = 2**32
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
SEEDS = (0, 1, 2**32, 0x299F31D0A4093822, 2**64 - 1)
COUNTERS = (0, 1, WORD - 1, WORD, 2**63 - 1)


def textbook(counter, key):
    (c0, c1, c2, c3), (k0, k1) = counter, key
    for _ in range(10):
        (high0, low0), (high2, low2) = divmod(0xD2511F53 * c0, WORD), divmod(0xCD9E8D57 * c2, WORD)
        c0, c1, c2, c3 = high2 ^ c1 ^ k0, low2, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % WORD, (k1 + 0xBB67AE85) % WORD
    return [c0, c1, c2, c3]


def call(seed, counter, stream=0):
    return textbook((counter % WORD, counter // WORD, stream, 0), (seed % WORD, seed // WORD % WORD))


def word(seed, index, dtype):
    """The word of an element, as the documentation defines it, and the word's range."""
    group, lane = divmod(index, 16 // dtype.itemsize)
    words = call(seed, group)
    if dtype == torch.float64:
        return words[2 * lane] + WORD * words[2 * lane + 1], WORD**2
    return words[lane] if dtype == torch.float32 else words[lane // 2] * 0x9E3779B9 ** (lane % 2) % WORD, WORD


def uniform(seed, indices, dtype):
    steps = 2**53 if dtype == torch.float64 else 2**24
    values = [w * steps // size / steps for w, size in (word(seed, index, dtype) for index in indices)]
    return torch.tensor(values, dtype=dtype).clamp(max=1 - torch.finfo(dtype).eps / 2)


def normal(seed, index, dtype):
    (first, size), (second, _) = word(seed, index & ~1, dtype), word(seed, index | 1, dtype)
    u = (first + 0.5) / size if dtype == torch.float64 else float(np.float32(first) + np.float32(0.5)) / size
    return math.sqrt(-2 * math.log(u)) * (math.sin if index % 2 else math.cos)(math.tau * second / size)


def assert_normal(values, seed):
    """Within the documented distance: the result's rounding, and that of the angle times the radius."""
    expected = torch.tensor([normal(seed, index, values.dtype) for index in range(len(values))], dtype=torch.float64)
    radii = expected.view(-1, 2).norm(dim=1).clamp(min=1).repeat_interleave(2)
    allowed = (
        torch.finfo(values.dtype).eps * expected.abs() + (2e-15 if values.dtype == torch.float64 else 1e-6) * radii
    )
    assert ((values.cpu() - expected).abs() <= allowed).all()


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
