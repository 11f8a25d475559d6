"""Every choice that a call can make, found in the registries, and the table of what combines.

Run this file to write that table into the manual.
"""

import itertools
import warnings
from functools import cache
from pathlib import Path

import numpy as np
from oracle import simulate
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import conformal_stats as cs
from conformal_stats.core.families.family import FAMILIES
from conformal_stats.core.methods.base import METHODS
from conformal_stats.core.scores.base import SCORES

PAGE = Path(__file__).parents[1] / "docs" / "combining.md"
ROWS = 120
TREE = "a tree"

# "terms" are added to the formula. "for" is a family to use unless another choice names one.
OPTIONS = {
    "exposure": {"exposure": "t", "for": "poisson"},
    "weights": {"weights": "w"},
    "frequency": {"frequency": "k"},
    "sampling": {"sampling": "w"},
    "trials": {"trials": "n", "for": "binomial"},
    "bounds": {"bounds": (-50, 500)},
    'scale="~ x"': {"scale": "~ x0"},
    'scale="auto"': {"scale": "auto"},
    'by="g"': {"by": "g"},
    'by="~ x"': {"by": "~ x0"},
    "s(x)": {"terms": " + s(x1, k=4)"},
    "(1 | g)": {"terms": " + (1 | c)"},
    "(x | g)": {"terms": " + (x0 | c)"},
    "penalty": {"penalty": "ridge"},
    "cluster": {"cluster": "c"},
    "time": {"time": "day"},
    "series": {"series": "shop", "needs": {"time": "day"}},
    "lag(y)": {"terms": " + lag(y, 8)", "needs": {"time": "day"}},
    "learner": {"learner": TREE},
}


def choices():
    families = {f'family="{name}"': {"family": name} for name in FAMILIES.names}
    methods = {f'method="{name}"': {"method": name} for name in METHODS.names}
    scores = {f'score="{name}"': {"score": name} for name in SCORES.names}
    for arguments in methods.values():
        if "time" in np.atleast_1d(METHODS[arguments["method"]].arguments):
            arguments["needs"] = {"time": "day"}
    return families | methods | scores | OPTIONS


def merged(*parts):
    """The arguments of several choices together, or None if two set the same one."""
    arguments = {}
    terms = ""
    for part in parts:
        if (arguments.keys() & part.keys()) - {"for", "needs", "terms"}:
            return None
        terms += part.get("terms", "")
        arguments = part | arguments
    arguments.setdefault("family", arguments.get("for", "gaussian"))
    arguments = arguments.get("needs", {}) | arguments | {"formula": "y ~ x0" + terms}
    return {k: v for k, v in arguments.items() if k not in ("for", "needs", "terms")}


def rows_for(arguments, n, seed, first_day=0):
    """Rows whose response suits the family, whichever that is."""
    family = FAMILIES[arguments["family"]]
    source = "gaussian" if family.lowest < 0 else "poisson" if family.discrete else "gamma"
    data = simulate(source, n, seed)
    rng = np.random.default_rng(seed)
    if "trials" in arguments:
        data["y"] = rng.binomial(6, 1 / (1 + np.exp(-data["x0"])))
    elif family.has_labels:
        data["y"] = np.digitize(data["y"], [2] if family.highest == 1 else [2, 4])
    return data.assign(
        k=1, n=6, c=np.arange(n) % 30, shop=np.arange(n) % 2, day=first_day + np.arange(n)
    )


def build(arguments):
    arguments = dict(arguments)
    data = rows_for(arguments, ROWS, 1)
    if arguments.get("learner") is TREE:
        has_labels = FAMILIES[arguments["family"]].has_labels and "trials" not in arguments
        tree = DecisionTreeClassifier if has_labels else DecisionTreeRegressor
        arguments["learner"] = tree(max_depth=2, min_samples_leaf=8)
    return cs.conformal(data=data, seed=1, **arguments)


def pairs():
    """Yield the names and the arguments of each two choices that one call could make."""
    for (first, one), (second, other) in itertools.combinations(choices().items(), 2):
        if (arguments := merged(one, other)) is not None:
            yield first, second, arguments


def is_refused(arguments):
    try:
        with warnings.catch_warnings(action="ignore", category=cs.ConformalWarning):
            build(arguments)
    except cs.ConformalError:
        return True
    return False


def table():
    refusals = {name: [] for name in choices()}
    for first, second, arguments in pairs():
        if is_refused(arguments):
            refusals[second].append(first)
    lines = ["| Choice | Does not combine with |", "|---|---|"]
    for name, others in refusals.items():
        if others:
            lines.append(f"| {_code(name)} | {', '.join(map(_code, others))} |")
    return "\n".join(lines)


def _code(name):
    return "`" + name.replace("|", r"\|") + "`"


@cache
def _published_lines():
    return PAGE.read_text("utf-8").partition("<!-- begin combinations -->")[2].splitlines()


def is_published_as_refused(first, second):
    line = next(
        (line for line in _published_lines() if line.startswith(f"| {_code(second)} |")), ""
    )
    return _code(first) in line


if __name__ == "__main__":
    head, begin, rest = PAGE.read_text("utf-8").partition("<!-- begin combinations -->")
    tail = rest[rest.index("<!-- end combinations -->") :]
    PAGE.write_text(f"{head}{begin}\n\n{table()}\n\n{tail}", "utf-8")
