"""A fit offers what works on it, and nothing else."""

import inspect

import numpy as np
import pytest
from oracle import simulate
from sklearn.linear_model import Ridge

import conformal_stats as cs

pytestmark = pytest.mark.filterwarnings("ignore::conformal_stats.ConformalWarning")

ALL = simulate("gaussian", 260, 1).assign(
    c=np.arange(260) % 20,
    day=np.arange(260),
    lasted=lambda rows: np.exp(rows["y"] / 5),
    ended=np.arange(260) % 4 > 0,
    label=lambda rows: np.digitize(rows["y"], rows["y"].quantile([0.3, 0.7])),
    high=lambda rows: rows["y"] > rows["y"].median(),
)
DATA, NEW = ALL[:200], ALL[200:]
CALLS = {
    "plain": ("y ~ x0 + g", {}),
    "mixed": ("y ~ x0 + g + (1 | c)", {}),
    "binary mixed": ("high ~ x0 + g + (1 | c)", {"family": "binomial"}),
    "smooth": ("y ~ x0 + s(x1, k=4) + g", {}),
    "weibull": ("Surv(lasted, ended) ~ x0 + g", {}),
    "cox": ("Surv(lasted, ended) ~ x0 + g", {"family": "cox"}),
    "ordinal": ("label ~ x0 + g", {"family": "ordinal"}),
    "learner": ("y ~ x0 + g", {"learner": Ridge()}),
    "survey": ("y ~ x0 + g", {"sampling": "w"}),
    "cqr": ("y ~ x0 + g", {"score": "cqr"}),
    "forecast": ("y ~ day + I(day^2)", {"time": "day"}),
    "series": ("y ~ day", {"time": "day", "series": "g"}),
}
ARGUMENTS = {
    **dict.fromkeys(["predict", "distribution", "evaluate", "total", "monitor"], (NEW,)),
    "plot_forecast": (NEW,),
    "forecast": (3,),
    "confidence_distribution": ("x0",),
    "means": ("g",),
    "contrasts": ("g",),
}
MEMBERS = {name for kind in (cs.ConformalFit, cs.ForecastFit) for name in dir(kind)}


def fitted(kind):
    formula, arguments = CALLS[kind]
    return cs.conformal(formula, DATA, seed=1, **arguments)


@pytest.mark.parametrize("kind", CALLS)
def test_every_listed_member_works_and_every_other_is_absent(kind):
    fit = fitted(kind)
    for name in sorted(name for name in MEMBERS if not name.startswith("_")):
        assert hasattr(fit, name) == (name in dir(fit)), name
        if name not in dir(fit):
            with pytest.raises(cs.ConformalError):
                getattr(fit, name)
        elif inspect.ismethod(member := getattr(fit, name)):
            is_of_day = name == "confidence_distribution" and kind == "forecast"
            member(*(["day"] if is_of_day else ARGUMENTS.get(name, ())))


def test_each_kind_has_its_own_members():
    assert "random_effects" in set(dir(fitted("mixed"))) - set(dir(fitted("plain")))
    assert "homeostasis" in set(dir(fitted("plain"))) - set(dir(fitted("weibull")))
    assert "backtest" in set(dir(fitted("forecast"))) - set(dir(fitted("plain")))


def test_update_crosses_between_the_kinds_of_fit():
    forecasting = fitted("plain").update(time="day")
    assert type(forecasting) is cs.ForecastFit
    assert type(forecasting.update(time=None)) is cs.ConformalFit
