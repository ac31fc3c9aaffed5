"""One record for each operation, beside the ways in which torch spells it.

A primitive's formula serves the eager back end and torch.compile. Its operands are float32, float64, int64 or bool.
With `takes_floats`, a parameter that is a number comes as a float, already rounded. Formulas are written for speed on
the CPU: torch's own operator where it is right, few passes, and no `where` on the common path, since that costs as
much as twenty products. None changes its operands. Slopes also work out of place, since torch differentiates them in
an exported program.
"""

from . import cross_entropy, fills, functional, losses, maxout, norms, powers, random, rows, views  # noqa: F401 (they fill the table)
from .spelling import FORWARDED, SPELLINGS, Forwarded, Spelling

__all__ = ["FORWARDED", "SPELLINGS", "Forwarded", "Spelling"]
