"""A cnn() term that allows for unread confounding has more columns than its networks have outputs."""

from pandas.testing import assert_frame_equal

import semireg


def test_such_a_model_loads_and_predicts_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr("semireg.terms.cnn.NEGLIGIBLE", 0.0)
    data = semireg.datasets.simulate_lesions(300, size=16, correlation=0.6)
    fit = semireg.fit("malignant ~ age + cnn(image, size=16, members=3, epochs=3)", data, "mle")
    assert len(fit._state.model.terms[1].blocks) == 2
    fit.save(tmp_path / "model")
    loaded = semireg.load(tmp_path / "model")
    assert_frame_equal(loaded.predict(data[:5], interval=True), fit.predict(data[:5], interval=True))
