from dataclasses import astuple

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage
from sklearn.metrics import roc_auc_score

from semireg.datasets import simulate_lesions
from semireg.errors import SemiregError
from semireg.vision.novelty import ImageProfile
from semireg.vision.reading.form import ImageForm
from semireg.vision.reading.images import read_images


def lesions(n, seed, size=16):
    return np.stack(simulate_lesions(n, seed, size).image)


def noise(n, size):
    return np.random.default_rng(0).integers(256, size=(n, size, size, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def profile():
    return ImageProfile.learn(lesions(1200, 0), None, 0)


@pytest.mark.parametrize("size", [4, 7])
def test_the_smallest_images_are_scored(size):
    images = lesions(400, 0, 8)[:, :size, :size]
    small = ImageProfile.learn(images[:300], None, 0)
    assert np.median(small.score(images[300:])) < 1 < small.score(noise(20, size)).min()


def test_about_four_percent_of_new_rows_are_flagged(profile):
    assert 0.02 < np.mean(profile.score(lesions(2000, 1)) > 1) < 0.06


def test_changed_and_unrelated_pictures_are_flagged(profile):
    images = lesions(100, 1)
    for strange in (noise(100, 16), images // 2, np.roll(images, 5, axis=1), images[..., ::-1], 0 * images):
        assert np.mean(profile.score(strange) > 1) > 0.95


def test_a_row_scores_the_same_alone(profile):
    images = lesions(1100, 1)
    alone = [profile.score(images[row : row + 1])[0] for row in (0, 500, 1099)]
    np.testing.assert_allclose(alone, profile.score(images)[[0, 500, 1099]], rtol=1e-9)
    assert profile.score(images[:0]).shape == (0,)


def test_the_seed_fixes_the_profile_and_it_holds_no_rows(profile):
    again = ImageProfile.learn(lesions(1200, 0), None, 0)
    np.testing.assert_equal(astuple(again), astuple(profile))
    assert all(1200 not in np.shape(field) for field in astuple(profile))


def test_copies_of_a_lesion_are_held_out_together():
    images, new = np.repeat(lesions(100, 0), 4, axis=0), lesions(500, 1)
    whole, split = (ImageProfile.learn(images, groups, 0) for groups in (np.arange(400) // 4, None))
    assert np.mean(whole.score(new) > 1) < 0.08
    assert np.mean(split.score(new) > 1) > 0.2


def test_ten_training_images_are_enough_on_average():
    new = lesions(200, 99)
    rates = [np.mean(ImageProfile.learn(lesions(10, s), None, s).score(new) > 1) for s in range(30)]
    assert np.mean(rates) < 0.07


@pytest.mark.parametrize("size", [8, 9, 31, 512])
@pytest.mark.parametrize("channels", [[0, 1, 2], [1, 1, 1]], ids=["colour", "grey"])
def test_any_size_in_colour_or_grey(size, channels):
    images = lesions(10, 0, size)[..., channels]
    learnt = ImageProfile.learn(images, np.zeros(10, int), 0)
    assert learnt.score(images).max() < 1 < learnt.score(noise(2, size)[..., channels]).min()


def test_identical_training_images():
    images = np.zeros((10, 8, 8, 3), np.uint8)
    learnt = ImageProfile.learn(images, None, 0)
    assert learnt.score(images).max() < 1 < learnt.score(noise(2, 8)).min()


def test_one_image_is_too_few():
    with pytest.raises(SemiregError, match="two training images"):
        ImageProfile.learn(lesions(1, 0), None, 0)


def test_real_lesions(shared_data):
    folder = shared_data / "ham10000"
    table = pd.read_csv(folder / "lesions.csv")
    train, test = (
        table[table.split == name].sample(n, random_state=0) for name, n in (("train", 2000), ("test", 600))
    )
    seen, new = (
        read_images(np.array([folder / name for name in part.image]), ImageForm(128), part.index, False)
        for part in (train, test)
    )
    learnt = ImageProfile.learn(seen, pd.factorize(train.lesion_id)[0], 0)
    ordinary = learnt.score(new)
    assert np.mean(ordinary > 1) <= 0.07
    turned = ndimage.rotate(new[:100], 20, (1, 2), reshape=False, order=1, mode="nearest")
    altered = (turned[:, ::-1] * 1.1).clip(0, 255).astype(np.uint8)
    for strange, least in ((noise(100, 128), 0.98), (altered, 0.85)):
        assert roc_auc_score(np.arange(700) >= 600, np.r_[ordinary, learnt.score(strange)]) >= least
