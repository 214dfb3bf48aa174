"""Fit the headline formula to simulated lesions, and compare the result with the truth."""

import matplotlib.pyplot as plt
import numpy as np

import semireg

data = semireg.datasets.simulate_lesions(4000)
train, test = data.iloc[:3000], data.iloc[3000:]

fit = semireg.fit("malignant ~ age + sex + cnn(image, size=32)", train, method="tmvi")
print(fit.summary())

ratios, truth = fit.odds_ratios(per={"age": 10}), data.attrs["truth"]
ratios["true"] = np.exp([10 * truth["age"], truth["sex[T.male]"]])
print("\nOdds ratios, for age per 10 years:", ratios.round(2), sep="\n")
print("\nOn 1,000 new lesions:", fit.evaluate(test).round(3), sep="\n")

figure = plt.figure(figsize=(10, 7.5), layout="constrained")
top, bottom = figure.subfigures(2, height_ratios=(1, 2))
roc, calibration = bottom.subplots(1, 2)
fit.plot_forest(per={"age": 10}, ax=top.subplots())
fit.plot_roc(test, ax=roc)
fit.plot_calibration(test, ax=calibration)
figure.savefig("demo.png", dpi=90)
print("\nWrote demo.png")
