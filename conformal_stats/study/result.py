"""Simulation studies of coverage."""

import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.blocks import progress
from conformal_stats.core.families.family import FAMILIES
from conformal_stats.core.ranks import INTERVALS, miscoverage
from conformal_stats.data.frames import as_frame
from conformal_stats.display.diagnostics import draw_study
from conformal_stats.display.summary import Summary, Table, number, percent
from conformal_stats.errors import ConformalError, check_choice, held_warnings, public, warn
from conformal_stats.formula import caller_scope
from conformal_stats.model.call import Call, check_jobs, resolve_seed
from conformal_stats.model.fitted import carry_out
from conformal_stats.model.source import source_of
from conformal_stats.prediction.intervals import warned_bounds
from conformal_stats.prediction.predictor import Predictor
from conformal_stats.regression.fit import ConformalFit
from conformal_stats.storage import Stored
from conformal_stats.storage.packing import pack_frame, unpack_frame
from conformal_stats.workers import in_parallel

_RESULTS = ["seed", "scenario", "model", "coverage", "width"]
_FAILURES = ["seed", "model", "error"]


@public
def coverage_study(
    sampler: Callable[[np.random.Generator], Any],
    models: Mapping[Any, Any],
    *,
    reps: int = 500,
    level: float = 0.95,
    interval: str | None = None,
    seed: int | np.random.Generator | None = None,
    n_jobs: int = 1,
    response: Hashable = "y",
) -> "CoverageStudy":
    """Measure the coverage and width of several models over simulated data sets.

    Parameters
    ----------
    sampler : callable
        ``sampler(rng)`` returns ``(data, {scenario: new_data})``, with responses in both.
        `conformal_stats.designs` has some.
    models : dict
        Maps each name to a formula, to a dict of `conformal` arguments, or to a function
        ``(data, new_predictors, rng)`` that returns a fit or a shifted fit.
    reps : int, default 500
    level : float, default 0.95
    interval : str, optional
        As in `ConformalFit.predict`.
    seed : int or Generator, optional
    n_jobs : int, default 1
        Workers, through joblib and whichever backend is active. The numbers do not depend on it.
    response : str, default "y"
        The column that is withheld from `new_predictors`. If the returned fit has another
        response, the function is called again with that one withheld.

    Returns
    -------
    CoverageStudy

    Examples
    --------
    >>> study = cs.coverage_study(cs.designs.linear, {"no w": "y ~ z"}, reps=20, seed=1)
    >>> study.table.round(2)
      scenario model  coverage    se  width
    0      iid  no w      0.95  0.01   6.32
    1  shifted  no w      0.75  0.01   6.32
    """
    miscoverage(level)
    check_jobs(n_jobs)
    if interval is not None:
        check_choice("interval", interval, INTERVALS)
    if not isinstance(reps, Integral) or reps < 1:
        raise ConformalError(f"reps={reps!r} is not valid. Give a whole number from 1 up.")
    if not callable(sampler) or not isinstance(models, Mapping) or not models:
        raise ConformalError(
            '`sampler` must be a function, and `models` a dict such as {"a": "y ~ x"}.'
        )
    seed, models = resolve_seed(seed), {name: _settled(name, m) for name, m in models.items()}
    replicate = _Replicate(sampler, models, _names_used(models), level, interval, response)
    seeds = np.random.SeedSequence(seed).generate_state(reps, np.uint64) >> np.uint64(1)
    runs = in_parallel(replicate, [(int(seed),) for seed in seeds], n_jobs)
    results, failures, messages = [], [], {}
    for lines, errors, cautions in progress(runs, reps, "Replicates"):
        results += lines
        failures += errors
        messages.update(dict.fromkeys(cautions))
    if failures:
        first, model, error = failures[0]
        report = (
            f"{len({failure[0] for failure in failures}):,} of {reps:,} replicates failed. The "
            f"first, for {model} on sampler(np.random.default_rng({first})), gave {error}"
        )
        if not results:
            raise ConformalError(report)
        warn(f"{report} Failures are left out of the table, and listed in `failures`.")
    if messages:
        warn(f"Some replicates gave warnings. The first: {next(iter(messages))}")
    tables = pd.DataFrame(results, columns=_RESULTS), pd.DataFrame(failures, columns=_FAILURES)
    return CoverageStudy(*tables, {"reps": int(reps), "level": float(level), "seed": seed})


def _settled(name: Any, model: Any) -> Any:
    arguments = {"formula": model} if isinstance(model, str) else model
    if isinstance(arguments, Mapping) and "formula" in arguments:
        return Call(formula="", family=FAMILIES["gaussian"]).updated(dict(arguments))
    if callable(model):
        return model
    raise ConformalError(
        f'The model {name!r} must be a formula, a dict of arguments with "formula", or a function.'
    )


def _names_used(models: Mapping[Any, Any]) -> dict[str, Any]:
    """The caller's objects that the formulas may name, since workers cannot see the caller."""
    given = (model for model in models.values() if not callable(model))
    text = " ".join(f"{model.formula} {model.scale} {model.by}" for model in given)
    scope = caller_scope()
    return {name: scope[name] for name in re.findall(r"\w+", text) if name in scope}


def _stream(seed: int) -> np.random.Generator:
    """Random numbers for a model, apart from those that made the data."""
    return np.random.default_rng([seed, 1])


# Dask hashes the function that it is given.
@dataclass(frozen=True, eq=False)
class _Replicate:
    """One data set under every model. All models draw from equal streams, so share a split."""

    sampler: Callable[[np.random.Generator], Any]
    models: Mapping[Any, Any]
    scope: dict[str, Any]
    level: float
    interval: str | None
    response: Hashable

    def __call__(self, seed: int) -> tuple[list[tuple], list[tuple], list[str]]:
        lines: list[tuple] = []
        failures = []
        with held_warnings() as messages:
            try:
                data, scenarios = self.sampler(np.random.default_rng(seed))
                scenarios = {name: as_frame(new) for name, new in scenarios.items()}
            except Exception as error:
                return [], [(seed, "the sampler", f"{type(error).__name__}: {error}")], messages
            for name, model in self.models.items():
                try:
                    fits = self._fit(model, as_frame(data), scenarios, seed)
                    lines += [(seed, s, name, *self._measure(fits[s], scenarios[s])) for s in fits]
                except Exception as error:
                    failures.append((seed, name, f"{type(error).__name__}: {error}"))
        return lines, failures, messages

    def _fit(
        self, model: Any, data: pd.DataFrame, scenarios: dict[Any, pd.DataFrame], seed: int
    ) -> dict[Any, Predictor]:
        def call(new: pd.DataFrame, hidden: list[Any]) -> Predictor:
            predictors = new.drop(columns=hidden, errors="ignore")
            fit = model(data.copy(), predictors, _stream(seed))
            if not isinstance(fit, Predictor):
                raise ConformalError(f"The model returned a {type(fit).__name__}, and not a fit.")
            responses = list(source_of(fit).fitted.design.response_columns)
            return fit if responses == hidden else call(new, responses)

        if callable(model):
            return {name: call(new, [self.response]) for name, new in scenarios.items()}
        seeded = model if model.seed is not None else replace(model, seed=_stream(seed))
        return dict.fromkeys(scenarios, ConformalFit(carry_out(seeded, data, self.scope)))

    def _measure(self, fit: Predictor, new: pd.DataFrame) -> tuple[float, float]:
        reader = source_of(fit).fitted.reader
        cases, y = reader.read_labelled(new, source_of(fit).read(new))
        alpha = miscoverage(self.level)
        bounds = warned_bounds(reader, source_of(fit).forecast(cases), cases, alpha, self.interval)
        width = bounds.widths.mean()
        return float(bounds.covers(y).mean()), float(width)


class CoverageStudy(Stored, kind="study"):
    """The outcome of `coverage_study`.

    Examples
    --------
    >>> cs.coverage_study(cs.designs.linear, {"no w": "y ~ z"}, reps=5, seed=1)
    <CoverageStudy: 5 replicates at level 95%, seed 1>
    """

    def __init__(
        self, results: pd.DataFrame, failures: pd.DataFrame, facts: dict[str, Any]
    ) -> None:
        self._results, self._failures, self._facts = results, failures, facts

    def __repr__(self) -> str:
        return f"<CoverageStudy: {self._description}>"

    @property
    def _description(self) -> str:
        facts = self._facts
        return (
            f"{facts['reps']:,} replicates at level {percent(facts['level'])}, seed {facts['seed']}"
        )

    @property
    def replicates(self) -> pd.DataFrame:
        """The `coverage` and mean `width` for each `seed`, `scenario` and `model`."""
        return self._results.copy()

    @property
    def failures(self) -> pd.DataFrame:
        """The `seed`, `model` and `error` of each replicate that failed."""
        return self._failures.copy()

    @property
    def table(self) -> pd.DataFrame:
        """By `scenario` and `model`: `coverage`, its standard error `se`, and the mean `width`."""
        groups = self._results.groupby(["scenario", "model"], sort=False)
        table = groups.agg(
            coverage=("coverage", "mean"),
            se=("coverage", "sem"),
            width=("width", lambda values: values.to_numpy().mean()),
        ).reset_index()
        order = np.argsort(pd.factorize(table["scenario"])[0], kind="stable")
        return table.take(order).reset_index(drop=True)

    def summary(self) -> Summary:
        """Lay the study out as papers do, with a line per scenario and a column per model.

        Returns
        -------
        Summary
            With the table `coverage`.

        Examples
        --------
        >>> study = cs.coverage_study(cs.designs.linear, {"no w": "y ~ z"}, reps=20, seed=1)
        >>> study.summary().coverage
                          no w
        iid      0.951 (6.317)
        shifted  0.751 (6.316)
        """
        table, cells = self.table, {}  # type: ignore[var-annotated]
        for line in table.itertuples():
            cell = f"{line.coverage:.3f} ({number(line.width)})"
            cells.setdefault(line.scenario, {})[line.model] = cell
        wide = pd.DataFrame.from_dict(cells, "index").fillna("failed")
        facts = {"Study": self._description, "Largest se": number(table["se"].max(), 2)}
        failed = Table("failures", "Failed, and left out", self._failures.set_index("seed"))
        return Summary(
            "Coverage study",
            [
                facts,
                Table("coverage", "Coverage (mean width or size)", wide),
                failed if len(self._failures) else "",
            ],
        )

    def plot(self, ax: Any = None) -> Any:
        """Draw coverage beside width, for each model and scenario.

        Parameters
        ----------
        ax : pair of Axes, optional

        Returns
        -------
        array of two Axes

        Examples
        --------
        >>> len(cs.coverage_study(cs.designs.linear, {"no w": "y ~ z"}, reps=5, seed=1).plot())
        2
        """
        return draw_study(self.table, self._facts["level"], ax)

    def _state(self) -> dict[str, Any]:
        frames = {"results": pack_frame(self._results), "failures": pack_frame(self._failures)}
        return frames | {"facts": self._facts}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> "CoverageStudy":
        return cls(unpack_frame(state["results"]), unpack_frame(state["failures"]), state["facts"])
