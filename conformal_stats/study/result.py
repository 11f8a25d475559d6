"""A simulation study of coverage: the call that runs it, and its result."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.blocks import progress
from conformal_stats.core.ranks import INTERVALS, miscoverage
from conformal_stats.display.comparisons import draw_study
from conformal_stats.display.numbers import number, percent
from conformal_stats.display.summary import Block, Summary, Table
from conformal_stats.errors import ConformalError, check_choice, check_count, public, warn
from conformal_stats.reading.call import check_jobs, resolve_seed
from conformal_stats.storage import Stored
from conformal_stats.storage.packing import pack_frame, unpack_frame
from conformal_stats.study.models import Models
from conformal_stats.study.replicate import Failure, Measurement, Replicate, Results
from conformal_stats.workers import in_parallel


class Settings(NamedTuple):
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
    settings = Settings(reps=int(reps), level=float(level), seed=resolve_seed(seed))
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

    def __init__(self, results: pd.DataFrame, failures: pd.DataFrame, settings: Settings) -> None:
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
        return cls(results, failures, Settings(**state["facts"]))
