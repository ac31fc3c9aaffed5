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
    return all(size == 1 or i == j for size, i, j in zip(shape, a, b, strict=True))


def is_row_major(shape: Shape, strides: Strides) -> bool:
    return _same(shape, strides, dense(shape))


def is_dense(shape: Shape, strides: Strides) -> bool:
    """Whether the elements fill their memory once, in any order."""
    return _same(shape, strides, dense(shape, memory_order(strides)))


def _channels_last_order(rank: int) -> list[int]:
    return [1, *reversed(range(2, rank)), 0]


def channels_last(shape: Shape) -> Strides:
    return dense(shape, _channels_last_order(len(shape)))


def suggests_channels_last(shape: Shape, strides: Strides) -> bool:
    """What `Tensor.suggest_memory_format` says. It goes by the order of the strides, those of size 1 too."""
    if len(shape) not in (4, 5) or strides[1] == 0 or 0 in shape:
        return False
    covered = 0
    for dim in _channels_last_order(len(shape)):
        is_ambiguous = dim == 0 and covered == strides[1]
        if strides[dim] < covered or is_ambiguous:
            return False
        covered = strides[dim] * shape[dim]
    return True


def _shared_strides(shape: Shape, operands: Sequence[tuple[Shape, Strides]]) -> Strides | None:
    """Where all the operands have the result's shape and one dense layout, torch takes that without sorting."""
    if any(own_shape != shape for own_shape, _ in operands):
        return None
    every = [strides for _, strides in operands]
    usual = [dense(shape), channels_last(shape)] if len(shape) == 4 else [dense(shape)]
    for candidate in usual:
        if all(_same(shape, strides, candidate) for strides in every):
            return candidate
    if all(strides == every[0] for strides in every) and is_dense(shape, every[0]):
        return every[0]
    return None


def _broadcast_strides(shape: Shape, own_shape: Shape, strides: Strides) -> Strides:
    """Unlike `expanded`, it keeps the stride of a dimension that has size 1 in the result too."""
    lacking = len(shape) - len(own_shape)
    kept = zip(own_shape, shape[lacking:], strides, strict=True)
    return (0,) * lacking + tuple(stride if own == size else 0 for own, size, stride in kept)


def result_strides(shape: Shape, operands: Sequence[tuple[Shape, Strides]]) -> Strides:
    """The strides that torch gives an elementwise result. The first operand to tell dimensions apart orders them."""
    if 0 in shape:
        return dense(shape)
    shared = _shared_strides(shape, operands)
    if shared is not None:
        return shared
    views = [_broadcast_strides(shape, *operand) for operand in operands]

    def compare(a: int, b: int) -> int:
        for view in views:
            if view[a] and view[b] and (view[a] != view[b] or shape[a] > shape[b]):
                return -1 if view[a] < view[b] else 1
        return 0

    # An insertion sort that passes over undecided pairs, as TensorIterator's does.
    order = list(reversed(range(len(shape))))
    for start in range(1, len(order)):
        moving = start
        for other in reversed(range(start)):
            verdict = compare(order[other], order[moving])
            if verdict < 0:
                break
            if verdict > 0:
                order[other], order[moving] = order[moving], order[other]
                moving = other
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
