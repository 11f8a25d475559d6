"""Run the benchmarks, and print Markdown tables: python -m benchmarks [part ...] [--only TEXT]."""

import argparse
import os
import platform
import warnings
from importlib.metadata import version
from pathlib import Path

os.environ["MPLBACKEND"] = "Agg"

from benchmarks import calls, papers, shapes, targets

PARTS = {"targets": targets, "calls": calls, "shapes": shapes, "papers": papers}
PACKAGES = (
    "numpy scipy pandas statsmodels patsy scikit-learn mapie crepes crepes-weighted online-cp"
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
parser.add_argument("--only", default="", help="run only the lines that hold this text")
parser.add_argument("--write", type=Path, help="also write each table to this folder")
arguments = parser.parse_args()
warnings.simplefilter("ignore")

machine = (
    f"{os.cpu_count()} cores of {platform.machine()}, {platform.system()}, "
    f"Python {platform.python_version()}; "
    + ", ".join(f"{name} {version(name)}" for name in PACKAGES.split())
    + "."
)
reports = {"machine": lambda _: [machine]}
reports |= {name: PARTS[name].report for name in arguments.parts or PARTS}
for name, report in reports.items():
    lines = []
    for line in report(arguments.only):
        print(line, flush=True)
        lines.append(line)
    print()
    if arguments.write:
        (arguments.write / f"{name}.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
