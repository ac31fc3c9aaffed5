"""A private name that torch drops costs one feature, with a clear message, and never the import."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from ..support import without_private_names

pytestmark = pytest.mark.slow


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_without_each_name_a_call_is_right_or_names_what_is_missing():
    command = [sys.executable, "-m", without_private_names.__name__]
    root = Path(without_private_names.NAMES_FILE).parents[2]
    outcomes = json.loads(subprocess.check_output(command, cwd=root, text=True))
    assert "Without it, torch_nvops loses" in outcomes.pop("all")
    lost = {name: outcome for name, outcome in outcomes.items() if outcome != "right"}
    assert {name: outcome for name, outcome in lost.items() if f"has no torch.{name}." not in outcome} == {}
    assert len(outcomes) > 40
    assert len(lost) < len(outcomes) / 2
