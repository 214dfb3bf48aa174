"""``Classifier`` and ``Regressor``: semireg's models as scikit-learn estimators."""

from collections.abc import Iterable
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, assert_all_finite
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from semireg import api
from semireg.data.labels import label
from semireg.data.source import Data, Source, is_table
from semireg.data.table import which_rows
from semireg.errors import SemiregError, listing
from semireg.families import FAMILIES, Family
from semireg.terms.linear_prior import Prior
from semireg.util.arrays import Array, Device

__all__ = ["Classifier", "Regressor"]


class _Estimator(BaseEstimator):
    def __init__(
        self,
        formula: str = "~ .",
        method: api.MethodChoice = "tmvi",
        *,
        family: str | type[Family] | None = None,
        prior: Prior = None,
        groups: str | None = None,
        missing: api.Missing = "raise",
        imputations: int | None = None,
        device: Device = None,
        seed: int = 0,
    ) -> None:
        self.formula = formula
        self.method = method
        self.family = family
        self.prior = prior
        self.groups = groups
        self.missing = missing
        self.imputations = imputations
        self.device = device
        self.seed = seed

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.missing == "impute"
        return tags

    def _frame(self, X: Data | ArrayLike, reset: bool) -> pd.DataFrame:
        """A table keeps its columns' kinds. An array is numbers, named as in fitting or else x0, x1, ..."""
        is_unnamed = issparse(X) or (isinstance(X, pd.DataFrame) and X.columns.inferred_type == "integer")
        if is_table(X) and not is_unnamed:
            source = Source(X)
            frame = X if isinstance(X, pd.DataFrame) else source.frame(source.names)
            return validate_data(self, frame, reset=reset, skip_check_array=True)
        values = check_array(
            X,
            ensure_all_finite="allow-nan" if self.missing != "raise" else True,
            ensure_min_samples=2 if reset else 1,
            estimator=self,
        )
        validate_data(self, values, reset=reset, skip_check_array=True)
        names = getattr(self, "feature_names_in_", [f"x{j}" for j in range(values.shape[1])])
        return pd.DataFrame(values, columns=names)

    def _target(self, y: ArrayLike | None) -> Array:
        if y is None:
            raise SemiregError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        values = column_or_1d(y, warn=True)
        assert_all_finite(values, input_name="y")
        return values

    def _fit(
        self,
        frame: pd.DataFrame,
        y: Array | pd.Categorical,
        weights: ArrayLike | None,
        family: type[Family],
        event: str | None,
    ) -> None:
        if not isinstance(self.formula, str) or "~" in (terms := self.formula.strip().removeprefix("~")):
            raise SemiregError(
                f"the outcome is y, so write the formula as '~ age + sex', not {self.formula!r:.200}."
            )
        check_consistent_length(frame, y, weights)
        outcome, weight = _unused("y", frame), _unused("sample_weight", frame)
        data, are_counts = frame.assign(**{outcome: y}), None
        if weights is not None:
            data[weight] = column_or_1d(weights, dtype=np.float64, input_name="sample_weight")
            if not data[weight].any():
                raise SemiregError("sample_weight is zero in every row.")
            are_counts = bool((data[weight] % 1 == 0).all())
        self.result_ = api.fit(
            f"{outcome} ~ {terms.strip()}",
            data,
            self.method,
            family=family,
            event=event,
            weights=weight if are_counts else None,
            sampling_weights=weight if are_counts is False else None,
            prior=self.prior,
            groups=self.groups,
            missing=self.missing,
            imputations=self.imputations,
            device=self.device,
            seed=self.seed,
            progress=False,
        )

    def _predictions(self, X: Data | ArrayLike) -> Array:
        check_is_fitted(self)
        found = self.result_.predict(self._frame(X, reset=False))
        if (lacking := pd.DataFrame(found).isna().any(axis=1).to_numpy()).any():
            raise SemiregError(
                f"a predictor is NaN in {which_rows(found.index, lacking)}. Fit with missing='impute'."
            )
        return found.to_numpy(copy=True)


class Classifier(ClassifierMixin, _Estimator):
    """A model of two or more classes.

    Args:
        formula: The terms, such as ``"~ age + s(size) + cnn(image)"``. The default is every column.
        method: As for ``semireg.fit``, like the arguments that are not listed here.
        family: By default ``"bernoulli"`` for two classes, and else ``"multinomial"``. Under ``"ordinal"``
            the classes are numbers, or an ordered Categorical.
        groups: A column of ``X`` that names the patient. It does not affect scikit-learn's own splits.
        missing: By default a missing value is an error. ``"impute"`` also predicts incomplete rows.

    Attributes:
        result_: The ``semireg.Fit``, with its odds ratios and summary.
        classes_: The classes, sorted. With two, the second is the event.
    """

    def fit(self, X: Data | ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Whole numbers in ``sample_weight`` count observations, and any others are sampling weights."""
        frame, values = self._frame(X, reset=True), self._target(y)
        check_classification_targets(values)
        self.classes_, codes = np.unique(values, return_inverse=True)
        names = _class_names(self.classes_)
        if "" in names or len(set(names)) < len(names):
            found = listing(map(repr, self.classes_.tolist()))
            raise SemiregError(f"y has classes that are blank or differ only in spacing: {found}.")
        family = FAMILIES.choose(self.family or ("multinomial" if len(names) > 2 else "bernoulli"))
        if not (family.predicts_risk or family.calibration_link is None):
            raise SemiregError(f"family={family.name!r} predicts no classes. For a mean, use Regressor.")
        is_ordered = isinstance(kind := getattr(y, "dtype", None), pd.CategoricalDtype) and kind.ordered
        outcome = pd.Categorical.from_codes(codes, names, is_ordered or values.dtype.kind in "biuf")
        if isinstance(kind, pd.CategoricalDtype) and is_ordered:
            outcome = outcome.reorder_categories(
                [name for name in _class_names(kind.categories) if name in names]
            )
        self._fit(frame, outcome, sample_weight, family, names[-1] if family.predicts_risk else None)
        return self

    def predict_proba(self, X: Data | ArrayLike) -> Array:
        """A column for each of ``classes_``."""
        found, family = self._predictions(X), self.result_._state.model.family
        by_name = pd.DataFrame(
            family.class_probabilities(found.reshape(len(found), -1)), columns=family.class_names
        )
        # A class whose rows all had no weight was never seen.
        return by_name.reindex(columns=_class_names(self.classes_), fill_value=0.0).to_numpy(copy=True)

    def predict(self, X: Data | ArrayLike) -> Array:
        """The most probable class."""
        most_probable = self.predict_proba(X).argmax(1)
        return self.classes_[most_probable]


class Regressor(RegressorMixin, _Estimator):
    """A model of a measurement or a count. The arguments are those of ``Classifier``.

    ``family`` is ``"gaussian"`` by default, and may be ``"poisson"`` or ``"negbinomial"``.

    Attributes:
        result_: The ``semireg.Fit``.
    """

    def fit(self, X: Data | ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """``sample_weight`` is as in ``Classifier.fit``."""
        family = FAMILIES.choose(self.family or "gaussian")
        if family.calibration_link is None:
            raise SemiregError(
                f"family={family.name!r} predicts no single mean. For classes, use Classifier."
            )
        self._fit(self._frame(X, reset=True), self._target(y), sample_weight, family, None)
        return self

    def predict(self, X: Data | ArrayLike) -> Array:
        """The predicted mean."""
        return self._predictions(X)


def _class_names(classes: Iterable[object]) -> list[str]:
    """As a fit names them, without stray spaces."""
    return [label(str(name)) for name in classes]


def _unused(name: str, frame: pd.DataFrame) -> str:
    while name in frame.columns:
        name += "_"
    return name
