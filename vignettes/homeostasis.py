# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Homeostasis
#
# Why does a wrong model still cover, and when does it stop? This page redraws the figures and
# tables of Xie and Zheng (2022), *International Journal of Approximate Reasoning* 141.
#
# ## Example 1 and Figure 1: two kinds of curve
#
# Five draws from $N(\theta, 1)$ give a confidence curve for $\theta$, and a wider predictive curve
# for the next draw.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.datasets import engel

import conformal_stats as cs
from conformal_stats.designs import FORMULAS, linear, poisson

mean = np.random.default_rng(1).normal(1.35, 1, 5).mean()
curves = {"confidence, for θ": stats.norm(mean, np.sqrt(1 / 5))}
ax = cs.plot_curves(curves | {"predictive, for y": stats.norm(mean, np.sqrt(1 + 1 / 5))})
_ = ax.set_ylabel("p-value")

# %% [markdown]
# ## Bias and shift
#
# In Example 2, $y = -1 + 2z + 2w$ plus noise. Leave out $w$, and the prediction at a new row is off
# by a *bias*. But each calibration row was missed too, and its score hands that miss back as a
# *shift*. If the new row is like the others, minus its bias is just one more shift.

# %%
data = linear.draw(500, seed=1)
wrong = cs.conformal("y ~ z", data)
alike = wrong.homeostasis(linear.draw(500, seed=2), reference="y ~ z + w")
print(alike)
axes = alike.plot()

# %% [markdown]
# The histograms agree, so the bias is absorbed. But that holds only on average, as the audit shows.

# %%
audit = wrong.audit(along="w")
print(audit[["pvalue", "where", "coverage", "uneven"]].round(3))
axes = audit.plot()

# %% [markdown]
# Now move the new rows toward large $w$. With no reference, the diagnostic finds $w$ by itself.

# %%
moved = wrong.homeostasis(linear.draw(500, seed=3, shifted=True))
print(moved.summary())
axes = moved.plot()

# %% [markdown]
# The bias has left the range of the shifts, and the predictors alone gave warning of it.
#
# ## Figure 2: three new rows, four models

# %%
rows = {
    "average row": data[["z", "w"]].mean(),
    "typical row": {"z": 0.111, "w": -0.637},
    "far row": {"z": 1.948, "w": 0.592},
}
_, grid = plt.subplots(2, 3, figsize=(10.5, 6), sharey=True, layout="constrained")
for line, method in zip(grid, ("split", "jackknife+"), strict=True):
    fits = {formula: cs.conformal(formula, data, method=method, seed=1) for formula in FORMULAS}
    for ax, (name, row) in zip(line, rows.items(), strict=True):
        curves = {formula: fit.distribution(row) for formula, fit in fits.items()}
        cs.plot_curves(curves | {"oracle": linear.oracle(row)}, ax=ax)
        ax.set(title=f"{name}, {method}", ylabel="PV" if ax is line[0] else "")
        ax.get_legend().remove()
legend = grid[0, 0].figure.legend(
    grid[0, 0].lines, [*FORMULAS, "oracle"], loc="outside lower center", ncols=5
)

# %% [markdown]
# The true model follows the oracle everywhere. The wrong ones are only wider at the average row,
# and off target at the far one.
#
# ## Table 2: coverage over 100 data sets


# %%
def study(design, **arguments):
    models = {formula: {"formula": formula, **arguments} for formula in FORMULAS}
    return cs.coverage_study(design, models, reps=100, seed=1)


for method in ("split", "jackknife+"):
    result = study(linear, method=method)
    print(method, result.summary().coverage, sep="\n", end="\n\n")
axes = result.plot()

# %% [markdown]
# Without a shift every model covers. With one, only the true model does.
#
# ## Figures 3 and 4, and Table 3: counts
#
# In Example 3 the response is Poisson, so the size of the errors depends on $x$.

# %%
counts = poisson.draw(500, seed=1)
paper = {"family": "poisson", "method": "split", "score": "residual"}
fits = {formula: cs.conformal(formula, counts, seed=1, **paper) for formula in FORMULAS}
rows = {"typical row": {"z": 0.63, "w": 0.79}, "far row": {"z": 2.31, "w": 1.84}}

_, grid = plt.subplots(3, 2, figsize=(10.5, 8), sharey=True, layout="constrained")
_, pair = plt.subplots(1, 2, figsize=(10.5, 3), layout="constrained")
for column, beside, (name, row) in zip(grid.T, pair, rows.items(), strict=True):
    curves = {formula: fit.distribution(row) for formula, fit in fits.items()}
    curves["oracle"] = poisson.oracle(row)
    for ax, formula in zip(column, FORMULAS[1:], strict=True):
        cs.plot_curves({key: curves[key] for key in (FORMULAS[0], formula, "oracle")}, ax=ax)
        ax.set(title=name, ylabel="PV" if column[0] is grid[0, 0] else "")
    cs.plot_intervals(curves, ax=beside).set_title(f"95% sets, {name}")

# %%
print(study(poisson, **paper).summary().coverage)

# %% [markdown]
# Now even the true model fails: scores from rows with small means are too small for large ones.
# Pearson's score divides by $\sqrt{\hat\mu}$. Our default, the quantile score, records where each
# count lies in the fitted law.

# %%
true_model = {"formula": FORMULAS[0], "family": "poisson"}
scores = {score: true_model | {"score": score} for score in ("residual", "pearson", "quantile")}
print(cs.coverage_study(poisson, scores, reps=60, seed=1).summary().coverage)

# %% [markdown]
# Pearson's scores have one spread, but a shape that changes with the mean. Quantile scores have one
# law, so a right model is protected again.
#
# ## Table 1: the verdict
#
# The checks find the paper's cell from the data.


# %%
def verdicts(design, shifted, **arguments):
    old = design.draw(500, seed=1)
    new = design.draw(500, seed=4, shifted=shifted)
    fits = {
        "true model": cs.conformal("y ~ z + w", old, **arguments),
        "wrong model": cs.conformal("y ~ z", old, **arguments),
    }
    return {name: fit.homeostasis(new, design.mean).verdict for name, fit in fits.items()}


table = {
    "iid": verdicts(linear, shifted=False),
    "shifted, errors free of x": verdicts(linear, shifted=True),
    "shifted counts, residual score": verdicts(poisson, shifted=True, **paper),
    "shifted counts, quantile score": verdicts(poisson, shifted=True, family="poisson"),
}
print(pd.DataFrame(table).T)

# %% [markdown]
# ## Real data
#
# Fit Engel's line on the poorer 70% of households. Its spread grows with income.

# %%
households = engel.load_pandas().data
poorer = households["income"] <= households["income"].quantile(0.7)
line = cs.conformal("foodexp ~ income", households[poorer])
print(line.audit(level=0.9)[["pvalue", "where", "coverage", "moves"]].round(3))

# %% [markdown]
# So richer households will be missed more often, as their incomes alone foretell.

# %%
print(line.homeostasis(households.loc[~poorer, ["income"]], level=0.9))
print(f"observed coverage: {line.evaluate(households[~poorer], 0.9)['coverage'].item():.1%}")

# %% [markdown]
# Now let food prices rise by 40%. No look at the predictors can see that, but a few responses can.

# %%
dearer = households[poorer].sample(60, random_state=1).eval("foodexp = 1.4 * foodexp")
print(line.homeostasis(dearer[["income"]]))
print(line.homeostasis(dearer))

# %% [markdown]
# ## Exercises
#
# 1. Audit `log(foodexp) ~ log(income)` on the poorer households. What has changed?
# 2. Why does `wrong.audit()` find nothing without `along`?
# 3. For a split fit, show that `net` is 0 at the mean of the calibration rows.
# 4. How few of the `dearer` households still give the verdict "response shifted"?

# %% tags=["remove-cell"]
plt.show()
