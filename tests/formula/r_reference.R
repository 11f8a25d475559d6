# Writes r_data.csv (simulated) and r_values.tsv. Run it in this folder: Rscript r_reference.R
library(splines)
set.seed(1)
n <- 84
d <- data.frame(
  age = round(runif(n, 20, 70)), dose = round(rgamma(n, 4), 2), z = round(rnorm(n), 2),
  cyl = sample(c(4, 6, 8), n, TRUE), plan = sample(c("basic", "Plus", "top"), n, TRUE),
  smoker = runif(n) < 0.4, years = round(runif(n, 0.5, 3), 1),
  Sepal.Length = round(rnorm(n, 6), 1), `blood pressure` = round(rnorm(n, 120, 10)),
  gappy = replace(round(rnorm(n), 2), c(3, 17, 40, 41), NA), year = sample(1990:2020, n, TRUE),
  day = as.Date("2020-01-01") + sample(900, n), check.names = FALSE
)
# The last four rows are the new ones, and two of them lie beyond the fitted ages.
d$age[83:84] <- c(15, 78)
d$y <- round(with(d, 9 + sin(age / 9) + log(dose) + z * smoker + (plan == "top") + rnorm(n)), 3)
d$visits <- rpois(n, with(d, years * exp(0.02 * age + 0.3 * z)))
d$ill <- ifelse(runif(n) < plogis(d$z), "Yes", "no")
write.csv(d, "r_data.csv", row.names = FALSE, quote = FALSE)
d[c("plan", "ill")] <- list(factor(d$plan, c("basic", "Plus", "top")), factor(d$ill, c("no", "Yes")))
new <- d[81:84, ]
d <- d[1:80, ]

formulas <- list(gaussian = c(
  "y ~ age + plan",
  "y ~ . - visits - ill",
  "y ~ age * plan + smoker",
  "y ~ (age + z + plan)^2",
  "y ~ plan/dose - 1",
  "y ~ plan + z %in% plan",
  "y ~ 0 + plan:smoker + age:z",
  "y ~ age + I(age^2) + I(1/dose)",
  "y ~ Sepal.Length * `blood pressure`",
  "log(y) ~ log(dose) + sqrt(age) + abs(z)",
  "sqrt(y) ~ log1p(dose) + log2(age) + log10(years) + exp(z)",
  "y ~ 0 + log(dose, 2) + offset(z) + offset(log(age, base = 3))",
  "y ~ factor(cyl) * scale(dose)",
  "y ~ 0 + scale(age) + scale(dose, center = FALSE) + scale(z, scale = FALSE)",
  "y ~ 0 + poly(age, 3) + poly(dose, degree = 2, raw = TRUE)",
  "y ~ poly(z, 2):plan",
  "y ~ ns(age, df = 4) + gappy",
  "y ~ ns(gappy, 3) + scale(gappy):z",
  "y ~ ns(age, knots = c(35, 50), Boundary.knots = c(25, 65)) * smoker",
  "y ~ 0 + ns(age, df = 4, intercept = TRUE)",
  "y ~ ns(dose, knots = quantile(dose, c(0.3, 0.6)))",
  "y ~ bs(age, df = 5) + gappy",
  "y ~ bs(age, knots = c(40, 55), degree = 1) + bs(log(dose))",
  "y ~ 0 + bs(age, df = 6, degree = 2, intercept = TRUE, Boundary.knots = c(10, 80))",
  "y ~ I(age > 40 & z < 0) + I(!smoker | cyl == 4) + (dose > 4) + I(cyl %in% c(4, 8))",
  "y ~ I((age > 40) + (z > 0)) + I(age %% 7) + I(age %/% 10) + I(-z^2) + I(smoker * dose)",
  "y ~ pmax(age - 45, 0) + pmin(z, 1) + ifelse(is.na(gappy), 0, gappy) + is.na(gappy)",
  "y ~ sin(2 * pi * age / 50) + cos(z) + tan(z / 3) + floor(dose) + ceiling(years) + round(z)",
  "y ~ sign(z) + expm1(z) + as.numeric(smoker) + as.factor(cyl) + relevel(plan, ref = 'top')",
  "y ~ factor(cyl, c(8, 6, 4), labels = c('big', 'mid', 'small')) + factor(plan, ordered = TRUE)",
  "y ~ day + year + I(year^2)",
  "I(y - z) ~ z + dose",
  "1 / y ~ dose",
  "y ~ cut(age, c(10, 35, 50, 80)) + cut(z, c(-Inf, 0, Inf), labels = c('low', 'high'))",
  "y ~ cut(age, seq(10, 90, by = 20), right = FALSE) + cut(year, 199:202 * 10, FALSE, TRUE)",
  "y ~ cut(cyl, seq(from = 4, to = 8, length.out = 3), include.lowest = TRUE, right = FALSE)",
  "y ~ interaction(plan, smoker) + interaction(cyl, z > 0):dose",
  "y ~ 0 + poly(age, z, degree = 2)",
  "y ~ 0 + poly(dose, z, years, degree = 2, raw = TRUE)",
  "y ~ I(dose * cyl %in% c(4, 8)) + I(z + age %in% 30:45 / 2) + I(-age %% 7) + I(2 * age %/% 3^2)",
  "y ~ I(!cyl %in% -1:2^2) + I(age %% 10 %in% 1:3) + ns(dose, knots = 3:5) + I(z + 2 %in% 1:3)",
  "y ~ qlogis(years / 4) + plogis(z) + qnorm(years / 4) + pnorm(z) + asin(years / 3) + asinh(dose)"
), poisson = c(
  "visits ~ age + plan + offset(log(years))",
  "visits ~ ns(age, 3) + z * smoker + offset(log(years))"
), binomial = c(
  "ill ~ z + factor(cyl)",
  "relevel(ill, 'Yes') ~ poly(z, 2)",
  "I(y > 10.5) ~ log(dose) + smoker"
), gamma = "y ~ log(dose) + plan")

calls <- c(gaussian = "gaussian", poisson = "poisson", binomial = "binomial", gamma = "Gamma('log')")
rows <- "family\tformula\tpredictions\tR"
for (family in names(formulas)) for (formula in formulas[[family]]) {
  line <- sprintf(
    "predict(glm(%s, %s, d, epsilon = 1e-14), new, type = 'response')", formula, calls[family]
  )
  values <- sprintf("%.12g", suppressWarnings(eval(parse(text = line))))
  rows <- c(rows, paste(family, formula, paste(values, collapse = " "), line, sep = "\t"))
}
writeLines(rows, "r_values.tsv")
