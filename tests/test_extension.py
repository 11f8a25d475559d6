"""A method, family, score, learner and rule can be added from outside, by registration alone."""

from dataclasses import dataclass

import numpy as np
import pytest
from combinations import ROWS, build, choices, is_refused, merged, rows_for
from contract import check_fit, check_reports
from oracle import simulate
from pandas.testing import assert_frame_equal

import conformal_stats as cs
from conformal_stats.core.families.family import FAMILIES, Family
from conformal_stats.core.learners.base import LEARNERS, MAIN, Learner
from conformal_stats.core.learners.fit import Fit
from conformal_stats.core.maps import ScoreMap
from conformal_stats.core.methods.base import METHODS, Guarantee, Method
from conformal_stats.core.methods.split import SplitCalibration
from conformal_stats.core.rules.base import RULES, FitRule
from conformal_stats.core.scores.base import SCORES, Model, Score


class EveryThird(Method):
    """Split, with every third row to calibrate."""

    name = "every third"
    has_one_model = True

    def partition(self, rows):
        return (np.arange(len(rows)) % 3 == 0).astype(int)

    def calibrate(self, rows, y, partition):
        return SplitCalibration(self.learner, self.score, rows, y, partition)

    def guarantee(self, alpha, independent):
        return Guarantee(1 - alpha)


class SteepVariance(Family):
    """Positive amounts whose variance is the mean to the power 2.5."""

    statsmodels_class = "Tweedie"

    def statsmodels_options(self):
        return {"var_power": self.power}


@dataclass(frozen=True, eq=False)
class AsinhMap(ScoreMap):
    def response(self, scores):
        return np.sinh(np.arcsinh(self.fit) + scores)

    def threshold(self, y):
        return np.arcsinh(y) - np.arcsinh(self.fit)


class AsinhModel(Model):
    def locate(self, rows):
        return AsinhMap(self.fit.mean(rows))


class AsinhScore(Score):
    """The residual on a scale that is linear near 0 and logarithmic far from it."""

    name = "asinh"

    def learn(self, learner, fit, sample, key=MAIN):
        return AsinhModel(fit)


@dataclass(frozen=True)
class ConstantFit(Fit):
    family: Family
    level: float

    def mean(self, rows):
        return np.full(len(rows), self.level)


class InfinitePenalty(Learner):
    """Shrinks every slope to 0, which leaves the mean response."""

    name = "infinite penalty"
    arguments = ("penalty",)
    penalty = "infinite"

    @classmethod
    def claims(cls, request):
        return request.get("penalty") == "infinite"

    def fit(self, rows, y, key=MAIN):
        return ConstantFit(self.family, float(y.mean()))


class Cautious(FitRule):
    """Spends only half of α."""

    name = "cautious"

    @classmethod
    def claims(cls, request, score, named):
        return request.get("method") == "cautious"

    def working_alpha(self, alpha):
        return alpha / 2

    def adjusted(self, pvalues):
        return np.minimum(2 * pvalues, 1.0)


class CautiousThird(EveryThird):
    name = "cautious"


TOYS = {
    "method": (METHODS, EveryThird, {"method": "every third"}),
    "family": (FAMILIES, SteepVariance(name="steep", power=2.5), {"family": "steep"}),
    "score": (SCORES, AsinhScore, {"score": "asinh"}),
    "learner": (LEARNERS, InfinitePenalty, {"penalty": "infinite"}),
}
PARTNERS = [
    'family="gaussian"',
    'family="poisson"',
    'family="gamma"',
    'method="jackknife+"',
    'method="split"',
    'method="cv+"',
    'score="residual"',
    'by="g"',
]


@pytest.fixture
def registered():
    for registry, toy, _ in TOYS.values():
        registry.register(toy)
    yield
    for registry, toy, _ in TOYS.values():
        del registry[toy.name]


@pytest.mark.usefixtures("registered")
@pytest.mark.parametrize("toy", TOYS)
def test_a_toy_keeps_the_contract(toy):
    for partner in PARTNERS:
        arguments = merged(TOYS[toy][2], choices()[partner])
        if arguments is not None:
            fit = build(arguments)
            check_fit(fit, rows_for(arguments, 6, 2, ROWS))
            check_reports(fit, rows_for(arguments, 300, 3, ROWS))


@pytest.mark.usefixtures("registered")
def test_all_toys_together_cover():
    arguments = merged(*(own for _, _, own in TOYS.values()))
    fit = cs.conformal(data=simulate("gamma", 3000, 1), **arguments)
    new = simulate("gamma", 3000, 2)
    assert repr(fit).endswith("steep, every third, 3,000 rows>")
    assert len(fit.scores) == 1000
    for predictor in (fit, fit.under_shift()):
        assert predictor.evaluate(new, 0.8)["coverage"].item() == pytest.approx(0.8, abs=0.04)


@pytest.mark.parametrize("toy", TOYS)
def test_a_toy_is_unknown_until_it_is_registered(toy):
    arguments = {"formula": "y ~ x0", "family": "gamma"} | TOYS[toy][2]
    with pytest.raises(cs.ConformalError):
        cs.conformal(data=simulate("gamma", 50, 1), **arguments)
    assert not is_refused({"formula": "y ~ x0", "family": "gamma"})


def test_a_rule_moves_the_cutoffs(monkeypatch):
    monkeypatch.setitem(METHODS, "cautious", CautiousThird)
    data = simulate("gaussian", 300, 1)
    plain = cs.conformal("y ~ x0", data, method="cautious")
    monkeypatch.setitem(RULES, "cautious", Cautious)
    fit = plain.update()
    assert_frame_equal(fit.predict(data, 0.8), plain.predict(data, 0.9))
    check_fit(fit, rows_for({"family": "gaussian"}, 6, 2))


def test_equal_claims_are_an_error(monkeypatch):
    class Twin(InfinitePenalty):
        name = "twin"

    monkeypatch.setitem(LEARNERS, "infinite", InfinitePenalty)
    monkeypatch.setitem(LEARNERS, "twin", Twin)
    with pytest.raises(cs.ConformalError, match="'infinite penalty' and 'twin' have an equal"):
        cs.conformal("y ~ x0", simulate("gaussian", 50, 1), penalty="infinite")


def test_the_order_of_registration_decides_nothing(monkeypatch):
    glm = LEARNERS["glm"]
    monkeypatch.delitem(LEARNERS, "glm")
    monkeypatch.setitem(LEARNERS, "glm", glm)
    fit = cs.conformal("y ~ x0", simulate("gaussian", 50, 1), penalty="ridge", seed=1)
    assert "ridge" in fit.summary().penalties.index
