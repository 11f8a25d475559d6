"""What the diagnostic found, as plain values, and the verdict that follows from its checks."""

from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np

from conformal_stats.homeostasis.checks import Check

RESPONSE_SHIFTED = "response shifted"
UNDETERMINED = "undetermined"
NO_SHIFT = "no shift detected"
UNPROTECTED = "unprotected"
RIGHT_MODEL = "right model"


class Observed(NamedTuple):
    """How many new rows are `covered`, of those whose response is `known`."""

    covered: int
    known: int

    @property
    def coverage(self) -> float:
        return self.covered / self.known


class LeftOut(NamedTuple):
    """How many rows lack a value that the fit or the reference needs."""

    fitted: int
    new: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Findings:
    """All that the summary and the plot show, beside the table."""

    level: float
    has_new: bool
    reference: str
    reference_given: bool
    verdict: str
    # By name. A check that has no meaning for the fit or the rows is absent.
    checks: dict[str, Check]
    # The variables that were compared, and those of them that neither formula has.
    variables: list[str]
    unnamed: list[str]
    # Each entry is a variable, or a pair whose link moved.
    moved: list[list[str]]
    # Columns that had one value in the fitted rows, and have others in the new ones.
    constant: list[str] = field(default_factory=list)
    width: float
    reference_width: float
    observed: Observed
    left_out: LeftOut
    # The standard deviation of the responses about the reference.
    noise: float

    @property
    def widening(self) -> float:
        with np.errstate(all="ignore"):
            return float(np.divide(self.width, self.reference_width))

    def failed(self, check: str) -> bool:
        return check in self.checks and self.checks[check].failed

    def state(self) -> dict[str, Any]:
        return vars(self) | {
            "checks": {name: tuple(check) for name, check in self.checks.items()},
            "observed": tuple(self.observed),
            "left_out": tuple(self.left_out),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Findings":
        """Rebuild stored findings."""
        # States of format 1 lack some entries, and hold others that are worked out again.
        values = {each.name: state[each.name] for each in fields(cls) if each.name in state}
        values["checks"] = {name: Check(*check[:2]) for name, check in state["checks"].items()}
        values["observed"] = Observed(*state["observed"])
        values["left_out"] = LeftOut(*state["left_out"])
        return cls(**values)


def verdict(checks: dict[str, Check], *, is_even: bool, reference_given: bool) -> str:
    """What protects coverage, by the first rule that applies.

    `is_even` says whether, under the fit's score, a right model's errors can be free of x.
    """
    if "response" in checks and checks["response"].failed:
        return RESPONSE_SHIFTED
    if not checks["covariates"].was_run:
        return UNDETERMINED
    if checks["covariates"].passed:
        return NO_SHIFT
    of_the_model = [checks[name] for name in ("model", "errors") if name in checks]
    if not is_even or any(check.failed for check in of_the_model):
        return UNPROTECTED
    if reference_given and all(check.passed for check in of_the_model):
        return RIGHT_MODEL
    return UNDETERMINED
