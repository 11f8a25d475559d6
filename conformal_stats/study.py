"""A simulation study of coverage: its models, its replicates and its result."""

import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.blocks import in_parallel, progress
from conformal_stats.core.families.family import FAMILIES
from conformal_stats.core.ranks import INTERVALS, miscoverage
from conformal_stats.data.frames import as_frame
from conformal_stats.display.fits import draw_study
from conformal_stats.display.summary import Block, Summary, Table, number, percent
from conformal_stats.errors import (
    ConformalError,
    check_choice,
    check_count,
    held_warnings,
    public,
    warn,
)
from conformal_stats.fitting.fitted import fit_call
from conformal_stats.fitting.source import Source, source_of
from conformal_stats.formula import caller_scope
from conformal_stats.prediction.intervals import warned_bounds
from conformal_stats.prediction.predicting import CanPredict
from conformal_stats.reading.call import Call, check_jobs, resolve_seed
from conformal_stats.storage import Stored
from conformal_stats.storage.packing import (
    pack_constants,
    pack_frame,
    unpack_constants,
    unpack_frame,
)

# --------------------------------------------------------------------------------------------------
# The models of a study, in the forms that users give them, and how each is fitted.


class Models:
    """Calls and functions by name. A function is not shown the new rows' `response`."""

    def __init__(self, models: Mapping[Any, Any], response: Hashable) -> None:
        self.by_name = {name: _as_call_or_function(name, model) for name, model in models.items()}
        self.response = response
        # Packed, since not every backend can send a module to its workers.
        self.constants = pack_constants(self._callers_objects())

    def _callers_objects(self) -> dict[str, Any]:
        """The caller's objects that the formulas may name, since workers cannot see the caller."""
        calls = [model for model in self.by_name.values() if isinstance(model, Call)]
        text = " ".join(f"{call.formula} {call.scale} {call.by}" for call in calls)
        scope = caller_scope()
        return {name: scope[name] for name in re.findall(r"\w+", text) if name in scope}

    def fit(
        self, name: Any, data: pd.DataFrame, scenarios: dict[Any, pd.DataFrame], seed: int
    ) -> dict[Any, Source]:
        """Fit one model to a replicate's data, for each of its scenarios."""
        model = self.by_name[name]
        if not isinstance(model, Call):
            return {
                scenario: _call_function(model, data, new, [self.response], seed)
                for scenario, new in scenarios.items()
            }
        if model.seed is None:
            model = replace(model, seed=_stream(seed))
        fitted = fit_call(model, data, unpack_constants(self.constants))
        return dict.fromkeys(scenarios, Source(fitted))


def _as_call_or_function(name: Any, model: Any) -> Call | Callable[..., Any]:
    arguments = {"formula": model} if isinstance(model, str) else model
    if isinstance(arguments, Mapping) and "formula" in arguments:
        if "data" in arguments:
            raise ConformalError(f"The model {name!r} has `data`, which only the sampler gives.")
        defaults = Call(formula="", family=FAMILIES["gaussian"])
        return defaults.updated(dict(arguments))
    if callable(model):
        return model
    raise ConformalError(
        f'The model {name!r} must be a formula, a dict of arguments with "formula", or a function.'
    )


def _call_function(
    function: Callable[..., Any], data: pd.DataFrame, new: pd.DataFrame, hidden: list, seed: int
) -> Source:
    """Call a user's function, and once more if its fit's response was not the `hidden` one."""
    predictors = new.drop(columns=hidden, errors="ignore")
    fit = function(data.copy(), predictors, _stream(seed))
    if not isinstance(fit, CanPredict):
        raise ConformalError(f"The model returned a {type(fit).__name__}, and not a fit.")
    source = source_of(fit)
    responses = list(source.fitted.design.response_columns)
    if responses != hidden:
        return _call_function(function, data, new, responses, seed)
    return source


def _stream(seed: int) -> np.random.Generator:
    """Random numbers apart from the data's. All models get the same, and so share a split."""
    return np.random.default_rng([seed, 1])


# --------------------------------------------------------------------------------------------------
# One replicate of a study: a simulated data set, under every model.


class Measurement(NamedTuple):
    """The coverage and mean width of one model in one scenario of a replicate."""

    seed: int
    scenario: Any
    model: Any
    coverage: float
    width: float


class Failure(NamedTuple):
    """The error that a model, or the sampler, gave in a replicate."""

    seed: int
    model: Any
    error: str

    @classmethod
    def of(cls, seed: int, model: Any, error: Exception) -> "Failure":
        return cls(seed, model, f"{type(error).__name__}: {error}")


@dataclass
class Results:
    """All that some replicates gave."""

    measurements: list[Measurement] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def extend(self, other: "Results") -> None:
        self.measurements += other.measurements
        self.failures += other.failures
        self.warnings += other.warnings


# Dask hashes the function that it is given.
@dataclass(frozen=True, eq=False)
class Replicate:
    """The job that a worker runs for each seed. It records errors, and never raises them."""

    sampler: Callable[[np.random.Generator], Any]
    models: Models
    level: float
    interval: str | None

    def __call__(self, seed: int) -> Results:
        with held_warnings() as messages:
            results = Results(warnings=messages)
            try:
                data, scenarios = self._draw(seed)
            except Exception as error:
                results.failures.append(Failure.of(seed, "the sampler", error))
                return results
            for model in self.models.by_name:
                try:
                    results.measurements += self._measure(model, data, scenarios, seed)
                except Exception as error:
                    results.failures.append(Failure.of(seed, model, error))
        return results

    def _draw(self, seed: int) -> tuple[pd.DataFrame, dict[Any, pd.DataFrame]]:
        drawn = self.sampler(np.random.default_rng(seed))
        is_pair = isinstance(drawn, tuple | list) and len(drawn) == 2
        data, scenarios = drawn if is_pair else (drawn, None)
        if not isinstance(scenarios, Mapping) or not scenarios:
            raise ConformalError(
                "`sampler` must name each table of new rows, as in return data, {'iid': new}."
            )
        return as_frame(data), {name: as_frame(new) for name, new in scenarios.items()}

    def _measure(
        self, model: Any, data: pd.DataFrame, scenarios: dict[Any, pd.DataFrame], seed: int
    ) -> list[Measurement]:
        measurements = []
        for scenario, source in self.models.fit(model, data, scenarios, seed).items():
            coverage, width = self._coverage_and_width(source, scenarios[scenario])
            measurements.append(Measurement(seed, scenario, model, coverage, width))
        return measurements

    def _coverage_and_width(self, source: Source, new: pd.DataFrame) -> tuple[float, float]:
        fitted = source.fitted
        new = fitted.written_out(new)
        cases, y = fitted.reader.read_labelled(new, source.read(new), new_labels=True)
        alpha = miscoverage(self.level)
        distribution = source.distribution(cases)
        observed = distribution.observed(cases.rows, y)
        bounds = observed.judged(warned_bounds(fitted, distribution, cases, alpha, self.interval))
        weights = None if observed.weights is None else np.nan_to_num(observed.weights, nan=1.0)
        coverage = np.average(bounds.covers(observed.y), weights=weights)
        return float(coverage), float(np.average(bounds.widths, weights=weights))


# --------------------------------------------------------------------------------------------------
# A simulation study of coverage: the call that runs it, and its result.


class StudySettings(NamedTuple):
    reps: int
    level: float
    seed: int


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
    check_count("reps", reps)
    if not callable(sampler) or not isinstance(models, Mapping) or not models:
        raise ConformalError(
            '`sampler` must be a function, and `models` a dict such as {"a": "y ~ x"}.'
        )
    settings = StudySettings(reps=int(reps), level=float(level), seed=resolve_seed(seed))
    replicate = Replicate(sampler, Models(models, response), level, interval)
    # Seeds of 63 bits fit in a table's integer column.
    seeds = np.random.SeedSequence(settings.seed).generate_state(reps, np.uint64) >> np.uint64(1)
    runs = in_parallel(replicate, [(int(each),) for each in seeds], n_jobs)
    results = Results()
    for run in progress(runs, settings.reps, "Replicates"):
        results.extend(run)
    _report_trouble(results, settings.reps)
    measurements = pd.DataFrame(results.measurements, columns=Measurement._fields)
    failures = pd.DataFrame(results.failures, columns=Failure._fields)
    return CoverageStudy(measurements, failures, settings)


def _report_trouble(results: Results, reps: int) -> None:
    if results.failures:
        first = results.failures[0]
        failed_seeds = {failure.seed for failure in results.failures}
        report = (
            f"{len(failed_seeds):,} of {reps:,} replicates failed. The first, for {first.model} "
            f"on sampler(np.random.default_rng({first.seed})), gave {first.error}"
        )
        if not results.measurements:
            raise ConformalError(report)
        warn(f"{report} Failures are left out of the table, and listed in `failures`.")
    if results.warnings:
        warn(f"Some replicates gave warnings. The first: {results.warnings[0]}")


class CoverageStudy(Stored, kind="study"):
    """The outcome of `coverage_study`.

    Examples
    --------
    >>> cs.coverage_study(cs.designs.linear, {"no w": "y ~ z"}, reps=5, seed=1)
    <CoverageStudy: 5 replicates at level 95%, seed 1>
    """

    def __init__(
        self, results: pd.DataFrame, failures: pd.DataFrame, settings: StudySettings
    ) -> None:
        self._results = results
        self._failures = failures
        self._settings = settings

    def __repr__(self) -> str:
        return f"<CoverageStudy: {self._description}>"

    @property
    def _description(self) -> str:
        settings = self._settings
        level = percent(settings.level)
        replicates = "1 replicate" if settings.reps == 1 else f"{settings.reps:,} replicates"
        return f"{replicates} at level {level}, seed {settings.seed}"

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
            # pandas' own mean turns infinite widths into NaN.
            width=("width", lambda values: values.to_numpy().mean()),
        ).reset_index()
        scenarios, _ = pd.factorize(table["scenario"])
        order = np.argsort(scenarios, kind="stable")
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
        table = self.table
        cells: dict[Any, dict[Any, str]] = {}
        for line in table.itertuples():
            cell = f"{line.coverage:.3f} ({number(line.width)})"
            cells.setdefault(line.scenario, {})[line.model] = cell
        wide = pd.DataFrame.from_dict(cells, "index").fillna("failed")
        facts = {"Study": self._description, "Largest se": number(table["se"].max(), 2)}
        blocks: list[Block] = [facts, Table("coverage", "Coverage (mean width or size)", wide)]
        if len(self._failures):
            failures = self._failures.set_index("seed")
            blocks.append(Table("failures", "Failed, and left out", failures))
        return Summary("Coverage study", blocks)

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
        return draw_study(self.table, self._settings.level, ax)

    def _state(self) -> dict[str, Any]:
        return {
            "results": pack_frame(self._results),
            "failures": pack_frame(self._failures),
            "facts": self._settings._asdict(),
        }

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> "CoverageStudy":
        results = unpack_frame(state["results"])
        failures = unpack_frame(state["failures"])
        return cls(results, failures, StudySettings(**state["facts"]))
