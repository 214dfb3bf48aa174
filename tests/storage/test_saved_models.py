import numpy as np
import pytest
from numpy.testing import assert_allclose
from saved_models import FOLDER, MODELS, results

import semireg
from semireg.storage.archive import FORMAT


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.semireg")), ids=lambda path: path.stem)
def test_a_kept_model_opens_and_predicts_as_it_did(path):
    fit = semireg.load(path)
    tolerance = 1e-3 if "cnn(" in fit.formula else 1e-7  # networks compute in float32
    assert_allclose(results(fit), np.loadtxt(path.with_suffix(".txt")), rtol=tolerance)
    assert "Converged" in str(fit.summary())


@pytest.mark.parametrize("name", MODELS)
def test_each_kind_is_kept_in_the_current_format(name):
    assert (FOLDER / f"{name}-format{FORMAT}.semireg").exists()
