"""The rule for every launch: enough blocks to fill a GPU, or so little work in each that they all finish at once."""

ENOUGH_BLOCKS = 264  # two for each SM of an H100
SMALL_BLOCK = 32 * 1024  # bytes read and written


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_below(n: int) -> int:
    """The largest power of two that is at most n, or else 1."""
    return 1 << max(n, 1).bit_length() - 1


def power_above(n: int) -> int:
    """The smallest power of two that is at least n."""
    return 1 << (n - 1).bit_length()
