"""Measures torch-nvops beside eager PyTorch, torch.compile and Liger, on the GPU if there is one."""

import argparse
import os
import sys
from pathlib import Path

os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # or the counts log each start of the profiler
os.environ.setdefault("KINETO_LOG_LEVEL", "6")

import torch

from . import report
from .harness.settings import Settings, has
from .parts import PARTS
from .run import run


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a sample of the cases")
    parser.add_argument("--only", nargs="+", choices=PARTS, metavar="PART", help=f"from: {', '.join(PARTS)}")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"), metavar="DIR", help="(%(default)s)")
    parser.add_argument("--redraw", action="store_true", help="measure nothing: remake DIR's files from its JSON")
    options = parser.parse_args()

    if options.redraw:
        if not (options.out / report.JSON).exists():
            parser.error(f"--redraw needs {options.out / report.JSON}")
        results = report.load(options.out)
    else:
        options.out.mkdir(parents=True, exist_ok=True)
        device = "cuda" if torch.cuda.is_available() else "cpu"
        parts = options.only or [name for name, part in PARTS.items() if part.device in (device, "any")]
        results = run(Settings.choose(torch.device(device), options.quick), parts, options.out)
    if has("matplotlib"):
        from .plots import draw

        draw(results, options.out)
    report.save(results, options.out)
    print(report.summary(results), f"The results are in {options.out}/", sep="\n")
    return bool(results["failures"])


if __name__ == "__main__":
    sys.exit(main())
