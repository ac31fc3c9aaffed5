"""Arithmetic on shapes and strides."""

from collections.abc import Iterable, Sequence

Shape = tuple[int, ...]
Strides = tuple[int, ...]


def broadcast(shapes: Iterable[Sequence[int]]) -> Shape:
    """`torch.broadcast_shapes`, which is ten times slower and imports SymPy."""
    result: list[int] = []
    for shape in shapes:
        result[:0] = [1] * (len(shape) - len(result))
        for d, size in enumerate(shape, len(result) - len(shape)):
            if result[d] == 1:
                result[d] = size
            elif size != 1 and size != result[d]:
                raise RuntimeError(f"fuse: the shapes {tuple(result)} and {tuple(shape)} do not broadcast")
    return tuple(result)


def expanded(shape: Shape, strides: Strides, rank: int) -> Strides:
    """The strides that read a tensor as one of a higher rank: 0 wherever it is broadcast."""
    return (0,) * (rank - len(shape)) + tuple(0 if n == 1 else s for n, s in zip(shape, strides, strict=True))


def dense(shape: Shape, order: Iterable[int] | None = None) -> Strides:
    """Strides without gaps, for dimensions ordered from the innermost. Row-major by default."""
    strides, step = [0] * len(shape), 1
    for d in reversed(range(len(shape))) if order is None else order:
        strides[d] = step
        step *= max(shape[d], 1)
    return tuple(strides)


def memory_order(strides: Strides) -> list[int]:
    """The dimensions from the innermost."""
    return sorted(range(len(strides)), key=lambda d: (strides[d], -d))


def _same(shape: Shape, a: Strides, b: Strides) -> bool:
    return all(n == 1 or i == j for n, i, j in zip(shape, a, b, strict=True))


def result_strides(shape: Shape, operands: Sequence[tuple[Shape, Strides]]) -> Strides:
    """The strides that torch gives an elementwise result. The first operand to tell dimensions apart orders them."""
    if 0 in shape:
        return dense(shape)
    if all(own == shape for own, _ in operands):
        first = operands[0][1]
        for usual in (dense(shape), *([dense(shape, (1, 3, 2, 0))] if len(shape) == 4 else [])):
            if all(_same(shape, strides, usual) for _, strides in operands):
                return usual
        if all(strides == first for _, strides in operands) and _same(shape, first, dense(shape, memory_order(first))):
            return first
    views = [
        (0,) * (len(shape) - len(own))
        + tuple(s if n == full else 0 for n, s, full in zip(own, strides, shape[len(shape) - len(own) :], strict=True))
        for own, strides in operands
    ]

    def compare(a: int, b: int) -> int:
        for view in views:
            if view[a] and view[b] and (view[a] != view[b] or shape[a] > shape[b]):
                return -1 if view[a] < view[b] else 1
        return 0

    order = list(reversed(range(len(shape))))
    for start in range(1, len(order)):  # an insertion sort that passes over undecided pairs, as TensorIterator's does
        moving = start
        for other in reversed(range(start)):
            verdict = compare(order[other], order[moving])
            if verdict < 0:
                break
            if verdict > 0:
                order[other], order[moving], moving = order[moving], order[other], other
    return dense(shape, order)


def coalesce(shape: Shape, order: Iterable[int], operands: Sequence[Strides]) -> tuple[list[int], list[list[int]]]:
    """The fewest dimensions that walk every operand in `order`: their sizes and strides, innermost first."""
    sizes: list[int] = []
    strides: list[list[int]] = [[] for _ in operands]
    for d in order:
        if shape[d] == 1:
            continue
        if sizes and all(old[d] == new[-1] * sizes[-1] for old, new in zip(operands, strides, strict=True)):
            sizes[-1] *= shape[d]
            continue
        sizes.append(shape[d])
        for old, new in zip(operands, strides, strict=True):
            new.append(old[d])
    return (sizes, strides) if sizes else ([1], [[1] for _ in operands])


def reach(sizes: Sequence[int], strides: Sequence[int]) -> int:
    """The largest offset."""
    return sum((n - 1) * s for n, s in zip(sizes, strides, strict=True))


def overlaps_itself(shape: Shape, strides: Strides) -> bool:
    """Whether two indices may name the same memory."""
    covered = 0
    for d in memory_order(strides):
        if shape[d] > 1 and strides[d] <= covered:
            return 0 not in shape
        covered += (shape[d] - 1) * strides[d]
    return False
