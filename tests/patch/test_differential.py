"""Random forwards give the same patched as plain. `python -m tests.support.differential` tries many more."""

import collections

import pytest

from ..support.differential import failures_among

pytestmark = pytest.mark.slow

FORWARDS_A_TEST = 20


@pytest.mark.parametrize("first", [0, FORWARDS_A_TEST])
def test_random_forwards(tmp_path, first):
    counts = collections.Counter()
    failures = list(failures_among(range(first, first + FORWARDS_A_TEST), tmp_path, counts))
    assert not failures, "\n".join(failures)
    assert counts["runs that raise in plain torch"] < 0.4 * counts["runs"]
    assert counts["runs with something fused"] > 0.6 * counts["runs"]
