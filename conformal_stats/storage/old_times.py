"""Future rows of format 2, which counted steps on one clock for all rows, and had no tracks."""

from typing import Any

import numpy as np

from conformal_stats.data.clock import whole_steps
from conformal_stats.storage.packing import State


def with_tracks(cases: State, calibration: Any) -> State:
    """Give rows their track and step. `calibration` is the fit's, as it has been learned again."""
    if "times" not in cases["roles"]:
        return cases
    cells = calibration.cells
    times = np.unique(cells.times)
    positions = times[-1] + cases["roles"]["times"] - whole_steps(np.diff(times)).sum()
    # A unit is known by the columns that never change within one.
    x = cells.rows.x
    last = cells.last_of(cells.rows.roles["tracks"])
    is_label = (x == x[cells.starts[last]]).all(axis=0)
    last_cells = {x[cells.starts[cell], is_label].tobytes(): cell for cell in np.unique(last)}
    labels = cases["rows"]["x"][:, is_label]
    ends = np.array([last_cells.get(label.tobytes(), last[0]) for label in labels], dtype=np.intp)
    roles = {
        "times": positions,
        "steps": cells.steps[ends] + whole_steps(positions - cells.times[ends]),
        "tracks": cells.tracks[ends],
    }
    return cases | {"roles": cases["roles"] | roles}
