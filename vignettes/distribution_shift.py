# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Distribution shift
#
# The model was calibrated on one population and will be used on another. Can the intervals be
# mended without new responses? This page follows Ai and Ren (2024), "Not all distributional shifts
# are equal: fine-grained robust conformal inference". Their idea is to treat two shifts apart:
#
# - A shift in the predictors can be *seen*, so weight the scores by the density ratio $w(x)$.
# - A shift in the response given the predictors cannot, so bound it by a radius $\rho$, and ask for
#   a higher level.
#
# ## A shift in the predictors
#
# Fair's survey asked 6,366 married women about their families. We divide them by chance, so that
# the *target* has been married longer than the *source* that we fit. The number of children varies
# more in a long marriage.

# %%
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from statsmodels.datasets import fair

import conformal_stats as cs

rng = np.random.default_rng(1)
women = fair.load_pandas().data
is_target = women["yrs_married"] > rng.logistic(11, 5, len(women))
target = women[is_target]
unlabelled = target.drop(columns="children")

fit = cs.conformal("children ~ yrs_married + religious + educ", women[~is_target])
weighted = fit.under_shift(unlabelled, seed=1)
print(weighted.summary(level=0.9))
axes = weighted.plot()

# %% [markdown]
# That is the default fit, reweighted as it is, and it never saw the target's responses. The balance
# table is the check: once weighted, the source has about the target's means and spreads. The price
# is in the effective size, since the few long marriages in the source now hold much of the weight.
# Does it work?


# %%
def judge(fits, rows):
    lines = {}
    for name, each in fits.items():
        sets = each.predict(rows, level=0.9)
        lines[name] = {
            "coverage": rows["children"].between(sets["lower"], sets["upper"]).mean(),
            "width": (sets["upper"] - sets["lower"]).mean(),
        }
    return pd.DataFrame(lines).T.round(3)


print(judge({"plain": fit, "weighted": weighted}, target))

# %% [markdown]
# The plain intervals fall far short, and the weighted ones are near the level. The fit is a
# jackknife+, whose proven bound is 80%, with weights or without. For a bound of 90%, reweight a fit
# with `method="split"` or `"full"`.
#
# ## A shift in the response
#
# The target may also differ in something that was not recorded. Weights cannot see that, so we need
# a radius. How large? `benchmarks` hides each measured variable in turn, and finds the radius that
# would have made up for it, with no new responses.

# %%
benchmarks = weighted.benchmarks(level=0.9)
print(benchmarks.round(4))
rho = benchmarks["rho"].max()

# %% [markdown]
# To try it, we really hide the length of the marriage. The response now follows the other
# predictors differently in the target.

# %%
blind = fit.update(". ~ . - yrs_married")
seen = unlabelled[["religious", "educ"]]
robust = blind.under_shift(seen, rho=rho, seed=1)
print(f"rho = {rho:.3f} raises the level to {robust.inflated_level(0.9):.3f}")
print(judge({"weighted": blind.under_shift(seen, seed=1), "robust": robust}, target))
axes = robust.sensitivity(level=0.9).plot()

# %% [markdown]
# The benchmark brings the coverage back to about the level, and `sensitivity` shows what each
# radius costs. A benchmark is no bound: a hidden variable may be stronger than any that was
# measured. With some labelled rows of the target, `required_rho` finds the radius from those.
#
# ## The five methods
#
# CP is the plain fit. W adds weights, R a radius, and D a model of the scores that corrects the
# weights' error.
#
# In the authors' simulation, two of 50 predictors move by $\eta$, and the noise moves by a KL
# divergence of 0.01. The predictors' own divergence is $\eta^2$, which RCP must add to its radius.
# We try each method over a range of $\rho$, on split fits, which D-WRCP needs.

# %%
radii = (0.0025, 0.01, 0.02, 0.04)
lines = []
for eta in (0.1, 0.5, 0.8):
    design = cs.designs.RobustShift(eta=eta)
    for _ in range(5):
        source = cs.conformal("y ~ .", design.draw(2000, rng), method="split", seed=rng)
        new = design.draw(1000, rng, shifted=True)
        predictors = new.drop(columns="y")
        # Some sets are unbounded, which the medians below allow for.
        with warnings.catch_warnings(action="ignore", category=cs.ConformalWarning):
            unchanging = {"CP": source, "WCP": source.under_shift(predictors)}
            for radius in radii:
                methods = unchanging | {
                    "RCP": source.under_shift(rho=radius + eta**2),
                    "WRCP": source.under_shift(predictors, rho=radius),
                    "D-WRCP": source.under_shift(predictors, rho=radius, debias=True),
                }
                for name, method in methods.items():
                    sets = method.predict(predictors, level=0.9, interval="symmetric")
                    covered = new["y"].between(sets["lower"], sets["upper"]).mean()
                    lines.append(
                        (eta, radius, name, covered, (sets["upper"] - sets["lower"]).median())
                    )

results = pd.DataFrame(lines, columns=["eta", "rho", "method", "coverage", "width"])
results = results.groupby(["eta", "method", "rho"], sort=False).agg(
    {"coverage": "mean", "width": "median"}
)
print(results.xs(0.01, level="rho").unstack("eta").loc[list(methods)].round(3))

# %%
figure, grid = plt.subplots(
    2, 3, figsize=(10.5, 6), sharex=True, sharey="row", layout="constrained"
)
styles = {"CP": "o:", "WCP": "x:", "RCP": "^-.", "WRCP": "s-", "D-WRCP": "+--"}
for (top, bottom), (eta, part) in zip(grid.T, results.groupby("eta"), strict=True):
    for name, style in styles.items():
        line = part.xs(name, level="method")
        top.plot(radii, line["coverage"], style, label=name)
        bottom.plot(radii, line["width"], style)
    top.axhline(0.9, color="grey", linewidth=0.8)
    top.axvline(0.01, color="grey", linewidth=0.8)
    top.set_title(f"η = {eta}")
    bottom.set_xlabel("radius ρ")
grid[0, 0].set_ylabel("coverage")
grid[1, 0].set_ylabel("median width")
legend = figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=5)

# %% [markdown]
# The grey lines mark the level and the true radius. CP and WCP ignore the shift in the noise, and
# fall short. RCP covers, but pays for the predictors' shift with ever wider sets, and at
# $\eta = 0.8$ they are unbounded and off the plot. At the true radius, WRCP and D-WRCP cover
# 89% to 91%, at nearly the same width for every $\eta$.
#
# ## Exercises
#
# 1. Make the target the women married for 5 to 10 years, and fit to all the women. The means
#    hardly move. Which column of the balance table shows the shift, and do the weights undo it?
# 2. The true ratio in the first section is `np.exp(rows["yrs_married"] / 5)`, up to a constant.
#    Pass it as a function of the rows. How does the guarantee in the summary change?
# 3. Divide the women with `rng.logistic(11, 1, len(women))`, so that the two parts hardly overlap.
#    What happens to the effective size, and to the intervals?
# 4. Add `scale="auto"` to the first fit. How much of the shortfall is left before any weighting?

# %% tags=["remove-cell"]
plt.show()
