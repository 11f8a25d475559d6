"""The variables of fitted and new rows, side by side, for comparing the two."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints, Mask
from conformal_stats.data.columns import read_column, read_labels
from conformal_stats.errors import ConformalError
from conformal_stats.homeostasis.checks import related_to_scores
from conformal_stats.model.fitted import Fitted

# A factor's rarer levels share one column.
_MOST_LEVELS = 20
_MOST_CODES = 100
_SCREENING_ROWS = 20_000

# A table, and the positions of the rows that count.
Sample = tuple[pd.DataFrame, Ints]


@dataclass(frozen=True, eq=False)
class Variables:
    """A column for each number and each level. `owners` index into `names`."""

    names: list[Any]
    labels: list[str]
    values: Floats
    owners: Ints
    numeric: Mask


def encode(fitted: Fitted, names: list[Any], *samples: Sample) -> Variables:
    """Stack the samples' rows. A missing number counts as the mean, a missing label as none."""
    design, call = fitted.design, fitted.call
    coded = {*design.predictors, call.by} - {*design.numeric_predictors, call.exposure}
    columns: list[tuple[int, str, bool, Floats]] = []
    for owner, name in enumerate(names):
        parts = [read_column(frame, name)[rows] for frame, rows in samples]
        is_code = name in coded and len(pd.unique(parts[0])) <= _MOST_CODES
        if not is_code and all(isinstance(part, np.ndarray) for part in parts):
            values = np.concatenate(parts)
            if not (known := np.isfinite(values)).all():
                values[~known] = values[known].mean() if known.any() else 0.0
            columns.append((owner, str(name), True, values))
            continue
        factors = [read_labels(frame, name)[rows] for frame, rows in samples]
        levels = pd.Index([level for part in factors for level in part.categories]).unique()
        codes = np.concatenate(
            [np.append(levels.get_indexer(part.categories), -1)[part.codes] for part in factors]
        )
        counts = np.bincount(codes + 1, minlength=len(levels) + 1)[1:]
        common = np.sort(np.argsort(-counts, kind="stable")[:_MOST_LEVELS])
        columns += [(owner, f"{name} = {levels[code]}", False, codes == code) for code in common]
        if len(levels) > _MOST_LEVELS:
            columns.append((owner, f"{name} = (other)", False, ~np.isin(codes, common)))
    values = np.empty((sum(len(rows) for _, rows in samples), len(columns)), order="F")
    for place, column in enumerate(columns):
        values[:, place] = column[3]
    owners, numeric = (np.array([c[i] for c in columns], kind) for i, kind in ((0, int), (2, bool)))
    return Variables(names, [column[1] for column in columns], values, owners, numeric)


def telling_columns(fitted: Fitted, new: pd.DataFrame, named: Iterable[Any]) -> list[Any]:
    """The `named` variables, and any other shared column that is related to the fit's scores."""
    names = list(dict.fromkeys([*fitted.reader.predictors, *named]))
    method = fitted.calibration
    sample = slice(None, None, len(method.scored) // _SCREENING_ROWS + 1)
    rows = fitted.scored_positions[sample]
    taken = {*names, *fitted.design.response_columns}
    for name in (name for name in fitted.frame.columns if name in new and name not in taken):
        try:
            column = encode(fitted, [name], (fitted.frame, rows))
            read_column(new, name)
        except ConformalError:
            # Notes, lists and the like are no predictors, and the user did not name them.
            continue
        if related_to_scores(column.values, column.numeric, method.scores[sample]):
            names.append(name)
    return names
