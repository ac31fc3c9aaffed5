"""Reduces a row that is too wide for one block, as a vocabulary is, in *chunks*.

One stage reduces each chunk by itself, and a small one reduces the chunks' results. So a few rows fill
a GPU, and a row's bits depend on its width alone:

    Σ x    →    Σₖ (Σ of x in chunk k)

A softmax's sum would have to wait for the row's maximum m, and read the row again. Instead each chunk
subtracts its own maximum mₖ, and the small stage makes up the difference:

    Σ exp(x − m)    →    Σₖ exp(mₖ − m) · (Σ of exp(x − mₖ) in chunk k)

The same serves any sum that is built on x − m by sums, products and `exp`, such as an entropy.
"""

from functools import partial
from typing import NamedTuple

import torch

from ..._ir.factoring import Factoring, Term, Terms, is_broadcast, sum_of_terms
from ..._ir.graph import Code, Graph, Node, reachable
from ..._ir.op import Kind, Op
from ..._ops.arithmetic import eq, sub
from ..._ops.rows import row_max, row_sum
from ..._ops.selection import maximum, minimum, where
from ..._ops.unary import exp
from ..._ops.views import place
from .operations import CHUNK_MAX, CHUNK_SUM, PER_CHUNK, ends_a_stage, own_form, short_form, stored


class Chunking(NamedTuple):
    widest: int  # the most columns that are reduced whole
    columns: int  # of a chunk

    def chunks_of(self, width: int) -> int:
        """0 for a row that is held whole."""
        return -(-width // self.columns) if width > self.widest else 0

    def is_needed_by(self, code: Code) -> bool:
        reduces = any(each.op.kind is Kind.REDUCTION for each in code.instructions)
        return reduces and any(each.width > self.widest for each in code.instructions)


def _in_chunk(op: Op, x: Node) -> Node:
    return x.graph.add(op, [x], x.dtype, width=1)


def _upstream(node: Node) -> list[Node]:
    operands = [each.operands for each in node.graph.instructions]
    return [Node(node.graph, position) for position in reachable(operands, [node.position])]


def _finite(x: Node) -> Node:
    """A chunk may hold nothing but −inf, and −inf − (−inf) would be NaN."""
    limits = torch.finfo(x.dtype)
    return minimum(maximum(x, limits.min), limits.max)


def _weighed(factor: Node, sums: Node) -> Node:
    """A chunk that is masked by the lowest float counts for nothing, even if its own sum has overflowed."""
    return factor * where(eq(factor, 0), _finite(sums), sums)


class _Rewriter:
    def __init__(self, chunking: Chunking) -> None:
        self.chunking = chunking
        self._rounds: list[int] = []

    def rounds_before(self, node: Node) -> int:
        """How many passes over wide rows it waits for, one after the other."""
        for each in node.graph.instructions[len(self._rounds) :]:
            earlier = max((self._rounds[operand] for operand in each.operands), default=0)
            self._rounds.append(earlier + (each.op is PER_CHUNK))
        return self._rounds[node.position]

    def by_chunk(self, op: Op, x: Node) -> Node:
        """A row that has the reduction of each of x's chunks."""
        return x.graph.add(PER_CHUNK, [_in_chunk(op, x)], x.dtype, width=self.chunking.chunks_of(x.width))

    def reduced(self, op: Op, x: Node) -> Node:
        if not self.chunking.chunks_of(x.width):
            return op(x)
        if op is row_max:
            return self.reduced(op, self.by_chunk(CHUNK_MAX, x))
        # The parts of a `cat` are cut into chunks one by one, so chunk k of one value need not be that of another.
        is_one_piece = all(each.op is not place or is_broadcast(each) for each in _upstream(x))
        terms = _AboutChunkMaxima(self, x).terms(x) if self.rounds_before(x) and is_one_piece else None
        sums = sum_of_terms(terms or [Term(None, x)], x, partial(self.by_chunk, CHUNK_SUM), _weighed)
        return self.reduced(op, sums)


class _AboutChunkMaxima(Factoring):
    """Frees a summand from the latest round of reductions, if it needs that only through x − max(x).

    No other late number is taken out. That would turn Σ (x − mean)² into a difference that cancels.
    """

    def __init__(self, rewriter: _Rewriter, summand: Node) -> None:
        latest = rewriter.rounds_before(summand)
        super().__init__(lambda node: rewriter.rounds_before(node) >= latest)
        self._rewriter = rewriter
        self._centred: set[int] = set()  # the positions of x − mₖ

    def _is_centring(self, x: Node, shift: Node) -> bool:
        if self.is_late(x) or x.width == 1 or shift.width != 1:
            return False
        maxima = self._rewriter.by_chunk(CHUNK_MAX, x)
        return any(each.position == maxima.position for each in _upstream(shift))

    def of_step(self, op: Op, node: Node) -> Terms:
        op, operands = own_form(op), node.operands
        if op is sub and self._is_centring(*operands):
            x, shift = operands
            centred = x - _finite(_in_chunk(CHUNK_MAX, x))
            self._centred.add(centred.position)
            return [Term(None, centred), Term(_finite(self._rewriter.by_chunk(CHUNK_MAX, x)) - shift, None)]
        if not any(each.width > 1 and self.is_late(each) for each in operands):
            return None
        if op is not exp:
            return super().of_step(op, node)
        match self.terms(operands[0]):
            case [Term(None, Node() as centred), Term(Node() as offset, None)] if centred.position in self._centred:
                # No term is above 1, so the error of the short kernel is below that of the sum's own roundings.
                cheap_exp = short_form(exp) if node.dtype == torch.float32 else exp
                return [Term(exp(offset), cheap_exp(centred))]
        return None


def _with_statistics_stored(code: Code, chunking: Chunking) -> Code:
    """A block that holds a chunk cannot reduce a whole row, not even a narrow one."""
    reduced: set[int] = set()  # the values that follow a reduction in their own stage

    def apart(graph: Graph, position: int, operands: list[Node]) -> Node:
        each = code.instructions[position]
        waits = [operand in reduced for operand in each.operands]
        if chunking.chunks_of(each.width):
            operands = [stored(node) if is_reduced else node for node, is_reduced in zip(operands, waits, strict=True)]
        elif each.op.kind is Kind.REDUCTION or (any(waits) and not ends_a_stage(each.op)):
            reduced.add(position)
        return graph.copy(each, operands)

    return code.rebuilt(apart)


def in_chunks(code: Code, chunking: Chunking) -> Code:
    rewriter = _Rewriter(chunking)

    def chunked(graph: Graph, position: int, operands: list[Node]) -> Node:
        each = code.instructions[position]
        return rewriter.reduced(each.op, *operands) if each.op in (row_sum, row_max) else graph.copy(each, operands)

    return _with_statistics_stored(code.rebuilt(chunked), chunking)
