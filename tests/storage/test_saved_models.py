import numpy as np
import pytest
from numpy.testing import assert_allclose
from saved_models import FOLDER, MODELS, new_rows, results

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


@pytest.mark.filterwarnings("ignore::semireg.SemiregWarning")
def test_a_model_of_format_1_still_judges_each_pictures_depth():
    fit, rows = semireg.load(FOLDER / "cnn-format1.semireg"), new_rows()
    twelve_bit = [np.rint(image / 255 * 4095).astype(np.uint16) for image in rows.image]
    assert_allclose(fit.predict(rows.assign(image=twelve_bit)), fit.predict(rows))
