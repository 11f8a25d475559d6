"""Which tokens of a variable stand inside lag(), and for how many steps."""

from conformal_stats.errors import ConformalError
from conformal_stats.formula.syntax.tokens import Token
from conformal_stats.formula.syntax.tree import FormulaPiece


def lags_of_tokens(piece: FormulaPiece) -> list[int]:
    """The steps by which each token is lagged. Those of nested calls add up."""
    tokens = piece.tokens
    lags = [0] * len(tokens)
    for start, token in enumerate(tokens[:-1]):
        if token.text == "lag" and tokens[start + 1].text == "(":
            inside = start + 2
            stop = next(i for i in range(inside, len(tokens)) if tokens[i].depth == token.depth)
            steps = _steps(tokens[inside:stop], token.depth + 1, piece.text)
            lags[inside:stop] = [lag + steps for lag in lags[inside:stop]]
    return lags


def _steps(arguments: tuple[Token, ...], depth: int, text: str) -> int:
    commas = [i for i, token in enumerate(arguments) if token.text == "," and token.depth == depth]
    if not commas:
        return 1
    written = "".join(token.text for token in arguments[commas[0] + 1 :])
    digits = written.removeprefix("k=").removesuffix("L")
    if not (digits.isascii() and digits.isdigit() and 0 < int(digits) < 2**53):
        raise ConformalError(
            f"In {text!r}, lag() takes one whole number of steps from 1 up, written out, "
            "as in lag(x, 2)."
        )
    return int(digits)
