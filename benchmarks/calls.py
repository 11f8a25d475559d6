"""Every public call at three sizes, with as many new rows as rows."""

import io
import pickle
from functools import cached_property, partial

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


# The call, what it needs ready, its family, and its peer: a name, its most rows, and builders.
CALLS = [
    ("jackknife+", end_to_end(), "", "gaussian", whole("MAPIE", 100, peers.mapie_cross)),
    *(
        (f"jackknife+, {family}", end_to_end(family=family), "", family, classical(family))
        for family in ("poisson", "binomial", "gamma", "negative_binomial")
    ),
    ("split", end_to_end(method="split"), "", "gaussian", whole("MAPIE or crepes", 10**6, *SPLIT)),
    (
        "cv+",
        end_to_end(method="cv+"),
        "",
        "gaussian",
        whole("MAPIE", 10**4, partial(peers.mapie_cross, folds=10)),
    ),
    (
        "cv+, `Ridge`",
        end_to_end(learner=Ridge()),
        "",
        "gaussian",
        whole("MAPIE", 10**4, partial(peers.mapie_cross, folds=10)),
    ),
    ("cv+, `scale`", end_to_end(scale="~ x0"), "", "gaussian", None),
    (
        "full",
        end_to_end(method="full"),
        "",
        "gaussian",
        whole("online-cp", 10**4, peers.online_full),
    ),
    (
        "split CQR",
        end_to_end(method="split", score="cqr"),
        "",
        "gaussian",
        whole("MAPIE", 10**4, peers.mapie_cqr),
    ),
    ("`conformal` alone", lambda c: c.conformal(), "", "gaussian", None),
    ("`predict`", lambda c: c.fit.predict(c.new), "fit", "gaussian", None),
    ("`predict`, held out", lambda c: c.fit.predict(), "fit", "gaussian", None),
    (
        "`predict`, classical",
        lambda c: c.fit.predict(c.new, classical=True),
        "fit",
        "gaussian",
        None,
    ),
    ("`model`", lambda c: c.fit.model, "fit", "gaussian", None),
    ("`summary`", lambda c: repr(c.fit.summary()), "fit", "gaussian", None),
    ("`evaluate`", lambda c: c.fit.evaluate(c.new), "fit", "gaussian", None),
    ("`evaluate`, Poisson", lambda c: c.counts.evaluate(c.new), "counts", "poisson", None),
    ("`evaluate`, cv+", lambda c: c.cv.evaluate(c.new), "cv", "gaussian", None),
    (
        "`compare`",
        lambda c: cs.compare({"a": c.fit, "b": c.split}, level=LEVEL),
        "fit split",
        "gaussian",
        None,
    ),
    *(
        (f"`{name}`", query("fit", name), "fit", "gaussian", None)
        for name in ("q_minus", "q", "q_plus", "pv", "cdf", "crps")
    ),
    ("`quantile`", query("fit", "quantile", 0.25), "fit", "gaussian", None),
    ("`interval`", query("fit", "interval", LEVEL), "fit", "gaussian", None),
    ("`curve`, 5 values", query("fit", "curve", range(-2, 3)), "fit", "gaussian", None),
    (
        "`pvalue`, split",
        query("split", "pvalue"),
        "split",
        "gaussian",
        crepes(peers.Crepes.pvalues),
    ),
    (
        "`quantile`, split",
        query("split", "quantile", 0.25),
        "split",
        "gaussian",
        crepes(peers.Crepes.quantiles),
    ),
    ("`crps`, split", query("split", "crps"), "split", "gaussian", crepes(peers.Crepes.crps)),
    (
        "`homeostasis`",
        lambda c: c.fit.homeostasis(c.target, level=LEVEL),
        "fit target",
        "gaussian",
        None,
    ),
    ("its `summary`", lambda c: repr(c.diagnosis.summary()), "diagnosis", "gaussian", None),
    (
        "WCP, known ratio",
        lambda c: c.split.under_shift(ratio=tilt).predict(c.new),
        "split",
        "gaussian",
        ("crepes-weighted", *crepes(partial(peers.Crepes.weighted, ratio=tilt))[1:]),
    ),
    (
        "WCP, estimated ratio",
        lambda c: c.split.under_shift(c.target).predict(),
        "split target",
        "gaussian",
        None,
    ),
    (
        "D-WRCP",
        lambda c: c.split.under_shift(c.target, rho=0.01, debias=True).predict(),
        "split target",
        "gaussian",
        None,
    ),
    ("robust `pv`", query("shifted", "pv"), "shifted", "gaussian", None),
    ("shifted `summary`", lambda c: repr(c.estimated.summary()), "estimated", "gaussian", None),
    ("shifted `sensitivity`", lambda c: c.shifted.sensitivity(c.new), "shifted", "gaussian", None),
    (
        "`required_rho`",
        lambda c: c.shifted.required_rho(c.new.eval("y = y + 0.5"), LEVEL),
        "shifted",
        "gaussian",
        None,
    ),
    ("`treatment_effects`", lambda c: c.effects.predict(level=LEVEL), "study", "gaussian", None),
    (
        "its `sensitivity`",
        lambda c: c.effects.sensitivity(level=LEVEL),
        "effects",
        "gaussian",
        None,
    ),
    (
        "its `summary` and `plot`",
        lambda c: (repr(c.effects.summary()), drawn(c.effects.plot())),
        "effects",
        "gaussian",
        None,
    ),
    ("bands `plot`", lambda c: drawn(c.fit.plot()), "fit", "gaussian", None),
    (
        "curve `plot`",
        lambda c: drawn(c.fit.distribution(c.new[:1]).plot()),
        "fit",
        "gaussian",
        None,
    ),
    ("homeostasis `plot`", lambda c: drawn(c.diagnosis.plot()), "diagnosis", "gaussian", None),
    ("weights `plot`", lambda c: drawn(c.estimated.plot()), "estimated", "gaussian", None),
    ("`pickle.dumps`", lambda c: c.stored, "fit", "gaussian", None),
    ("`pickle.loads`", lambda c: pickle.loads(c.stored), "stored", "gaussian", None),
]


def report(only):
    yield header(
        "call", *(f"n = {n:,}" for n in SIZES), "memory at 10,000 and 1,000,000", "speed-up"
    )
    for name, work, needs, family, peer in CALLS:
        if only not in name:
            continue
        times, peaks, gains = [], [], []
        for n in SIZES:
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
        yield row(name, *map(duration, times), ", ".join(peaks), gain)
