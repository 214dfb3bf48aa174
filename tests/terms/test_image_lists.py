"""Several images in a row."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from entry_points import reloaded
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from sklearn.metrics import roc_auc_score

import semireg
from semireg import SemiregError
from semireg.data.cells import to_images
from semireg.vision.networks.hardware import Feed
from semireg.vision.reading import images as reading
from semireg.vision.reading.lists import ImageLists, row_links

QUICK = "y ~ age + cnn(images, size=8, members=2, epochs=2{})"


def spotted(rows, seed):
    """1 to 6 noisy images a row. With the outcome, the first has a spot."""
    rng, cells = np.random.default_rng(seed), []
    y = rng.random(rows) < 0.5
    for outcome in y:
        images = rng.integers(60, 140, (rng.integers(1, 7), 8, 8), dtype=np.uint8)
        down, across = rng.integers(6, size=2)
        images[0, down : down + 3, across : across + 3] += np.uint8(70 * outcome)
        cells.append(list(images))
    return pd.DataFrame({"images": cells, "y": y, "age": rng.normal(60, 10, rows)})


def backwards(data):
    return data.assign(images=[images[::-1] for images in data.images])


@pytest.fixture(scope="module")
def fit():
    data = spotted(200, 0)
    data.loc[:5, "y"] ^= True  # so that the images do not separate the classes
    return semireg.fit("y ~ age + cnn(images, size=8, members=3)", data)


@pytest.fixture(scope="module")
def new():
    return spotted(200, 1)


def test_the_telling_image_is_found_and_gets_the_share(fit, new):
    assert roc_auc_score(new.y, fit.predict(new)) > 0.97
    parts = fit.image_shares(new)
    assert_allclose(parts.share.groupby("row").sum(), 1)
    crowded = new.index[new.y & (new.images.map(len) > 3)]
    assert parts.share.loc[crowded, 0].mean() > 0.6
    assert (parts.effect.loc[crowded].groupby("row").idxmax().str[1] == 0).mean() > 0.9


def test_an_images_effect_is_that_of_a_row_with_no_other(fit, new):
    images = max(new.images, key=len)
    alone = fit.predict({"images": images, "age": [60] * len(images)}, which="linear")
    effects = fit.image_shares(pd.DataFrame({"images": [None, images]})).effect.loc[1]
    assert_allclose(effects - effects.mean(), alone - alone.mean(), atol=1e-3)
    assert fit.image_shares(new[:0]).empty


def test_order_and_company_change_nothing(fit, new):
    together = fit.predict(new, interval=True)
    assert_array_equal(reloaded(fit).predict(backwards(new), interval=True), together)
    row = new.images.map(len).idxmax()
    for alone in (new[row : row + 1], new.iloc[row], new.iloc[row].to_dict()):
        assert_allclose(fit.predict(alone, interval=True), together[row : row + 1], rtol=1e-4)
    shares = fit.image_shares(new[row : row + 1]).to_numpy()
    assert_array_equal(fit.image_shares(backwards(new)[row : row + 1]), shares[::-1])


@pytest.mark.parametrize(
    "options", ["", ", last_layer='joint'", ", last_layer='fixed'", ", backbone=net, frozen=True"]
)
def test_order_changes_no_fit_in_memory_or_from_the_cache(options, monkeypatch):
    data, net = spotted(100, 0), torch.nn.Conv2d(3, 4, 3)  # noqa: F841
    expected = semireg.fit(QUICK.format(options), data).predict(data)
    monkeypatch.setattr(reading, "LARGE_IN_MEMORY_BYTES", 0)
    assert_array_equal(semireg.fit(QUICK.format(options), backwards(data)).predict(data), expected)


def test_a_model_of_single_images_averages_a_list(new):
    single = semireg.fit(QUICK.format(""), new.assign(images=[images[0] for images in new.images]))
    each = single.predict(new[:9].explode("images"), which="linear")
    assert_allclose(single.predict(new[:9], which="linear"), each.groupby(level=0).mean(), atol=1e-4)


def test_lists_as_tables_hold_them(fit, new, tmp_path):
    paths = [str(tmp_path / f"{number}.png") for number in range(3)]
    images = max(new.images, key=len)[:3]
    for path, image in zip(paths, images, strict=True):
        Image.fromarray(image).save(path)
    forms = [images, tuple(paths), set(paths), np.array(paths), pd.Series(paths), [None, *paths, np.nan, " "]]
    risks = fit.predict({"images": [*forms, [], [None]], "age": 60})
    assert_allclose(risks, [risks[0]] * len(forms) + [np.nan] * 2, rtol=1e-5)
    table = pl.DataFrame({"images": [paths, paths[:1]], "age": 60})
    table.write_parquet(tmp_path / "table")
    for data in (
        table,
        pd.read_parquet(tmp_path / "table"),
        pd.read_parquet(tmp_path / "table", dtype_backend="pyarrow"),
    ):
        assert fit.predict(data)[0] == pytest.approx(risks[0], rel=1e-5)


def test_nested_numbers_are_one_picture():
    picture = np.zeros((4, 4, 3), int)
    cells = to_images(pd.Series([picture.tolist(), picture[..., 0].tolist(), list(picture[..., 0])]))
    assert not any(isinstance(cell, tuple) for cell in cells)


def test_mistakes_name_the_row_and_the_image(fit, new):
    image = new.images[0][0]
    with pytest.raises(SemiregError, match=r"row b, image 2 of 2: 'absent.png' does not exist"):
        fit.predict(pd.DataFrame({"images": [image, [image, "absent.png"]], "age": 60}, ["a", "b"]))
    with pytest.raises(SemiregError, match=r"at most 500 images.*10,000 in row 1"):
        fit.predict({"images": [[image], ["absent.png"] * 10_000], "age": 60})


def test_one_strange_image_flags_its_row(fit, new):
    assert fit.novelty(new).flag.mean() < 0.1
    blank = np.zeros((8, 8), np.uint8)
    assert fit.novelty(new.assign(images=[[*images, blank] for images in new.images])).flag.all()


def test_saliency_shows_each_image_with_its_share(fit, new):
    row = new[new.y & (new.images.map(len) == 4)][:1]
    axes = fit.plot_saliency(row)
    assert axes.shape == (4, 2)
    assert axes[0, 1].get_title() == f"Image 1: share {fit.image_shares(row).share.iloc[0]:.0%}"
    assert_array_equal(axes[2, 0].images[0].get_array()[..., 0], row.images.iloc[0][2])
    peaks = [panel.images[1].get_array().max() for panel in axes[:, 1]]
    assert peaks[0] == 1 > max(peaks[1:])


def test_rows_that_share_any_image_are_linked():
    codes = np.array([0, 1, 1, 2, 3, 2, 4, *range(5, 20)])
    links = row_links(ImageLists.of(codes.reshape(-1, 1, 1, 1), np.array([2, 2, 1, 2, 15])))
    assert links[0] == links[1] == links[3]
    assert len(set(links)) == 3


@pytest.mark.parametrize("seed", range(3))
def test_a_batch_holds_exactly_its_rows_images_in_few_shapes(seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 9, 600)
    feed = Feed(ImageLists.of(np.arange(600).repeat(counts)[:, None], counts), torch.device("cpu"))
    batches = list(feed.batches(rng.permutation(600), 20))
    for rows, images, membership in batches:
        assert_array_equal(membership.long() @ images[:, 0], rows.numpy() * counts[rows.numpy()])
        assert len(images) <= feed.most_images(30)
    assert len({len(images) for _, images, _ in batches}) <= 5


def test_cross_validation_takes_lists():
    result = semireg.cross_validate(QUICK.format(""), spotted(60, 0), folds=2)
    assert np.isfinite(result.predictions).all()
