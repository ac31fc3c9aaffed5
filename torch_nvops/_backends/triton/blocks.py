"""What every launch knows of a GPU.

A launch has enough blocks to fill the GPU, or so little work in each that they all finish at once. Blocks that loop
over many tiles live long, so their number matters more: those that are resident at once form a *wave*, and a last wave
of a few blocks would take as long as a full one.
"""

from dataclasses import dataclass

import torch

WARP = 32  # threads
GROUP = 8  # neighbouring elements that stay in one thread: 16 bytes of a 16-bit type


@dataclass
class Tuning:
    """Chosen once. Nothing is tuned at run time."""

    enough: int = 264  # blocks: two for each SM of an H100
    small_bytes: int = 32 * 1024  # what a block may read and write, if there are not enough
    resident_threads: int = 512  # of long-lived blocks on an SM, which leaves each 128 registers
    many_waves: int = 4  # with so many, it does not matter how full the last is
    most_idle: float = 0.15  # the share of all waves' places that may stay empty


TUNING = Tuning()


def multiprocessors(device: torch.device) -> int:
    """Without a GPU, launches are planned for an H100."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 132


def blocks_per_group(groups: int, wave: int) -> int:
    """How many blocks each of these groups gets, so that all of them together fill a few waves.

    With a wave of 264, one group gets 264 blocks. 64 groups get 8 each, which is 512 of 528: 4 each would be too few
    to fill the GPU, and 5 each would leave 56 blocks to run alone.
    """

    def fullness(each: int) -> float:
        blocks = each * groups
        return blocks / (ceil_div(blocks, wave) * wave)

    fewest = ceil_div(TUNING.enough, groups)
    choices = [max(waves * wave // groups, fewest) for waves in range(1, TUNING.many_waves + 1)]
    return max(choices, key=lambda each: min(fullness(each), 1 - TUNING.most_idle))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_below(n: int) -> int:
    """The largest power of two that is at most n, or else 1."""
    return 1 << max(n, 1).bit_length() - 1


def power_above(n: int) -> int:
    """The smallest power of two that is at least n."""
    return 1 << (n - 1).bit_length()
