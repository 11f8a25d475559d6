"""Every choice that a call can make, with what it is in the table of what combines.

Run this file to write that table into the manual.
"""

import itertools
import warnings
from pathlib import Path

import numpy as np
from oracle import simulate
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import conformal_stats as cs
from conformal_stats.choices import REFUSALS
from conformal_stats.choices import Choice as C
from conformal_stats.core.families.family import FAMILIES
from conformal_stats.core.methods.base import METHODS
from conformal_stats.core.scores.base import SCORES

PAGE = Path(__file__).parents[1] / "docs" / "combining.md"
ROWS = 120
TREE = "a tree"
COUNTS = ("poisson", "quasipoisson", "negative_binomial")
SEVERAL_LABELS = ("multinomial", "ordinal")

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
    "cov_type": {"cov_type": "HC1"},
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
    if "trials" in arguments and family.has_labels:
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


def choices_in(arguments):
    """The table's choices in a call, worked out from its names alone."""
    family = arguments["family"]
    method = arguments.get("method")
    score = arguments.get("score")
    is_binomial = family.endswith("binomial") and family != "negative_binomial"
    has_labels = family in SEVERAL_LABELS or (is_binomial and "trials" not in arguments)
    is_made = {
        C.LABELS: has_labels,
        C.SEVERAL_LABELS: family in SEVERAL_LABELS,
        C.LABEL_REGRESSION: family in SEVERAL_LABELS and "learner" not in arguments,
        C.UNORDERED_LABELS: family == "multinomial",
        C.DISCRETE: has_labels or is_binomial or family in COUNTS,
        C.CENSORED: family in ("weibull", "lognormal", "cox"),
        C.NOT_BINOMIAL: not is_binomial,
        C.NOT_LEAST_SQUARES: family != "gaussian",
        C.NOT_LOG_LINK: family not in (*COUNTS, "gamma", "inverse_gaussian", "tweedie"),
        C.JACKKNIFE: method == "jackknife+",
        C.FULL: method == "full",
        C.EXCHANGEABLE_METHOD: method not in (None, "rolling", "aci"),
        C.SEVERAL_MODELS: method not in (None, "split"),
        C.CQR: score == "cqr",
        C.NOT_QUANTILE_SCORE: score not in (None, "quantile"),
        C.SCORE_OF_NUMBERS: score in ("pearson", "cqr"),
        C.AUTO_SCALE: arguments.get("scale") == "auto",
        C.BY_FORMULA: arguments.get("by", "").startswith("~"),
        C.SMOOTH: "s(" in arguments["formula"],
        C.RANDOM_TERM: "|" in arguments["formula"],
    }
    given = {choice for choice in C if choice.name.lower() in arguments}
    return given | {choice for choice in is_made if is_made[choice]}


def is_listed_as_refused(arguments):
    made = choices_in(arguments)
    return any(made & {*line.subjects} and made & {*line.obstacles} for line in REFUSALS)


def table(kind, heading):
    """The manual's table for choices, or for questions."""
    obstacles = {}
    for line in REFUSALS:
        for subject in line.subjects:
            if isinstance(subject, kind):
                name = subject.value if kind is C else f"`{subject}`"
                obstacles.setdefault(name, {}).update({each.value: 0 for each in line.obstacles})
    alike = {}
    for name, others in obstacles.items():
        alike.setdefault("; ".join(others), []).append(name)
    lines = [f"| {', '.join(names)} | {others} |" for others, names in alike.items()]
    return "\n".join([f"| {heading} | Does not combine with |", "|---|---|", *lines])


def page():
    head, begin, rest = PAGE.read_text("utf-8").partition("<!-- begin combinations -->")
    tail = rest[rest.index("<!-- end combinations -->") :]
    return f"{head}{begin}\n\n{table(C, 'Choice')}\n\n{table(str, 'Question')}\n\n{tail}"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
