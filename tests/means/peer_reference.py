"""Writes peer_values.tsv: what marginaleffects makes of rows.csv, averaged over the fitted rows.

Run it in this folder: python peer_reference.py
"""

import numpy as np  # noqa: F401
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf

if __name__ == "__main__":
    import marginaleffects as me

    data = pd.read_csv("rows.csv").astype({"a": "category", "b": "category"})
    terms = "a * b + z + np.log(x) + a:x"
    fits = {
        "gaussian": smf.ols(f"y ~ {terms}", data).fit(),
        "poisson": smf.glm(f"count ~ {terms}", data, family=sm.families.Poisson()).fit(tol=1e-13),
        "binomial": smf.glm(f"event ~ {terms}", data, family=sm.families.Binomial()).fit(tol=1e-13),
        # The peer predicts without the exposure, and so gives rates for one unit.
        "exposure": smf.glm(
            f"count ~ {terms}", data, family=sm.families.Poisson(), exposure=data["t"]
        ).fit(tol=1e-13),
    }
    lines = []
    for case, fit in fits.items():
        weights = {"wts": "t"} if case == "exposure" else {}
        tables = {
            "row means": me.avg_predictions(
                fit, variables={"a": ["p", "q", "r"]}, by="a", **weights
            ).sort("a"),
            "row reference": me.avg_comparisons(fit, variables="b", **weights).sort("contrast"),
            "row slope": me.avg_slopes(fit, variables="x", eps=1e-3, **weights),
        }
        for question, table in tables.items():
            for column in ("estimate", "std_error"):
                lines.append([case, question, column, " ".join(f"{x:.8g}" for x in table[column])])
    columns = ["case", "question", "column", "numbers"]
    pd.DataFrame(lines, columns=columns).to_csv("peer_values.tsv", sep="\t", index=False)
