"""Accuracy on HAM10000's test split, and the time to fit beside that of the paper's recipe.

    SEMIREG_DATA=folder python benchmarks/ham10000.py [default] [dihedral] [resnet18]
    SEMIREG_DATA=folder python benchmarks/ham10000.py diagnosis

The paper's recipe is three nets for 50 epochs, projected from batches that are timed in the same run.
`diagnosis` fits all seven classes, and then the binary outcome with the same terms.
"""

import os
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from scipy.special import log_expit
from sklearn.metrics import roc_auc_score
from training import paper_speed

import semireg

TERMS = {
    "default": "cnn(image)",
    "dihedral": "cnn(image, augment='dihedral')",
    "resnet18": "cnn(image, backbone='resnet18', augment='dihedral')",
}


def diagnosis(train, test, term="cnn(image)"):
    seconds = {}
    for outcome, family in (("diagnosis", "multinomial"), ("malignant", "bernoulli")):
        start = time.process_time()
        fit = semireg.fit(f"{outcome} ~ age + sex + site + {term}", train, family=family, groups="lesion_id")
        seconds[outcome] = time.process_time() - start
        print(fit.evaluate(test), f"{seconds[outcome]:.0f} s", sep="\n", flush=True)
    print(f"Seven classes take {seconds['diagnosis'] / seconds['malignant']:.2f} times as long as two.")


def read_splits():
    folder = Path(os.environ["SEMIREG_DATA"]) / "ham10000"
    data = pd.read_csv(folder / "lesions.csv").dropna(subset="age")
    data["image"] = [str(folder / path) for path in data.image]
    return data[data.split == "train"], data[data.split == "test"]


def main(names):
    train, test = read_splits()
    if names == ["diagnosis"]:
        diagnosis(train, test)
        return
    sample = np.stack([Image.open(path) for path in train.image[:384]])
    paper = 3 * 50 * len(train) / paper_speed(sample, train.malignant[:384].to_numpy())
    for name in names:
        start = time.process_time()
        fit = semireg.fit(f"malignant ~ age + {TERMS[name]}", train, groups="lesion_id")
        seconds = time.process_time() - start
        logit = fit.predict(test).pipe(lambda risk: np.log(risk / (1 - risk)))
        slope = semireg.fit("malignant ~ logit", test.assign(logit=logit), "mle").params["logit"]
        ratio = fit.odds_ratios(per={"age": 10}).loc["age"]
        print(
            f"{name}: AUC {roc_auc_score(test.malignant, logit):.4f},",
            f"log score {log_expit(logit * (2 * test.malignant - 1)).mean():.4f},",
            f"calibration slope {slope:.3f},",
            "odds ratio for 10 years {:.2f} [{:.2f}, {:.2f}],".format(*ratio),
            f"{seconds:.0f} s against {paper:.0f} s for the paper's recipe (1/{paper / seconds:.0f})",
            flush=True,
        )


if __name__ == "__main__":
    warnings.simplefilter("always", semireg.SemiregWarning)
    main(sys.argv[1:] or list(TERMS))
