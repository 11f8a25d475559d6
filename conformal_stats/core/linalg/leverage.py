"""Groups of rows that are left out together, and what each takes from the information matrix."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from conformal_stats.arrays import Floats, Ints, Picks
from conformal_stats.blocks import blocks, members

# Closer to 1 than this, a leverage has lost too many digits to divide by its complement.
NEAR_ONE = 1e-4


class Groups:
    """Rows in groups, by their `numbers`. Without numbers, each row is a group.

    `codes` numbers the groups afresh, from 0 and in the same order.
    """

    def __init__(self, numbers: Ints | None, rows: int) -> None:
        self.are_rows = numbers is None
        if numbers is None:
            self.codes = self._order = self._starts = np.arange(rows)
            self.sizes = np.ones(rows, np.intp)
        else:
            parts = [inside for _, inside in members(numbers)]
            self.sizes = np.array([len(inside) for inside in parts])
            self._order = np.concatenate(parts)
            self._starts = np.cumsum(self.sizes) - self.sizes
            self.codes = np.empty(rows, np.intp)
            self.codes[self._order] = np.repeat(np.arange(len(parts)), self.sizes)

    def __len__(self) -> int:
        return len(self.sizes)

    def rows_of(self, group: int) -> Ints:
        start = self._starts[group]
        return self._order[start : start + self.sizes[group]]

    def batches(self, chosen: Ints, columns: int, width: int = 0) -> Iterator[tuple[Ints, Ints]]:
        """Yield groups of equal size, and their rows as a matrix with one line per group.

        A batch fits the cache, if each row takes `columns` cells and each group `width` more.
        """
        for size, positions in members(self.sizes[chosen]):
            for block in blocks(len(positions), size * columns + width, "Leaving out rows"):
                groups = chosen[positions[block]]
                yield groups, self._order[self._starts[groups, None] + np.arange(size)]


def along(z: Floats, vectors: Floats) -> Floats:
    """For each group, the products of its rows of z with its own vector."""
    return np.einsum("grc,gc->gr", z, vectors)


def summed(z: Floats, weights: Floats) -> Floats:
    """For each group, the weighted sum of its rows of z."""
    return np.einsum("grc,gr->gc", z, weights)


@dataclass(frozen=True, eq=False)
class Downdate:
    """For each group of a batch, the inverse of I − Σ weight · z zᵀ over its rows.

    That inverse is I + Σ gain · d dᵀ, over the group's `directions` d. Its `leverages` are the
    eigenvalues of its block of the hat matrix, in rising order. Each 1 among them is a rank lost.
    """

    leverages: Floats
    directions: Floats
    gains: Floats

    @classmethod
    def of(cls, z: Floats, weights: Floats, ranks_lost: Ints | None = None) -> "Downdate":
        """`z` is groups by rows by columns. The directions of `ranks_lost` are left as they are."""
        _, size, columns = z.shape
        if size == 1:
            directions = z
            leverages = weights * np.einsum("grc,grc->gr", z, z)
            scales = weights
        else:
            rooted = z * np.sqrt(weights)[:, :, None]
            # Solve in the smaller of the two dimensions.
            if size <= columns:
                leverages, vectors = np.linalg.eigh(rooted @ rooted.swapaxes(1, 2))
                directions = vectors.swapaxes(1, 2) @ rooted
                scales = np.ones_like(leverages)
            else:
                leverages, vectors = np.linalg.eigh(rooted.swapaxes(1, 2) @ rooted)
                directions = vectors.swapaxes(1, 2)
                scales = leverages
        if ranks_lost is not None and ranks_lost.any():
            is_lost = np.arange(leverages.shape[1])[::-1] < ranks_lost[:, None]
            leverages = np.where(is_lost, 0.0, leverages)
            scales = np.where(is_lost, 0.0, scales)
        return cls(leverages, directions, scales / np.maximum(1 - leverages, 1e-16))

    def solve(self, vectors: Floats) -> Floats:
        return vectors + summed(self.directions, self.gains * along(self.directions, vectors))

    @property
    def magnification(self) -> Floats:
        """The most by which `solve` lengthens a vector."""
        return 1 / np.maximum(1 - self.leverages.max(axis=1, initial=0), 1e-16)

    def take(self, picks: Picks) -> "Downdate":
        return Downdate(self.leverages[picks], self.directions[picks], self.gains[picks])
