"""Under CUDA's autocast, every spelling has torch's type in a patched model too."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_every_spellings_type():
    command = [sys.executable, "-m", "tests.support.autocast_types"]
    finished = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr[-3000:]
