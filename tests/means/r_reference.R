# Writes rows.csv, and in r_values.tsv what emmeans makes of them.
# Run it in this folder: Rscript r_reference.R
suppressMessages({
  library(emmeans); library(lmerTest); library(mgcv); library(MASS); library(nnet)
  library(splines); library(statmod); library(survey); library(survival)
})
emm_options(lmer.df = "satterthwaite", msg.interaction = FALSE)
set.seed(1)
n <- 200
d <- data.frame(
  block = sample(8, n, TRUE), a = sample(c("p", "q", "r"), n, TRUE, c(3, 2, 1)),
  b = sample(c("e", "f", "g", "h"), n, TRUE, 4:1), x = round(rgamma(n, 4, 2), 2),
  z = rbinom(n, 1, 0.3), w = round(runif(n, 0.5, 3), 1), t = sample(c(1, 2, 5), n, TRUE),
  n = sample(3:20, n, TRUE), unit = sample(25, n, TRUE)
)
eta <- sin(d$x) / 2 + 0.4 * (d$a == "q") + 0.3 * (d$b == "f") * (1 + (d$a == "p")) - 0.3 * d$z
d$y <- round(eta + rnorm(n, 0, 0.7), 3)
plot <- as.integer(interaction(d$block, d$a))
d$crop <- round(d$y + rnorm(8)[d$block] + rnorm(24, 0, 0.5)[plot], 3)
d$growth <- round(d$y + rnorm(25)[d$unit] + d$x * rnorm(25, 0, 0.4)[d$unit], 3)
d$amount <- round(rgamma(n, 4, 4 / exp(eta)), 3)
d$count <- rnbinom(n, 3, mu = d$t * exp(eta))
d$claims <- round(rgamma(n, rpois(n, exp(eta))), 3)
d$event <- rbinom(n, 1, plogis(eta - 0.5))
d$hits <- rbinom(n, d$n, plogis(eta))
d$grade <- findInterval(eta + rlogis(n), c(-0.3, 1))
d$status <- rbinom(n, 1, 0.8)
write.csv(d, "rows.csv", row.names = FALSE)

values <- NULL
note <- function(case, question, table) {
  table <- as.data.frame(table)
  error <- which(names(table) == "SE")
  columns <- list(
    estimate = table[[error - 1]], std_error = table$SE, pvalue = table$p.value,
    lower = unlist(table[grep("LCL|lower", names(table))]),
    upper = unlist(table[grep("UCL|upper", names(table))])
  )
  for (column in names(Filter(length, columns))) values <<- rbind(values, data.frame(
    case, question, column, numbers = paste(signif(columns[[column]], 8), collapse = " ")
  ))
}
jointly <- function(lines, ...) summary(lines, infer = TRUE, adjust = "mvt", ...)
# Pairs in the order 2 - 1, 3 - 1, ..., 3 - 2.
later.emmc <- function(levels, ...) -emmeans:::pairwise.emmc(levels)

ask <- function(case, fit, ...) {
  # Regridding would lose each line's own degrees of freedom.
  on_response <- if (family(fit)$link == "identity") identity else regrid
  grid <- on_response(ref_grid(fit, ...))
  note(case, "means", emmeans(grid, ~ b * a))
  note(case, "pairs", jointly(contrast(emmeans(grid, ~ b | a), "later")))
  note(case, "reference", jointly(contrast(emmeans(grid, ~b), "trt.vs.ctrl1")))
  note(case, "weights", jointly(contrast(emmeans(grid, ~a), list(u = c(-2, 1, 1), v = c(0, -1, 1)))))
  if (family(fit)$link != "identity") {
    ratios <- contrast(regrid(emmeans(grid, ~a), "log"), "consec")
    note(case, "ratios", jointly(ratios, type = "response"))
  }
  # A central difference, from two settings of x.
  pair <- on_response(ref_grid(fit, at = list(x = mean(d$x) + c(-1e-4, 1e-4)), ...))
  note(case, "slopes", summary(contrast(emmeans(pair, ~ x | a), list(c(-5e3, 5e3))))[1:4])
}
terms <- "a * b + z + log(x) + a:x"
of <- function(response, more = "") as.formula(paste(response, "~", terms, more))
tight <- glm.control(1e-13, 200)
ask("gaussian", lm(of("y"), d))
ask("weighted", lm(of("y"), d, weights = w))
ask("robust", fit <- lm(of("y"), d), vcov. = sandwich::vcovHC(fit))
ask("gamma", glm(of("amount"), Gamma("log"), d, control = tight))
ask("inverse link", glm(of("amount"), Gamma(), d, control = tight))
# R's iterations diverge on the amounts themselves.
d$lifted <- d$amount + 1
ask("inverse_gaussian", glm(of("lifted"), inverse.gaussian("log"), d, control = tight))
fit <- glm(of("claims"), tweedie(1.5, 0), d, control = tight)
fit$family$link <- "log"
ask("tweedie", fit)
ask("poisson", glm(of("count"), poisson, d, control = tight))
ask("quasipoisson", glm(of("count"), quasipoisson, d, control = tight))
ask("negative_binomial", glm.nb(of("count"), d, control = tight))
# Without its offset, the fit gives rates for one unit.
fit <- glm(of("count"), poisson, d, offset = log(t), control = tight)
fit$call$offset <- fit$offset <- fit$model <- NULL
ask("exposure", fit)
ask("binomial", glm(of("event"), binomial, d, control = tight))
ask("probit", glm(of("event"), binomial("probit"), d, control = tight))
ask("trials", glm(of("cbind(hits, n - hits)"), quasibinomial, d, control = tight))
exact <- lmerControl(optimizer = "bobyqa", optCtrl = list(rhoend = 1e-10))
ask("split plot", lmer(of("crop", "+ (1 | block/a)"), d, control = exact))
ask("random slope", lmer(of("growth", "+ (x | unit)"), d, control = exact))
settled <- list(scale.est = "pearson", epsilon = 1e-10, newton = list(conv.tol = 1e-10))
smooth <- function(response, family) gam(
  as.formula(paste(response, "~ a * b + z + s(x, bs = 'cr')")), family, d,
  method = "REML", control = settled
)
ask("smooth", smooth("y", gaussian))
ask("smooth counts", smooth("count", poisson))
design <- svydesign(~unit, weights = ~w, data = d)
fit <- svyglm(of("y"), design)
ask("survey", fit, df = df.residual(fit))
fit <- svyglm(of("event"), design, family = quasibinomial, control = tight)
ask("binary survey", fit, df = df.residual(fit))

note("logged", "carried back", emmeans(lm(log(amount) ~ a + ns(x, 3), d), ~a, type = "response"))
ratios <- contrast(emmeans(lm(log(amount) ~ a + ns(x, 3), d), ~a), "later")
note("logged", "ratios carried back", jointly(ratios, type = "response"))

d$grade <- factor(d$grade, ordered = TRUE)
labelled <- list(
  ordinal = polr(grade ~ a + b + log(x), d, Hess = TRUE, control = list(reltol = 1e-14)),
  multinomial = multinom(grade ~ a + b + log(x), d, reltol = 1e-14, trace = FALSE)
)
for (case in names(labelled)) {
  means <- emmeans(labelled[[case]], ~ grade * a, mode = "prob", df = Inf)
  note(case, "label means", summary(means)[1:4])
  against_first <- as.data.frame(kronecker(rbind(-1, diag(2)), diag(3)))
  note(case, "label reference", jointly(contrast(means, against_first)))
}

timed <- list(
  cox = coxph(Surv(amount, status) ~ a * b + x, d),
  weibull = survreg(Surv(amount, status) ~ a * b + x, d),
  lognormal = survreg(Surv(amount, status) ~ a * b + x, d, dist = "lognormal")
)
for (case in names(timed)) {
  ratios <- contrast(emmeans(timed[[case]], ~a, df = Inf), "consec")
  note(case, "ratios", jointly(ratios, type = "response"))
}

# The limits of single rows.
first <- d[1:5, ]
rows <- function(case, link, error, inverse, slope, q) note(case, "rows", data.frame(
  estimate = inverse(link), SE = error * slope(link),
  lower = inverse(link - q * error), upper = inverse(link + q * error)
))
found <- predict(lm(of("y"), d, weights = w), first, se.fit = TRUE)
rows("weighted", found$fit, found$se.fit, identity, \(eta) 1, qt(0.975, found$df))
found <- predict(glm(of("event"), binomial, d, control = tight), first, se.fit = TRUE)
rows("binomial", found$fit, found$se.fit, plogis, dlogis, qnorm(0.975))
found <- predict(glm(of("count", "+ offset(log(t))"), poisson, d, control = tight), first, se.fit = TRUE)
rows("exposure", found$fit, found$se.fit, exp, exp, qnorm(0.975))
found <- predict(smooth("count", poisson), first, se.fit = TRUE)
rows("smooth counts", c(found$fit), c(found$se.fit), exp, exp, qnorm(0.975))
found <- predict(timed$weibull, first, type = "uquantile", p = 0.5, se.fit = TRUE)
rows("weibull", found$fit, found$se.fit, exp, exp, qnorm(0.975))
# As smooths, random effects have a joint covariance with the coefficients.
d$plot <- factor(plot)
d$blocks <- factor(d$block)
d$units <- factor(d$unit)
for (case in c("split plot", "crossed")) {
  more <- if (case == "crossed") "+ s(units, bs = 're')" else "+ s(plot, bs = 're')"
  formula <- of(if (case == "crossed") "I(crop + growth)" else "crop", paste(more, "+ s(blocks, bs = 're')"))
  found <- predict(gam(formula, data = d, method = "REML", control = settled), d[1:5, ], se.fit = TRUE)
  note(case, "rows", data.frame(estimate = c(found$fit), SE = c(found$se.fit)))
}
write.table(values, "r_values.tsv", sep = "\t", quote = FALSE, row.names = FALSE)
