"""One replicate of a study: a simulated data set, under every model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.core.ranks import miscoverage
from conformal_stats.data.frames import as_frame
from conformal_stats.errors import ConformalError, held_warnings
from conformal_stats.fitting.source import Source
from conformal_stats.prediction.intervals import warned_bounds
from conformal_stats.study.models import Models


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
        data, scenarios = self.sampler(np.random.default_rng(seed))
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
