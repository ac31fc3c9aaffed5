"""Measures torch-nvops beside eager PyTorch, torch.compile and Liger, on the GPU if there is one."""

import argparse
import dataclasses
import os
import sys
from pathlib import Path

os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # or the counts log each start of the profiler
os.environ.setdefault("KINETO_LOG_LEVEL", "6")

import torch

from . import report
from .harness.journal import OtherConditions
from .harness.settings import ROOT, Settings
from .harness.warming import use_caches
from .parts import PARTS
from .run import run


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--quick", action="store_true", help="a sample of the cases")
    add("--only", nargs="+", choices=PARTS, metavar="PART", help=f"from: {', '.join(PARTS)}")
    add("--jobs", nargs="+", default=["*"], metavar="GLOB", help="of those parts, only the jobs with such names")
    add("--out", type=Path, default=Path("benchmark-results"), metavar="DIR", help="for the results (%(default)s)")
    add("--cache", type=Path, default=ROOT / ".benchmark-cache", metavar="DIR", help="for compiled kernels")
    add("--resume", action="store_true", help="keep what --out holds, and run only the jobs that are missing or failed")
    add("--redraw", action="store_true", help="measure nothing: remake the files in --out from its JSON")
    return parser


def main() -> int:
    parser = _parser()
    options = parser.parse_args()

    if options.redraw:
        if not (options.out / report.JSON).exists():
            parser.error(f"--redraw needs {options.out / report.JSON}")
        results = report.load(options.out)
        report.publish(results, options.out, results["parts"])
    else:
        options.out.mkdir(parents=True, exist_ok=True)
        use_caches(options.cache)
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        parts = options.only or [name for name, part in PARTS.items() if part.device in (device.type, "any")]
        settings = dataclasses.replace(Settings.choose(device, options.quick), labels=tuple(options.jobs))
        try:
            results = run(settings, parts, options.out, options.resume)
        except OtherConditions as error:
            parser.error(f"--resume: {error}")

    print(report.summary(results))
    print(f"The results are in {options.out}/")
    return bool(results["failures"])


if __name__ == "__main__":
    sys.exit(main())
