"""The variables of fitted and new rows, side by side, for comparing the two."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Mask, thinned
from conformal_stats.core.screening import related_to_scores
from conformal_stats.data.columns import read_column, read_labels
from conformal_stats.errors import ConformalError
from conformal_stats.fitting.fitted import Fitted
from conformal_stats.reading.reader import Reader

# A factor's rarer levels share one column.
_MOST_LEVELS = 20
# Numbers that the fit reads as labels count as labels here too, up to this many.
_MOST_CODES = 100
_SCREENING_ROWS = 20_000

# A table, and the positions of the rows that count.
TableRows = tuple[pd.DataFrame, Ints]


@dataclass(frozen=True, eq=False)
class Variables:
    """A column of `values` for each number and each level. `owners` index into `names`."""

    names: list[Any]
    labels: list[str]
    values: Floats
    owners: Ints
    numeric: Mask


class _Column(NamedTuple):
    label: str
    values: Floats
    is_numeric: bool


def encode(reader: Reader, names: list[Any], *samples: TableRows) -> Variables:
    """Stack the samples' rows. A missing number counts as the mean, a missing label as none."""
    read_as_labels = set(reader.predictors) - reader.numeric_predictors
    columns: list[_Column] = []
    owners: list[int] = []
    for owner, name in enumerate(names):
        parts = [read_column(frame, name)[rows] for frame, rows in samples]
        is_code = name in read_as_labels and len(pd.unique(parts[0])) <= _MOST_CODES
        if is_code or not all(isinstance(part, np.ndarray) for part in parts):
            own = list(_level_columns(name, samples))
        else:
            own = [_number_column(name, np.concatenate(parts))]
        columns += own
        owners += [owner] * len(own)
    values = np.empty((sum(len(rows) for _, rows in samples), len(columns)), order="F")
    for place, column in enumerate(columns):
        values[:, place] = column.values
    return Variables(
        names=names,
        labels=[column.label for column in columns],
        values=values,
        owners=np.array(owners, dtype=int),
        numeric=np.array([column.is_numeric for column in columns], dtype=bool),
    )


def _number_column(name: Any, values: Floats) -> _Column:
    known = np.isfinite(values)
    if not known.all():
        values[~known] = values[known].mean() if known.any() else 0.0
    return _Column(str(name), values, is_numeric=True)


def _level_columns(name: Any, samples: Iterable[TableRows]) -> Iterator[_Column]:
    factors = [read_labels(frame, name)[rows] for frame, rows in samples]
    levels = pd.Index([level for part in factors for level in part.categories]).unique()
    codes = np.concatenate(
        [np.append(levels.get_indexer(part.categories), -1)[part.codes] for part in factors]
    )
    counts = np.bincount(codes[codes >= 0], minlength=len(levels))
    common = np.sort(np.argsort(-counts, kind="stable")[:_MOST_LEVELS])
    for code in common:
        yield _Column(f"{name} = {levels[code]}", codes == code, is_numeric=False)
    if len(levels) > _MOST_LEVELS:
        yield _Column(f"{name} = (other)", ~np.isin(codes, common), is_numeric=False)


def telling_columns(fitted: Fitted, new: pd.DataFrame, named: Iterable[Any]) -> list[Any]:
    """The fit's and the `named` variables, and any other shared one related to the scores."""
    names = list(dict.fromkeys([*fitted.reader.predictors, *named]))
    scores = fitted.calibration.scores
    sample = thinned(len(scores), _SCREENING_ROWS)
    rows = fitted.scored_positions[sample]
    taken = {*names, *fitted.reader.columns}
    for name in fitted.frame.columns:
        if name not in new or name in taken:
            continue
        try:
            column = encode(fitted.reader, [name], (fitted.frame, rows))
            read_column(new, name)
        except ConformalError:
            # Notes, lists and the like are no predictors, and the user did not name them.
            continue
        if related_to_scores(column.values, column.numeric, scores[sample]):
            names.append(name)
    return names
