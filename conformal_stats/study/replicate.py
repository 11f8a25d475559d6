"""One replicate of a study: a simulated data set, under every model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.core.ranks import miscoverage
from conformal_stats.data.frames import as_frame
from conformal_stats.errors import held_warnings
from conformal_stats.model.source import Source
from conformal_stats.prediction.intervals import warned_bounds
from conformal_stats.study.models import Models


class Measurement(NamedTuple):
    seed: int
    scenario: Any
    model: Any
    coverage: float
    width: float


class Failure(NamedTuple):
    seed: int
    model: Any
    error: str

    @classmethod
    def of(cls, seed: int, model: Any, error: Exception) -> "Failure":
        return cls(seed, model, f"{type(error).__name__}: {error}")


@dataclass
class Record:
    """All that some replicates gave."""

    measurements: list[Measurement] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def extend(self, other: "Record") -> None:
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

    def __call__(self, seed: int) -> Record:
        with held_warnings() as messages:
            record = Record(warnings=messages)
            try:
                data, scenarios = self.sampler(np.random.default_rng(seed))
                scenarios = {name: as_frame(new) for name, new in scenarios.items()}
            except Exception as error:
                record.failures.append(Failure.of(seed, "the sampler", error))
                return record
            for model in self.models.by_name:
                try:
                    record.measurements += self._measure(model, as_frame(data), scenarios, seed)
                except Exception as error:
                    record.failures.append(Failure.of(seed, model, error))
        return record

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
        cases, y = fitted.reader.read_labelled(new, source.read(new))
        alpha = miscoverage(self.level)
        bounds = warned_bounds(fitted, source.forecast(cases), cases, alpha, self.interval)
        return float(bounds.covers(y).mean()), float(bounds.widths.mean())
