"""What every launch knows of a GPU.

A launch has enough blocks to fill the GPU, or so little work in each that they all finish at once. Blocks that loop
over many tiles live long, so their number matters more: those that are resident at once form a *wave*, and a last wave
of a few blocks would take as long as a full one.
"""

from dataclasses import dataclass

import torch

WARP = 32  # threads
GROUP = 8  # neighbouring elements that stay in one thread: 16 bytes of a 16-bit type
ENOUGH_BLOCKS = 264  # two for each SM of an H100
SMALL_BLOCK = 32 * 1024  # bytes read and written


@dataclass
class Tuning:
    """Chosen once. Nothing is tuned at run time."""

    most_waves: int = 4  # of long-lived blocks, where fewer cannot be filled


TUNING = Tuning()
_FULL_ENOUGH = 0.85  # of a wave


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

    fewest = ceil_div(ENOUGH_BLOCKS, groups)
    choices = [max(waves * wave // groups, fewest) for waves in range(1, TUNING.most_waves + 1)]
    return max(choices, key=lambda each: min(fullness(each), _FULL_ENOUGH))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_below(n: int) -> int:
    """The largest power of two that is at most n, or else 1."""
    return 1 << max(n, 1).bit_length() - 1


def power_above(n: int) -> int:
    """The smallest power of two that is at least n."""
    return 1 << (n - 1).bit_length()
