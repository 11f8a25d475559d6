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
# Here the noise grows with $x$, and the target has larger $x$.

# %%
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import conformal_stats as cs

rng = np.random.default_rng(1)


def draw(n, centre, noise=1.0):
    x = rng.normal(centre, 1, n)
    return pd.DataFrame({"x": x, "y": x + noise * np.exp(x / 2) * rng.normal(size=n)})


fit = cs.conformal("y ~ x", draw(6000, 0), method="split", seed=1)
target = draw(3000, 0.7)
weighted = fit.under_shift(target[["x"]])
print(weighted.summary(level=0.9))
axes = weighted.plot()

# %% [markdown]
# The balance table is the check: once weighted, the source has the target's mean and spread. The
# price is in the effective size. Does it work?

# %%
table = cs.compare({"plain": fit, "weighted": weighted}, target, level=0.9)
print(table[["coverage", "width"]].round(3))

# %% [markdown]
# The plain intervals fall short, and the weighted ones do not.
#
# ## A shift in the response
#
# Now let the target be noisier as well, at every $x$. Weights cannot see that. `sensitivity` shows
# what each radius would cost, and a few labelled rows can say which is needed.

# %%
noisier = draw(3000, 0.7, noise=1.25)
rho = weighted.required_rho(noisier[:500], level=0.9)
robust = fit.under_shift(target[["x"]], rho=rho)
print(f"rho = {rho:.4f} raises the level to {robust.inflated_level(0.9):.3f}")
table = cs.compare({"weighted": weighted, "robust": robust}, noisier[500:], level=0.9)
print(table[["coverage", "width"]].round(3))
axes = weighted.sensitivity(level=0.9).plot()

# %% [markdown]
# ## The five methods
#
# | | weights | radius |
# |---|---|---|
# | CP | no | none |
# | WCP | yes | none |
# | RCP | no | for both shifts at once |
# | WRCP | yes | for the response alone |
# | D-WRCP | yes, and a model of the scores corrects their error | for the response alone |
#
# In the authors' simulation, two of 50 predictors move by $\eta$, and the noise moves by a KL
# divergence of 0.01. The predictors' own divergence is $\eta^2$, which RCP must add to its radius.
# We try each method over a range of $\rho$.

# %%
radii, lines = (0.0025, 0.005, 0.01, 0.02, 0.04), []
for eta in (0.1, 0.5, 0.8):
    design = cs.designs.RobustShift(eta=eta)
    for _ in range(8):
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
print(results.xs(0.01, level="rho").unstack("eta", sort=False).round(3))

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
# $\eta = 0.8$ they are unbounded and off the plot. WRCP and D-WRCP cross the level near the true
# radius, at nearly the same width for every $\eta$.
#
# ## Exercises
#
# 1. Give the first fit a target whose spread in $x$ is halved. Read the warning, and try the
#    `ratio` that it names.
# 2. The true ratio in the first section is $\exp(0.7x)$, up to a constant. Pass it as a function.
#    How does the guarantee in the summary change?
# 3. Move the target's centre to 4. What happens to the effective size, and to the intervals?

# %% tags=["remove-cell"]
plt.show()
