"""Images and their gaps, from the table to the prediction."""

import numpy as np
import pytest
from entry_points import changed, reloaded
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import semireg
from semireg import SemiregError, SemiregWarning

TERM = "cnn(image, size=16, epochs=2, members=2)"


@pytest.fixture(scope="module")
def data():
    frame = semireg.datasets.simulate_lesions(120, size=16)[["image", "age", "malignant"]]
    frame = frame.assign(patient=np.arange(120) // 2)
    return changed(
        changed(changed(frame, "malignant", {0: None}), "age", {1: None}), "image", {2: None, 3: " "}
    )


@pytest.fixture(scope="module")
def fit(data):
    with pytest.warns(SemiregWarning, match="dropped 4 of 120"):
        return semireg.fit(f"malignant ~ . + {TERM}", data, "mle", groups="patient", progress=False)


def test_the_dot_leaves_out_image_outcome_and_groups(fit):
    assert list(fit.params.index) == ["Intercept", "age"]


def test_every_term_uses_one_set_of_rows(fit, data):
    assert "116 used, 4 dropped (missing: malignant 1, age 1, image 2)" in fit.summary().as_text()
    complete = semireg.fit(f"malignant ~ age + {TERM}", data[4:], "mle", groups="patient", progress=False)
    assert_array_equal(fit.fittedvalues, complete.fittedvalues)


def test_a_row_predicts_the_same_alone_in_a_batch_and_once_loaded(fit, data):
    batch, loaded = fit.predict(data, interval=True), reloaded(fit)
    assert batch["mean"].isna().tolist()[:5] == [False, True, True, True, False]
    assert_array_equal(loaded.predict(data, interval=True), batch)
    for row in (data.iloc[9], data.iloc[9].to_dict(), data[9:10]):
        assert_allclose(loaded.predict(row, interval=True), batch[9:10], rtol=1e-4)
    assert fit.predict(data[:0]).empty


def test_the_same_picture_gives_the_same_prediction(fit, data, tmp_path):
    picture = np.asarray(data.image[9])
    upright, turned = Image.fromarray(picture), Image.Exif()
    turned[0x0112] = 6
    upright.rotate(90).save(tmp_path / "turned.png", exif=turned)
    for kind in ("png", "tiff", "bmp", "webp"):
        upright.save(tmp_path / f"upright.{kind}", lossless=True)
    forms = [picture / 255, np.float32(picture / 255), picture.astype(np.uint16) * 257, upright]
    forms += [
        upright.convert("RGBA"),
        upright.convert("CMYK"),
        *tmp_path.iterdir(),
        f"{tmp_path}/upright.png ",
    ]
    assert_allclose(
        fit.predict({"image": forms, "age": 60}), fit.predict({"image": picture, "age": 60})[0], 1e-4
    )


def test_unreadable_files_are_listed_at_every_entry_point(fit, data, tmp_path):
    Image.fromarray(np.asarray(data.image[9])).save(tmp_path / "cut.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:200])
    (tmp_path / "empty.png").touch()
    bad = changed(
        data[4:], "image", {i: tmp_path / f"{n}.png" for i, n in enumerate(["cut", "empty", "absent"])}
    )
    formula = f"malignant ~ age + {TERM}"
    entries = [fit.predict, fit.evaluate, reloaded(fit).predict]
    entries += [
        lambda rows, f=f: f(formula, rows) for f in (semireg.fit, semireg.cross_validate, semireg.resample)
    ]
    for entry in entries:
        with pytest.raises(SemiregError, match=r"(?s)4.*cut.png.*5.*empty.png.*6.*absent.png"):
            entry(bad)


def test_images_outside_cnn_are_refused(data):
    with pytest.raises(SemiregError, match=r"write cnn\(image\)"):
        semireg.fit("malignant ~ age + image", data)
