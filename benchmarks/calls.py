"""The public calls at three sizes, with as many new rows as rows.

Means are timed in `means`, and diagnostics and tables in `reporting`.
"""

import io
import pickle
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from sklearn.linear_model import Ridge

import conformal_stats as cs
from benchmarks.measure import (
    duration,
    formula,
    frames,
    header,
    memory,
    peak_bytes,
    row,
    seconds,
)
from benchmarks.targets import tilt

SIZES = (100, 10_000, 1_000_000)
FORMULA, LEVEL = formula(), 0.9
SURVIVAL = FORMULA.replace("y ~", "Surv(exp(y), copies > 1) ~")


class Case:
    """Fresh objects for one timed call. What a call needs is built before the clock starts."""

    def __init__(self, data, new):
        self.data, self.new, self.y = data, new, new["y"]

    def conformal(self, **arguments):
        return cs.conformal(FORMULA, self.data, seed=1, **arguments)

    fit = cached_property(conformal)
    split = cached_property(lambda self: self.conformal(method="split"))
    cv = cached_property(lambda self: self.conformal(method="cv+"))
    counts = cached_property(lambda self: self.conformal(family="poisson"))
    target = cached_property(lambda self: self.new.assign(x0=self.new["x0"] + 0.3))
    gapped = cached_property(lambda self: self.new.assign(x0=self.new["x0"][::2]))
    shifted = cached_property(lambda self: self.split.under_shift(ratio=tilt, rho=0.01))
    diagnosis = cached_property(lambda self: self.fit.homeostasis(self.target, level=LEVEL))
    study = cached_property(lambda self: self.data.assign(t=np.arange(len(self.data)) % 2))
    effects = cached_property(lambda self: cs.treatment_effects(FORMULA, self.study, "t", seed=1))
    panel = cached_property(
        lambda self: self.data.eval("subject = index // 4\ncopies = 1 + index % 3")
    )
    stored = cached_property(lambda self: pickle.dumps(self.fit))


def drawn(axes):
    figure_ = np.ravel(axes)[0].figure
    figure_.savefig(io.BytesIO())
    plt.close(figure_)


def end_to_end(**arguments):
    return lambda c: c.conformal(**arguments).predict(c.new, LEVEL)


def on_panel(text, **arguments):
    return lambda c: cs.conformal(text, c.panel, seed=1, **arguments).predict(c.new, LEVEL)


def query(source, name, *fixed):
    return lambda c: getattr(getattr(c, source).distribution(c.new), name)(*(fixed or [c.y]))


class Timed(NamedTuple):
    """`needs` names the parts of a `Case` to build first."""

    name: str
    work: Callable
    needs: str = ""
    family: str = "gaussian"
    most_rows: int = SIZES[-1]


CALLS = [
    Timed("jackknife+", end_to_end()),
    *(
        Timed(f"jackknife+, {family}", end_to_end(family=family), family=family)
        for family in ("poisson", "binomial", "gamma", "negative_binomial")
    ),
    Timed("split", end_to_end(method="split")),
    Timed("cv+", end_to_end(method="cv+")),
    Timed("cv+, `Ridge`", end_to_end(learner=Ridge())),
    Timed("cv+, `scale`", end_to_end(scale="~ x0")),
    Timed("full", end_to_end(method="full")),
    Timed("split CQR", end_to_end(method="split", score="cqr")),
    Timed('`scale="auto"`', end_to_end(scale="auto")),
    Timed("ridge", end_to_end(penalty="ridge")),
    Timed("`s()`", on_panel(FORMULA + " - x0 + s(x0)"), "panel", most_rows=10_000),
    Timed("clusters of 4", on_panel(FORMULA, cluster="subject"), "panel"),
    Timed("`sampling`", on_panel(FORMULA, sampling="copies"), "panel"),
    Timed("`frequency` of 1 to 3", on_panel(FORMULA, frequency="copies"), "panel"),
    Timed("Weibull", on_panel(SURVIVAL), "panel"),
    Timed("`predict`", lambda c: c.fit.predict(c.new), "fit"),
    Timed(
        "`predict`, `confidence`", lambda c: c.split.predict(c.new, 0.8, confidence=0.9), "split"
    ),
    Timed("`predict`, gaps", lambda c: c.fit.predict(c.gapped, missing="refit"), "fit gapped"),
    Timed("`audit`", lambda c: c.fit.audit(), "fit"),
    Timed("`total`", lambda c: c.fit.total(c.new), "fit"),
    Timed("`model`", lambda c: c.fit.model, "fit"),
    Timed("`summary`", lambda c: repr(c.fit.summary()), "fit"),
    Timed("`evaluate`", lambda c: c.fit.evaluate(c.new), "fit"),
    Timed("`evaluate`, Poisson", lambda c: c.counts.evaluate(c.new), "counts", family="poisson"),
    Timed("`evaluate`, cv+", lambda c: c.cv.evaluate(c.new), "cv"),
    Timed("`anova`", lambda c: c.fit.anova(), "fit"),
    Timed("`importance`", lambda c: c.fit.importance(LEVEL), "fit"),
    Timed("`monitor`", lambda c: c.fit.monitor(c.new), "fit", most_rows=10_000),
    Timed("`compare`", lambda c: cs.compare({"a": c.fit, "b": c.split}, level=LEVEL), "fit split"),
    *(Timed(f"`{name}`", query("fit", name), "fit") for name in ("pv", "cdf", "crps")),
    Timed("`mean`", lambda c: c.fit.distribution(c.new).mean(), "fit"),
    Timed("`sample`, 10 draws", query("fit", "sample", 10, 1), "fit"),
    Timed("`quantile`", query("fit", "quantile", 0.25), "fit"),
    Timed("`homeostasis`", lambda c: c.fit.homeostasis(c.target, level=LEVEL), "fit target"),
    Timed("its `summary`", lambda c: repr(c.diagnosis.summary()), "diagnosis"),
    Timed("`under_shift`, known", lambda c: c.fit.under_shift(ratio=tilt).predict(c.new), "fit"),
    Timed(
        "`under_shift`, estimated",
        lambda c: c.split.under_shift(c.target).predict(),
        "split target",
    ),
    Timed(
        "`under_shift`, debiased",
        lambda c: c.split.under_shift(c.target, rho=0.01, debias=True).predict(),
        "split target",
    ),
    Timed("`sensitivity`", lambda c: c.shifted.sensitivity(c.new), "shifted"),
    Timed(
        "`required_rho`",
        lambda c: c.shifted.required_rho(c.new.eval("y = y + 0.5"), LEVEL),
        "shifted",
    ),
    Timed(
        "`benchmarks`",
        lambda c: c.fit.under_shift(c.target).benchmarks(LEVEL),
        "fit target",
        most_rows=10_000,
    ),
    Timed("`treatment_effects`", lambda c: c.effects.predict(level=LEVEL), "study"),
    Timed("its `average`", lambda c: c.effects.average(), "effects"),
    Timed("`plot`", lambda c: drawn(c.fit.plot()), "fit"),
    Timed("`pickle.dumps`", lambda c: c.stored, "fit"),
    Timed("`pickle.loads`", lambda c: pickle.loads(c.stored), "stored"),
]


def report(only):
    yield header("Call", *(f"n = {n:,}" for n in SIZES), "Memory at the largest")
    for name, work, needs, family, most_rows in CALLS:
        if only not in name:
            continue
        times = []
        for n in (n for n in SIZES if n <= most_rows):
            problem = frames(n, family)

            def setup(problem=problem, needs=needs):
                case = Case(*problem)
                for need in needs.split():
                    getattr(case, need)
                return (case,)

            times.append(seconds(work, setup, budget=0.5))
        untimed = [""] * (len(SIZES) - len(times))
        yield row(name, *map(duration, times), *untimed, memory(peak_bytes(work, setup)))
