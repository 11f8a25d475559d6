"""What a call can choose, and the one table of what combines.

A call makes some `Choice`s. `REFUSALS` says which of them rule out which others, and which
questions to the fit. The errors, `dir(fit)` and the manual's page all come from it.
"""

from collections.abc import Mapping
from enum import Enum
from typing import Any, NamedTuple, TypeVar

from conformal_stats.errors import ConformalError, check_choice

T = TypeVar("T")


class Registry(dict[str, T]):
    """The variants that one argument can name. Messages list the `usual` ones first."""

    def __init__(self, argument: str, usual: tuple[str, ...] = ()) -> None:
        super().__init__()
        self.argument = argument
        self._usual = usual

    @property
    def names(self) -> list[str]:
        return [name for name in dict.fromkeys([*self._usual, *self]) if name in self]

    def register(self, variant: Any) -> Any:
        """Add a variant under its `name`. This can decorate a class."""
        self[variant.name] = variant
        return variant

    def named(self, name: object) -> T:
        """Look up what a user typed, or raise an error that lists the choices."""
        return self[check_choice(self.argument, name, self.names)]


class Choice(Enum):
    """Something that is true of a call. Its value is what the manual calls it."""

    # Enum's own hash is written in Python, and every call looks up dozens of these.
    __hash__ = object.__hash__

    # The family.
    LABELS = "labels"
    SEVERAL_LABELS = "the multinomial and ordinal families"
    LABEL_REGRESSION = "the multinomial and ordinal families without a `learner`"
    UNORDERED_LABELS = "the multinomial family"
    DISCRETE = "counts and labels"
    CENSORED = "survival families"
    ACCELERATED_TIMES = "the Weibull and lognormal families"
    NOT_BINOMIAL = "families other than the binomial"
    NOT_LEAST_SQUARES = "fits other than least squares"
    NOT_LOG_LINK = "links other than the log"

    # The method.
    JACKKNIFE = '`method="jackknife+"`'
    FULL = '`method="full"`'
    ACI = '`method="aci"`'
    FORECASTING_METHOD = '`method="rolling"` or `"aci"`'
    EXCHANGEABLE_METHOD = 'methods other than `"rolling"` and `"aci"`'
    SEVERAL_MODELS = 'methods other than `"split"`'

    # The score.
    CQR = '`score="cqr"`'
    NOT_QUANTILE_SCORE = 'scores other than `"quantile"`'
    SCORE_OF_NUMBERS = 'scores other than `"quantile"` and `"residual"`'
    AUTO_SCALE = '`scale="auto"`'

    # The formula.
    SMOOTH = "a smooth"
    RANDOM_TERM = "a random term"
    NO_RANDOM_TERM = "a formula without a random term"

    # The other arguments.
    BOUNDS = "`bounds`"
    BY = "`by`"
    BY_FORMULA = "`by` as a formula"
    BY_CLASS = "`by` as the response"
    CLUSTER = "`cluster`"
    COV_TYPE = "`cov_type`"
    EXPOSURE = "`exposure`"
    FREQUENCY = "`frequency`"
    LEARNER = "`learner`"
    PENALTY = "`penalty`"
    SAMPLING = "`sampling`"
    SCALE = "`scale`"
    SERIES = "`series`"
    TIME = "`time`"
    NO_TIME = "a call without `time`"
    TRIALS = "`trials`"
    WEIGHTS = "`weights`"

    # What turns out in the fit.
    NO_COEFFICIENTS = "a fit without coefficients"
    SERIES_OF_THEIR_OWN = "several series"
    CENSORED_ROWS = "censored times"
    PENALISED_FIT = "penalties other than one Gaussian grouping"


# The choices of one call, each with the words for it in a message, such as "the gamma family".
Choices = Mapping[Choice, str]
# A choice, or a question to a fit: the name of a member, or of one of its arguments with "=".
Subject = Choice | str


class Refusal(NamedTuple):
    """No one of the `subjects` goes with any of the `obstacles`. `message` can name the two."""

    subjects: list[Subject]
    obstacles: list[Choice]
    message: str


def _clash(subjects: list[Subject], obstacles: list[Choice], remedy: str) -> Refusal:
    return Refusal(subjects, obstacles, "{subject} does not combine with {obstacle}. " + remedy)


C = Choice
_USE_FOLDS = 'Use method="cv+" or "split".'
_LEAVE_OUT_ONE = "Leave out one of them."
_BY_A_COLUMN = "For groups, give `by` a column."
_INSTEAD_OF_BY = f'{_BY_A_COLUMN} For even coverage along x, use scale="auto" in its place.'
_INSTEAD_OF_CQR = "For a spread that varies with x, use `scale` with the default score."
_NEED_A_DISTRIBUTION: list[Subject] = ["distribution", "under_shift", "confidence="]
_NEED_COEFFICIENTS: list[Subject] = [
    "params",
    "conf_int",
    "confidence_distribution",
    "anova",
    "coefficients",
    "cov_params",
    "vif",
    "diagnostics",
    "means",
    "contrasts",
    "slopes",
    "classical=",
]
_NEED_HELD_OUT_ROWS: list[Subject] = [
    "homeostasis",
    "under_shift",
    "monitor",
    "importance",
    "audit",
    "diagnostics",
    "means",
    "contrasts",
    "slopes",
    "plot_scores",
    "at=",
]

# The first line that applies gives the error.
REFUSALS = [
    # What a family rules out.
    _clash(
        [C.EXPOSURE, C.WEIGHTS, C.SAMPLING, C.BOUNDS, C.SCALE, C.LEARNER, C.TIME],
        [C.CENSORED],
        "Leave it out.",
    ),
    _clash(
        [C.RANDOM_TERM],
        [C.CENSORED],
        "There is no frailty: use `cluster`, or make the group an ordinary factor.",
    ),
    _clash(
        [C.SMOOTH, C.RANDOM_TERM],
        [C.LABEL_REGRESSION],
        "Use ns(x, df=4) for a curve, and `cluster` for groups.",
    ),
    _clash([C.PENALTY, C.SCALE], [C.SEVERAL_LABELS], "Leave it out."),
    _clash(
        [C.AUTO_SCALE],
        [C.LABELS],
        "It is for numbers: the spread of a label follows from its probabilities. To sharpen "
        "those, add terms or use a `learner`.",
    ),
    _clash([C.TRIALS], [C.NOT_BINOMIAL], 'Use family="binomial".'),
    _clash([C.WEIGHTS], [C.TRIALS], "The trials weigh each row. Leave it out."),
    _clash(
        [C.WEIGHTS],
        [C.LABELS],
        "Its response is one label per row. For successes out of several use `trials`, and for "
        "counts of like rows `frequency`.",
    ),
    _clash(
        [C.BOUNDS],
        [C.DISCRETE],
        "It is for a continuous response. Leave it out, and for counts with a ceiling use "
        'family="binomial" with `trials`.',
    ),
    Refusal(
        [C.EXPOSURE],
        [C.NOT_LOG_LINK],
        "`exposure` needs the log link, and this is {obstacle}. Put offset(...) in the formula.",
    ),
    _clash([C.NOT_QUANTILE_SCORE], [C.CENSORED, C.TRIALS], 'Use score="quantile".'),
    _clash([C.SCORE_OF_NUMBERS], [C.SEVERAL_LABELS], 'Use score="quantile" or "residual".'),
    # Forecasts.
    Refusal(
        [C.SERIES, C.FORECASTING_METHOD],
        [C.NO_TIME],
        "{subject} needs `time`, the column of dates or numbers that puts the rows in order. "
        "Give it, or leave out {subject}.",
    ),
    _clash([C.TIME], [C.LABELS], "Its labels have no forecast. For counts, give `trials`."),
    _clash([C.TIME], [C.SAMPLING, C.EXCHANGEABLE_METHOD, C.COV_TYPE], _LEAVE_OUT_ONE),
    _clash([C.TIME], [C.CQR], _INSTEAD_OF_CQR),
    _clash([C.TIME], [C.BY_FORMULA], "Name a column of groups."),
    _clash([C.TIME], [C.CLUSTER], "For the units of a panel, use `series`."),
    # Methods that would have to learn too much without each single row.
    _clash([C.JACKKNIFE, C.FULL], [C.AUTO_SCALE, C.SCALE, C.CQR], _USE_FOLDS),
    _clash(
        [C.FULL],
        [C.LEARNER, C.PENALTY, C.SMOOTH, C.RANDOM_TERM, C.NOT_LEAST_SQUARES, C.CLUSTER, C.SAMPLING],
        _USE_FOLDS,
    ),
    # Other arguments.
    _clash([C.BY_FORMULA], [C.CQR, C.UNORDERED_LABELS, C.CENSORED], _BY_A_COLUMN),
    _clash([C.BY_FORMULA], [C.CLUSTER, C.SAMPLING], _INSTEAD_OF_BY),
    _clash([C.BY_FORMULA], [C.SEVERAL_MODELS], f'It needs "split". {_INSTEAD_OF_BY}'),
    _clash([C.AUTO_SCALE], [C.CQR], f"That learns its own quantiles. {_LEAVE_OUT_ONE}"),
    _clash([C.PENALTY], [C.LEARNER], "Give the learner a penalty of its own."),
    _clash([C.FREQUENCY], [C.SAMPLING], "Give one row for each respondent."),
    _clash(
        [C.SAMPLING],
        [C.RANDOM_TERM],
        "That would need the weights of each stage. Use `cluster`.",
    ),
    _clash([C.COV_TYPE], [C.CLUSTER, C.SAMPLING], "Those give robust standard errors already."),
    _clash([C.COV_TYPE], [C.RANDOM_TERM], "Make the grouping a `cluster` instead."),
    _clash([C.COV_TYPE], [C.LEARNER], "That has no standard errors. Leave it out."),
    # Questions about time.
    _clash(["forecast", "backtest", "plot_forecast"], [C.CENSORED, C.LABELS], "Use fit.predict()."),
    Refusal(
        ["forecast", "backtest", "plot_forecast"],
        [C.NO_TIME],
        "{subject} needs a fit with `time`. Name the column that puts the rows in order, as in "
        'fit.update(time="date").',
    ),
    _clash(
        _NEED_HELD_OUT_ROWS, [C.TIME], "To see how the forecasts have fared, use fit.backtest()."
    ),
    # Questions about the model.
    Refusal(
        _NEED_COEFFICIENTS, [C.NO_COEFFICIENTS], "{subject} needs coefficients, and {obstacle}."
    ),
    Refusal(
        ["variance_components", "random_effects"],
        [C.NO_RANDOM_TERM, C.LEARNER],
        "{subject} needs a random term such as (1 | g) in the formula, and no `learner`.",
    ),
    Refusal(
        ["variance_components", "random_effects", "model"],
        [C.SERIES_OF_THEIR_OWN],
        "{subject} needs coefficients, and {obstacle}.",
    ),
    Refusal(
        ["model"],
        [C.ACCELERATED_TIMES, C.PENALISED_FIT],
        "`model` is statsmodels' own fit, and statsmodels has no model with {obstacle}. Use "
        "fit.summary() and fit.params.",
    ),
    _clash(
        ["diagnostics"],
        [C.CENSORED, C.SEVERAL_LABELS],
        "It needs a response with a mean and a variance. Use fit.plot_scores().",
    ),
    # Questions about new rows.
    _clash(_NEED_A_DISTRIBUTION, [C.CQR], f"That gives intervals only. {_INSTEAD_OF_CQR}"),
    _clash(_NEED_A_DISTRIBUTION, [C.BY_FORMULA], f"That gives intervals only. {_INSTEAD_OF_BY}"),
    _clash(
        ["distribution"],
        [C.ACI],
        'That adapts one level at a time. Use predict(), or method="rolling".',
    ),
    _clash(["audit", "homeostasis", "under_shift", "monitor", "total"], [C.CENSORED], ""),
    _clash(["under_shift", "monitor", "total"], [C.SAMPLING], ""),
    _clash(["under_shift"], [C.BY, C.BY_CLASS], "Use fit.update(by=None).under_shift(...)."),
    _clash(["under_shift"], [C.CLUSTER], "Use fit.update(cluster=None).under_shift(...)."),
    _clash(
        ["monitor"],
        [C.CLUSTER],
        "The rows of a cluster are alike, and would raise false alarms. Fit and monitor one row "
        "from each of the clusters.",
    ),
    _clash(
        ["total"],
        [C.SEVERAL_LABELS],
        'Labels have no total. To count one, make it the event, with family="binomial".',
    ),
    _clash(
        ["missing="],
        [C.TIME, C.CENSORED, C.CQR, C.BY_FORMULA],
        "Fill in the gaps, or fit again without those predictors.",
    ),
    _clash(
        ["confidence="],
        [C.TIME, C.CLUSTER, C.SAMPLING, C.CENSORED_ROWS, C.BY_CLASS],
        "The share that an interval holds then has no known law.",
    ),
]

_CLASHES = [(line, each) for line in REFUSALS for each in line.subjects if isinstance(each, Choice)]
# For each question, the lines that can refuse it.
QUESTIONS = {
    each: [other for other in REFUSALS if each in other.subjects]
    for line in REFUSALS
    for each in line.subjects
    if isinstance(each, str)
}


class NotOffered(ConformalError, AttributeError):
    """A fit was asked for what it does not have. To `hasattr`, the member is absent."""


def check_choices(choices: Choices) -> None:
    """Refuse a call whose choices do not combine."""
    for line, subject in _CLASHES:
        if subject in choices and (message := _message(line, choices[subject], choices)):
            raise ConformalError(message)


def why_refused(question: str, choices: Choices) -> str | None:
    """The reason that a fit with these choices cannot answer a question, if it cannot."""
    words = f"`{question.rstrip('=')}`"
    for line in QUESTIONS.get(question, ()):
        if message := _message(line, words, choices):
            return message
    return None


def _message(line: Refusal, subject: str, choices: Choices) -> str | None:
    for obstacle in line.obstacles:
        if obstacle in choices:
            return line.message.format(subject=subject, obstacle=choices[obstacle]).strip()
    return None
