"""What is measured, and the implementations that compete on it."""

from .cases import CASES
from .losses import LOSSES
from .rows import OTHER_WIDTHS, ROWS
from .stages import GROUP_NORMS, WIDE_ROWS

EVERY_CASE = CASES | {case.name: case for case in (*ROWS, *OTHER_WIDTHS, *GROUP_NORMS, *WIDE_ROWS, *LOSSES)}
