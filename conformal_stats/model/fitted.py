"""A call carried out on its data: the core that every result looks into."""

import re
from collections import ChainMap
from collections.abc import Mapping
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from conformal_stats.arrays import Floats, Ints
from conformal_stats.core.forecast import Forecast
from conformal_stats.core.learners.basis import find_basis
from conformal_stats.core.learners.inference import Inference, infer
from conformal_stats.core.learners.linear import LinearFit
from conformal_stats.core.methods.base import calibrate
from conformal_stats.core.rows import Rows
from conformal_stats.core.rules.cqr import QuantileBand, QuantileEnds
from conformal_stats.core.scores.model import Plan
from conformal_stats.data.values import function_values
from conformal_stats.errors import ConformalError, listing, warn
from conformal_stats.formula import caller_scope, means_all_columns
from conformal_stats.model import partition as parts
from conformal_stats.model.call import Call
from conformal_stats.model.reader import Cases, Reader
from conformal_stats.model.repeats import repeats
from conformal_stats.model.saving import call_from_state, call_state


class Fitted:
    """`data` is the fit's own copy. `stored` is the state of a fit that is being loaded."""

    def __init__(
        self,
        call: Call,
        data: pd.DataFrame,
        scope: Mapping[str, Any],
        stored: Mapping[str, Any] | None = None,
        lost: tuple[Any, ...] = (),
    ) -> None:
        self.call, self.data, self.family = call, data, call.family
        self.method, self.score = call.chosen_method, call.chosen_score
        # The columns of the user's data that a pickle left out.
        self.lost = lost
        self.formula = stored["shown"] if stored else call.formula
        separate = isinstance(call.calibration, pd.DataFrame)
        self.frame = parts.stack(data, call.calibration) if separate else data
        self.reader, self.cases, y = Reader.learn(call, self.frame, scope)
        self.design = self.reader.design
        if separate and not stored:
            self._check_separate(y)
        if len(y) < 2:
            raise ConformalError("Only one row is complete, and a fit needs at least two.")
        trained = stored["trained"] if stored else {}
        plan = Plan(call.family, self.score, call.learner, call.seed or 0, call.n_jobs, trained)
        partition = stored["partition"] if stored else self._draw_partition()
        self.calibration = calibrate(self.method, plan, self.cases.rows, y, partition)
        self._bands: dict[Fraction, QuantileBand] = {}
        self._warn_of_trouble()

    def _check_separate(self, y: Floats) -> None:
        for name in self.reader.columns:
            if name not in self.call.calibration.columns:
                raise ConformalError(f"`calibration` has no column {name!r}, which the fit uses.")
        old, new = map(self.cases.take, np.split(np.arange(len(self.frame)), [len(self.data)]))
        if len(old.rows) and repeats(new, y[len(old.rows) :], old, y[: len(old.rows)]):
            raise ConformalError(
                "`calibration` repeats rows of `data`, whose scores would be too small to cover. "
                "Leave them out of `data`, or mark them: calibration=data.index.isin(labels)."
            )

    def _draw_partition(self) -> Ints | None:
        call, complete = self.call, self.cases.complete
        if self.method == "split":
            return parts.draw_split(call.calibration, complete, call.seed)
        return parts.draw_folds(call.folds, complete, call.seed) if self.method == "cv+" else None

    def _warn_of_trouble(self) -> None:
        learner = self.calibration.model.learner
        if not isinstance(learner, LinearFit):
            return
        warn_of_convergence(learner, self.response)
        if self.method == "split" and learner.basis.rank < len(self.design.names):
            lost = np.setdiff1d(find_basis(self.cases.rows.x).kept, learner.basis.kept)
            if len(lost):
                warn(
                    f"The fitting rows say nothing of {listing(self.names(lost))}, as when a level "
                    "falls wholly among the calibration rows. Those columns are dropped, and "
                    'coverage holds. method="jackknife+" would use every row.'
                )

    @property
    def response(self) -> str:
        return str(self.design.response_name)

    def names(self, columns: Ints) -> list[str]:
        return [self.design.names[column] for column in columns]

    def linear(self, asked: str) -> LinearFit:
        learner = self.calibration.model.learner
        if not isinstance(learner, LinearFit):
            raise ConformalError(
                f"{asked} needs a GLM, and this fit has a `learner`. "
                "Use fit.update(learner=None), or look at the estimator in fit.model."
            )
        return learner

    @cached_property
    def fitting_rows(self) -> Rows:
        rows, fitting = self.cases.rows, self.calibration.fitting
        return rows if len(fitting) == len(rows) else rows.take(fitting)

    @cached_property
    def inference(self) -> Inference:
        y = self.calibration.y[self.calibration.fitting]
        return infer(self.linear("Classical inference"), self.fitting_rows, y)

    @property
    def scored_positions(self) -> Ints:
        """Where the calibration rows are in `frame`."""
        return np.flatnonzero(self.cases.complete)[self.calibration.scored]

    @cached_property
    def scored(self) -> Cases:
        """The calibration rows. Where they are all complete rows, so are the others, as NaN."""
        if self.method != "split":
            return self.cases
        return self.cases.take(self.scored_positions)

    def band(self, alpha: Fraction) -> QuantileBand:
        if alpha not in self._bands:
            self._bands[alpha] = QuantileBand(self.calibration, alpha)
        return self._bands[alpha]

    def forecast(self, rows: Rows | None) -> Forecast:
        """The distributions at new rows, or else the held-out ones of the calibration rows."""
        atoms = self.calibration.held_out() if rows is None else self.calibration.atoms(rows)
        if self.score == "cqr":
            atoms = QuantileEnds(atoms, rows, self.band)
        about_fit = self.family.is_binomial or self.score == "cqr"
        return Forecast(atoms, self.calibration.support, about_fit, held_out=rows is None)

    def scope_for(
        self, *formulas: object, update: object = None, check_lost: bool = True
    ) -> Mapping[str, Any]:
        """Names for formulas typed now: the caller's, but frozen ones for all else.

        A dot in the `update` stands for the fit's terms, and in the `formulas` for all columns.
        """
        texts = [formula for formula in formulas if isinstance(formula, str)]
        text = " ".join([*texts, update if isinstance(update, str) else ""])
        for name in self.lost if check_lost else ():
            named = re.search(rf"(?<![\w.]){re.escape(str(name))}(?![\w.(])", text)
            if named or any(map(means_all_columns, texts)):
                raise self.lost_column(name)
        typed, frozen = set(re.findall(r"\w+", text)), self.reader.constants
        inherited = {name: value for name, value in frozen.items() if name not in typed}
        return ChainMap(inherited, caller_scope(), frozen)  # type: ignore[arg-type]

    def evaluate(self, function: Any, frame: pd.DataFrame, argument: str) -> Floats:
        """Call a user's function of a DataFrame, on a copy that it is free to change."""
        try:
            values = function(frame.copy())
        except (KeyError, AttributeError) as error:
            name = getattr(error, "name", None) or error.args[0]
            if name in self.lost and name not in frame.columns:
                raise self.lost_column(name) from error
            raise
        return function_values(values, frame, argument)

    def lost_column(self, name: object) -> ConformalError:
        return ConformalError(
            f"This fit was loaded from a pickle, which holds only the columns that it uses, and "
            f"not {name!r}. Give it the whole data again, with fit.update(data=...)."
        )

    def state(self, also: tuple[Any, ...] = ()) -> dict[str, Any]:
        """The plain state, with the fit's columns and those named in `also`."""
        state = call_state(self.reader, self.data, also)
        return state | {
            "shown": self.formula,
            "lost": [*self.lost, *state["lost"]],
            "partition": self.calibration.partition,
            "trained": self.calibration.trained,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Fitted":
        return cls(*call_from_state(state), state, tuple(state["lost"]))


def warn_of_convergence(learner: LinearFit, response: str) -> None:
    if learner.rows_at_edge:
        cause = "separation" if learner.family.is_binomial else "a group with only zeros"
        warn(
            f"The fitted mean of {response!r} runs to the edge of its range in "
            f"{learner.rows_at_edge:,} rows, as with {cause}. The intervals hold, but some "
            "coefficients are infinite in theory: merge rare levels, or drop a term."
        )
    elif not learner.converged:
        warn(
            f"The {learner.family.name} fit of {response!r} did not converge. The intervals may be "
            "wide, and the coefficients are unreliable: try the default link, or fewer terms."
        )
