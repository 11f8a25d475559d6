"""Atoms from several models: each fold's sorted scores, placed by the model fitted without it."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from conformal_stats.arrays import EVERY_ROW, Floats, Ints, Picks
from conformal_stats.blocks import CELLS, blocks
from conformal_stats.core.atoms.base import Atoms
from conformal_stats.core.atoms.crps import closed
from conformal_stats.core.atoms.fixed import FixedAtoms
from conformal_stats.core.atoms.grouped import GroupedAtoms
from conformal_stats.core.atoms.moving import MovingAtoms
from conformal_stats.core.atoms.pool import Pool, Window
from conformal_stats.core.atoms.search.aiming import aimed_searches
from conformal_stats.core.atoms.search.selection import SortedLists
from conformal_stats.core.families.support import Support
from conformal_stats.core.maps import LocationScale, ScoreMap, side_by_side
from conformal_stats.core.ranks import Side, Sign
from conformal_stats.core.rows import Rows

# Gives the score map of a fold's model at some rows.
Locate = Callable[[int, Rows], ScoreMap]

# The most predictions, over rows and folds, that are held at once.
_HELD_CELLS = 12 * 10**6
_SWAMPING = 1e3
# With fewer atoms than this in each fold, listing a window is quicker than searching it.
_SHORT_LIST = 15


def fold_atoms(
    main: ScoreMap, pool: Pool, folds: Ints, locate: Locate, new: Rows, own: float | Floats = 1.0
) -> Atoms:
    """The atoms at `new` rows. `main` is the map of a model that lies among the folds' own."""

    def make(_: int, rows: Picks) -> Atoms:
        own_part = own[rows] if isinstance(own, np.ndarray) else own
        return FoldAtoms(main[rows], pool, folds, locate, new.take(rows), own_part)

    batch = _HELD_CELLS // max(len(pool.parts(folds)), 1)
    if len(new) <= batch:
        return make(0, EVERY_ROW)
    return GroupedAtoms(np.arange(len(new)) // batch, make, keep=False)


class FoldAtoms(MovingAtoms):
    """The atoms of cv+. `folds` holds the fold of every calibration row."""

    def __init__(
        self,
        main: ScoreMap,
        pool: Pool,
        folds: Ints,
        locate: Locate,
        new: Rows,
        own: float | Floats,
    ) -> None:
        super().__init__(main, pool, own)
        self.parts = pool.parts(folds)
        self._folds = folds
        self._keys = np.array(list(self.parts), dtype=np.intp)
        self._locate = locate
        self._new = new

    @cached_property
    def maps(self) -> ScoreMap:
        """The map of each fold's model, a column each."""
        return side_by_side([self._locate(fold, self._new) for fold in self.parts] or [self.map])

    @property
    def determinants(self) -> tuple[Floats, ...]:  # type: ignore[override]
        return tuple(self.maps.arrays())

    @cached_property
    def reach(self) -> Floats:  # type: ignore[override]
        reach = np.full(len(self.centre), np.inf)
        if not self.map.pieces:
            return reach
        for block in blocks(*self.maps.fit.shape):
            main = self.map[block, None]
            others = self.maps[block]
            change = np.abs(others.response(0.0) - main.response(0.0))
            for piece, other in zip(main.pieces, others.pieces, strict=True):
                np.maximum(change, np.abs(other.unit - piece.unit), out=change)
            least_unit = np.min([piece.unit[:, 0] for piece in main.pieces], axis=0)
            reach[block] = change.max(axis=1) / least_unit
        return reach

    def _by_fold(self) -> list[FixedAtoms]:
        pools = enumerate(self.parts.values())
        return [FixedAtoms(self.maps[:, column], pool) for column, pool in pools]

    def values(self, rows: Ints, picks: Ints, side: Side, sign: Sign) -> Floats:
        columns = self._keys.searchsorted(self._folds[self.pool.positions[picks]])
        is_pairs = rows.ndim == 1
        maps = self.maps[rows, columns] if is_pairs else self.maps.rows(rows[:, 0]).columns(columns)
        return maps.response(self.pool.signed(sign, picks))

    def masses_below(self, rows: Ints, y: Floats, side: Side) -> Floats:
        if self.count < 5 * len(self.parts) and self.map.is_ordered and not self.map.is_discrete:
            return self.count_all(rows, y, side)
        masses = np.zeros(y.shape)
        for part in self._by_fold():
            masses += [part.below(rows, line) for line in y]
        if isinstance(self.maps, LocationScale):
            # A fold's mean can be so far out that rounding hides y in the score that it gets.
            size = np.abs(y[0]) + np.abs(self.centre[rows])
            is_swamped = self._farthest_mean[rows] > _SWAMPING * size
            masses[:, is_swamped] = self.count_all(rows[is_swamped], y[:, is_swamped], side)
        return masses

    @cached_property
    def _farthest_mean(self) -> Floats:
        return np.abs(self.maps.fit).max(axis=1)

    @property
    def has_closed_average(self) -> bool:
        return bool(self.map.pieces)

    def average(self) -> Floats:
        parts = [part for part in self._by_fold() if part.total > 0]
        return np.sum([part.average() * part.total for part in parts], axis=0) / self.total

    def select(self, rows: Ints, window: Window, masses: Floats, side: Side, sign: Sign) -> Floats:
        """Try the quickest search first, and pass on the rows that it leaves open."""
        if self._is_quicker_to_list(len(rows), window):
            return super().select(rows, window, masses, side, sign)
        found = self._agreed_atoms(rows, masses, sign)
        rest = np.flatnonzero(np.isnan(found))
        if len(rest) == 0:
            return found
        pools = self.pool.take(window.picks).parts(self._folds)
        lists = SortedLists(list(pools.values()), sign)
        remaining = masses - window.mass_below
        if self.pool.masses is None and self.map.pieces:
            for search in aimed_searches(lists, int(remaining[0]), len(rest)):
                for block, maps in self._maps_in_blocks(rows[rest], list(pools)):
                    found[rest[block]] = search.atoms(maps)
                rest = np.flatnonzero(np.isnan(found))
                if self._is_quicker_to_list(len(rest), window):
                    found[rest] = super().select(rows[rest], window, masses[rest], side, sign)
                    return found
        for block, maps in self._maps_in_blocks(rows[rest], list(pools)):
            found[rest[block]] = lists.first_past(maps, remaining[rest[block]])
        return found

    def _is_quicker_to_list(self, rows: int, window: Window) -> bool:
        if self.map.is_discrete:
            # Such a map finds a response far more slowly than it counts the scores under one.
            return False
        if self.map.pieces and self.pool.masses is None and rows * len(window.picks) <= CELLS:
            return True
        return len(window.picks) < _SHORT_LIST * len(self.parts)

    def _agreed_atoms(self, rows: Ints, masses: Floats, sign: Sign) -> Floats:
        """An atom lies between the least and the greatest response that the folds give its score.

        Those can agree only where a map is flat, as for counts. Elsewhere it is NaN.
        """
        found = np.full(len(rows), np.nan)
        if not self.map.is_discrete:
            return found
        scores = self.pool.score_past(masses, sign)
        for block, maps in self._maps_in_blocks(rows, list(self.parts)):
            found[block] = self.map[rows[block]].agreed_response(maps, scores[block])
        return found

    def _maps_in_blocks(self, rows: Ints, folds: list[int]) -> Iterator[tuple[slice, ScoreMap]]:
        """Yield slices of `rows`, each with its maps under the models of some folds."""
        for block in blocks(len(rows), len(folds), "Ranking"):
            maps = self.maps.rows(rows[block])
            if len(folds) < len(self.parts):
                maps = maps.columns(self._keys.searchsorted(folds))
            yield block, maps

    def quick_crps(self, y: Floats, support: Support) -> Floats:
        """Among many rows the folds' models hardly differ, and the main one can stand for them."""
        if len(y) * self.count <= closed.EXACT_CELLS or not self.map.pieces:
            return super().quick_crps(y, support)
        to_y, among = FixedAtoms(self.map, self.pool).mean_distances(y, support)
        least_unit = np.min([piece.unit for piece in self.map.pieces], axis=0)
        # The CRPS changes by at most twice the mean distance that the atoms move.
        moved = self.reach * least_unit * self.pool.mean(self.pool.slack)
        return np.where(2 * moved <= closed.TOLERANCE * (to_y - moved), to_y - among / 2, np.nan)
