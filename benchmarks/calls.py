"""Every public call at three sizes, with as many new rows as rows."""

import io
import pickle
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from sklearn.linear_model import Ridge

import conformal_stats as cs
from benchmarks import peers
from benchmarks.measure import (
    duration,
    figure,
    formula,
    frames,
    header,
    memory,
    peak_bytes,
    row,
    seconds,
)
from benchmarks.targets import SPLIT, tilt

SIZES = (100, 10_000, 1_000_000)
FORMULA, LEVEL = formula(), 0.9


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
    shifted = cached_property(lambda self: self.split.under_shift(ratio=tilt, rho=0.01))
    estimated = cached_property(lambda self: self.split.under_shift(self.target))
    diagnosis = cached_property(lambda self: self.fit.homeostasis(self.target, level=LEVEL))
    study = cached_property(lambda self: self.data.assign(t=np.arange(len(self.data)) % 2))
    effects = cached_property(lambda self: cs.treatment_effects(FORMULA, self.study, "t", seed=1))
    panel = cached_property(lambda self: self.data.assign(subject=np.arange(len(self.data)) // 4))
    stored = cached_property(lambda self: pickle.dumps(self.fit))


def drawn(axes):
    figure_ = np.ravel(axes)[0].figure
    figure_.savefig(io.BytesIO())
    plt.close(figure_)


def end_to_end(**arguments):
    return lambda c: c.conformal(**arguments).predict(c.new, LEVEL)


def query(source, name, *fixed):
    return lambda c: getattr(getattr(c, source).distribution(c.new), name)(*(fixed or [c.y]))


def crepes(question):
    def build(data, new):
        return partial(question, peers.Crepes(FORMULA, data), new)

    return "crepes", 10_000, [build]


def whole(name, most, *functions):
    return name, most, [partial(partial, function, FORMULA) for function in functions]


def classical(family):
    return whole("classical", 10**6, partial(peers.classical, family=family))


class Timed(NamedTuple):
    """`needs` names the parts of a `Case` to build first. A peer: its name, most rows, builders."""

    name: str
    work: Callable
    needs: str = ""
    family: str = "gaussian"
    peer: tuple | None = None
    most_rows: int = SIZES[-1]


CALLS = [
    Timed("jackknife+", end_to_end(), peer=whole("MAPIE", 100, peers.mapie_cross)),
    *(
        Timed(
            f"jackknife+, {family}",
            end_to_end(family=family),
            family=family,
            peer=classical(family),
        )
        for family in ("poisson", "binomial", "gamma", "negative_binomial")
    ),
    *(
        Timed(
            f"jackknife+, {family}, Pearson's score",
            end_to_end(family=family, score="pearson"),
            family=family,
            peer=classical(family),
        )
        for family in ("poisson", "binomial", "negative_binomial")
    ),
    Timed("split", end_to_end(method="split"), peer=whole("MAPIE or crepes", 10**6, *SPLIT)),
    Timed(
        "cv+",
        end_to_end(method="cv+"),
        peer=whole("MAPIE", 10**4, partial(peers.mapie_cross, folds=10)),
    ),
    Timed(
        "cv+, `Ridge`",
        end_to_end(learner=Ridge()),
        peer=whole("MAPIE", 10**4, partial(peers.mapie_cross, folds=10)),
    ),
    Timed("cv+, `scale`", end_to_end(scale="~ x0")),
    Timed("full", end_to_end(method="full"), peer=whole("online-cp", 10**4, peers.online_full)),
    Timed(
        "split CQR",
        end_to_end(method="split", score="cqr"),
        peer=whole("MAPIE", 10**4, peers.mapie_cqr),
    ),
    Timed('cv+, `scale="auto"`', end_to_end(scale="auto"), most_rows=10_000),
    Timed("cv+, ridge", end_to_end(penalty="ridge"), most_rows=10_000),
    Timed(
        "cv+, `s()`",
        lambda c: cs.conformal(FORMULA + " - x0 + s(x0)", c.data, seed=1).predict(c.new, LEVEL),
        most_rows=10_000,
    ),
    Timed(
        "jackknife+, clusters of 4",
        lambda c: cs.conformal(FORMULA, c.panel, cluster="subject").predict(c.new, LEVEL),
        "panel",
    ),
    Timed("`conformal` alone", lambda c: c.conformal()),
    Timed("`predict`", lambda c: c.fit.predict(c.new), "fit"),
    Timed("`predict`, held out", lambda c: c.fit.predict(), "fit"),
    Timed("`predict`, classical", lambda c: c.fit.predict(c.new, classical=True), "fit"),
    Timed("`model`", lambda c: c.fit.model, "fit"),
    Timed("`summary`", lambda c: repr(c.fit.summary()), "fit"),
    Timed("`evaluate`", lambda c: c.fit.evaluate(c.new), "fit"),
    Timed("`evaluate`, Poisson", lambda c: c.counts.evaluate(c.new), "counts", family="poisson"),
    Timed("`evaluate`, cv+", lambda c: c.cv.evaluate(c.new), "cv"),
    Timed("`anova`", lambda c: c.fit.anova(), "fit", most_rows=10_000),
    Timed("`importance`", lambda c: c.fit.importance(LEVEL), "fit", most_rows=10_000),
    Timed("`monitor`", lambda c: c.fit.monitor(c.new), "fit", most_rows=10_000),
    Timed("`compare`", lambda c: cs.compare({"a": c.fit, "b": c.split}, level=LEVEL), "fit split"),
    *(
        Timed(f"`{name}`", query("fit", name), "fit")
        for name in ("q_minus", "q", "q_plus", "pv", "cdf", "crps")
    ),
    Timed("`mean`", lambda c: c.fit.distribution(c.new).mean(), "fit"),
    Timed("`sample`, 10 draws", query("fit", "sample", 10, 1), "fit"),
    Timed("`quantile`", query("fit", "quantile", 0.25), "fit"),
    Timed("`interval`", query("fit", "interval", LEVEL), "fit"),
    Timed("`curve`, 5 values", query("fit", "curve", range(-2, 3)), "fit"),
    Timed("`pvalue`, split", query("split", "pvalue"), "split", peer=crepes(peers.Crepes.pvalues)),
    Timed(
        "`quantile`, split",
        query("split", "quantile", 0.25),
        "split",
        peer=crepes(peers.Crepes.quantiles),
    ),
    Timed("`crps`, split", query("split", "crps"), "split", peer=crepes(peers.Crepes.crps)),
    Timed("`homeostasis`", lambda c: c.fit.homeostasis(c.target, level=LEVEL), "fit target"),
    Timed("its `summary`", lambda c: repr(c.diagnosis.summary()), "diagnosis"),
    Timed(
        "WCP, known ratio",
        lambda c: c.split.under_shift(ratio=tilt).predict(c.new),
        "split",
        peer=("crepes-weighted", *crepes(partial(peers.Crepes.weighted, ratio=tilt))[1:]),
    ),
    Timed(
        "WCP, estimated ratio", lambda c: c.split.under_shift(c.target).predict(), "split target"
    ),
    Timed(
        "D-WRCP",
        lambda c: c.split.under_shift(c.target, rho=0.01, debias=True).predict(),
        "split target",
    ),
    Timed("robust `pv`", query("shifted", "pv"), "shifted"),
    Timed("shifted `summary`", lambda c: repr(c.estimated.summary()), "estimated"),
    Timed("shifted `sensitivity`", lambda c: c.shifted.sensitivity(c.new), "shifted"),
    Timed(
        "`required_rho`",
        lambda c: c.shifted.required_rho(c.new.eval("y = y + 0.5"), LEVEL),
        "shifted",
    ),
    Timed("`treatment_effects`", lambda c: c.effects.predict(level=LEVEL), "study"),
    Timed("its `average`", lambda c: c.effects.average(), "effects"),
    Timed("its `sensitivity`", lambda c: c.effects.sensitivity(level=LEVEL), "effects"),
    Timed(
        "its `summary` and `plot`",
        lambda c: (repr(c.effects.summary()), drawn(c.effects.plot())),
        "effects",
    ),
    Timed("bands `plot`", lambda c: drawn(c.fit.plot()), "fit"),
    Timed("curve `plot`", lambda c: drawn(c.fit.distribution(c.new[:1]).plot()), "fit"),
    Timed("homeostasis `plot`", lambda c: drawn(c.diagnosis.plot()), "diagnosis"),
    Timed("weights `plot`", lambda c: drawn(c.estimated.plot()), "estimated"),
    Timed("`pickle.dumps`", lambda c: c.stored, "fit"),
    Timed("`pickle.loads`", lambda c: pickle.loads(c.stored), "stored"),
]


def report(only):
    yield header(
        "call", *(f"n = {n:,}" for n in SIZES), "memory at 10,000 and 1,000,000", "speed-up"
    )
    for name, work, needs, family, peer, most_rows in CALLS:
        if only not in name:
            continue
        times, peaks, gains = [], [], []
        for n in (n for n in SIZES if n <= most_rows):
            problem = frames(n, family)

            def setup(problem=problem, needs=needs):
                case = Case(*problem)
                for need in needs.split():
                    getattr(case, need)
                return (case,)

            times.append(seconds(work, setup, budget=0.5))
            peaks += [memory(peak_bytes(work, setup))] if n > 100 else []
            if peer and n <= peer[1]:
                theirs = min(seconds(build(*problem), budget=0.5) for build in peer[2])
                gains.append(f"{figure(theirs / times[-1])}×")
        gain = f"{', '.join(gains)} {peer[0]}" if peer else ""
        untimed = [""] * (len(SIZES) - len(times))
        yield row(name, *map(duration, times), *untimed, ", ".join(peaks), gain)
