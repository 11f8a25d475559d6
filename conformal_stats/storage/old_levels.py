"""Rows of format 2, whose design ended with a dummy for each level of each `(1 | g)`."""

from typing import Any

import numpy as np

from conformal_stats.storage.packing import State


def with_level_codes(cases: State, design: Any) -> State:
    """Turn the dummies into codes. `design` is the fit's, as it has been learned again."""
    if not design.groupings:
        return cases
    x = cases["rows"]["x"]
    ends = np.cumsum([len(design.names), *(len(each.cells) for each in design.groupings)])
    fixed, *dummies, _ = np.hsplit(x, ends)
    levels = np.transpose([np.where(each.any(axis=1), each.argmax(axis=1), -1) for each in dummies])
    roles = cases["roles"] | {"levels": levels, "slopes": np.ones(levels.shape)}
    return cases | {"rows": cases["rows"] | {"x": fixed}, "roles": roles}
