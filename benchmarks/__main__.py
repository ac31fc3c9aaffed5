"""Measures torch-nvops beside eager PyTorch, torch.compile and Liger, on the GPU if there is one."""

import argparse
import sys
from pathlib import Path

import torch

from .harness.settings import Settings
from .reporting import plots, report
from .run import PARTS, QUICK_PARTS, run


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a sample of the cases, in under two minutes")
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
        settings = Settings.choose(torch.device("cuda" if torch.cuda.is_available() else "cpu"), options.quick)
        results = run(settings, options.only or (QUICK_PARTS if options.quick else list(PARTS)), options.out)
    report.save(results, options.out)
    plots.draw(results, options.out)
    print(report.summary(results), f"Tables, plots and JSON are in {options.out}/", sep="\n")
    return bool(results["failures"])


if __name__ == "__main__":
    sys.exit(main())
