"""Run the benchmarks, and print Markdown tables: python -m benchmarks [part ...] [--only TEXT]."""

import argparse
import logging
import os
import platform
import warnings
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

os.environ["MPLBACKEND"] = "Agg"

# Each is a module with `report(only)`, which yields the lines of its tables.
PARTS = (
    "targets",
    "calls",
    "shapes",
    "sweep",
    "quality",
    "dependence",
    "distributions",
    "shifts",
    "sizes",
    "penalised_sizes",
    "referees",
    "multilevel",
    "papers",
    "totals",
    "survival",
    "surveys",
    "gaps",
    "means",
    "reporting",
    "misses",
    "effects",
    "series",
    "competitions",
    "sparse",
    "untuned",
)
PACKAGES = (
    "numpy scipy pandas statsmodels patsy scikit-learn mapie crepes crepes-weighted online-cp"
)


def write(name, table):
    begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
    for page in (Path(__file__).parents[1] / "docs").glob("*.md"):
        before, found, rest = page.read_text(encoding="utf-8").partition(begin)
        if found:
            page.write_text(f"{before}{begin}\n\n{table}\n\n{rest[rest.index(end) :]}", "utf-8")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
parser.add_argument("--only", default="", help="run only the lines that hold this text")
parser.add_argument("--write", action="store_true", help="also put each table in the manual")
arguments = parser.parse_args()
# MAPIE logs each crossing of its quantiles.
logging.disable(logging.INFO)

machine = (
    f"{os.cpu_count()} cores of {platform.machine()}, {platform.system()}, "
    f"Python {platform.python_version()}; "
    + ", ".join(f"{name} {version(name)}" for name in PACKAGES.split())
    + "."
)
reports = {"machine": lambda _: [machine]}
reports |= {name: import_module(f"benchmarks.{name}").report for name in arguments.parts or PARTS}
# Some peers change the filters as they are imported.
warnings.simplefilter("ignore")
for name, report in reports.items():
    lines = []
    for line in report(arguments.only):
        print(line, flush=True)
        lines.append(line)
    print()
    if arguments.write:
        write(name, "\n".join(lines).strip())
