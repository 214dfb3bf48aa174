"""What a saved file holds, and which files ``load`` refuses."""

import io
import json
import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest
from entry_points import clinic, mle, reloaded
from fuzz import pack, places, unpack
from numpy.testing import assert_array_equal
from PIL import Image

import semireg
from semireg import SemiregError
from semireg.storage import archive

DATA = clinic()


@pytest.fixture
def path(tmp_path):
    mle("y ~ np.log(age) + s(dose) + site", DATA).save(tmp_path / "model")
    return tmp_path / "model"


def edited(path, key, change):
    """Change the last entry with this key, and keep the checksum right."""
    manifest, arrays = unpack(path)
    owner = [owner for owner, name in places(manifest) if name == key][-1]
    owner[key] = change(owner[key])
    path.write_bytes(pack(manifest, arrays))
    return path


def test_a_file_holds_no_patient(tmp_path):
    data = semireg.datasets.simulate_lesions(90, size=8).set_axis([f"secret-row-{i}" for i in range(90)])
    paths = [tmp_path / f"secret-image-{i}.png" for i in range(90)]
    for picture, file in zip(data.image, paths, strict=True):
        Image.fromarray(picture).save(file)
    data = data.assign(image=paths, patient=[f"secret-patient-{i // 3}" for i in range(90)])
    data["age"] += np.random.default_rng(0).random(90)
    formula = "malignant ~ age + sex + cnn(image, size=8, epochs=1, members=2) + (1 | patient)"
    fit = semireg.fit(formula, data, "mle", groups="patient", progress=False)
    fit.save(tmp_path / "model")
    content, manifest = (tmp_path / "model").read_bytes(), unpack(tmp_path / "model")[0]
    assert b"secret" not in content
    assert not any({90, 30} & set(owner[key]) for owner, key in places(manifest) if key == "shape")
    inner = data.age.sort_values()[1:-1]  # the range is kept, to warn of extrapolation
    assert not any(repr(age).encode() in content or np.float64(age).tobytes() in content for age in inner)
    loaded = semireg.load(tmp_path / "model")
    assert loaded.summary().as_text() == fit.summary().as_text()
    assert_array_equal(loaded.predict(data), fit.predict(data))
    with pytest.raises(SemiregError, match="no training rows"):
        loaded.predict()
    with pytest.raises(SemiregError, match="groups=True"):
        loaded.predict(data, conditional=True)


def test_load_asks_for_the_callers_function_by_name():
    def decades(age):
        return age // 10

    fit = semireg.fit("y ~ decades(age) + s(decades(age * dose))", DATA, "mle")
    for provide in (None, {"decades": 10}, {"other": decades}):
        with pytest.raises(SemiregError, match=r"provide=\{'decades': decades\}"):
            reloaded(fit, provide)
    assert_array_equal(reloaded(fit, {"decades": decades}).predict(DATA), fit.predict(DATA))


def test_load_asks_for_the_callers_network_by_name():
    from torch import nn

    data, net = semireg.datasets.simulate_lesions(60, size=8), nn.Conv2d(3, 4, 3)
    fit = semireg.fit("malignant ~ cnn(image, size=8, backbone=net, epochs=1)", data, "mle", progress=False)
    with pytest.raises(SemiregError, match=r"provide=\{'net': net\}"):
        reloaded(fit)
    assert_array_equal(reloaded(fit, {"net": net}).predict(data), fit.predict(data))


@pytest.mark.parametrize(
    "code",
    [
        "open({file!r}, 'w')",
        "__import__('pathlib').Path({file!r}).touch()",
        "np.save({file!r}, Q('dose'))",
        "Q('dose').tofile({file!r})",
        "pd.DataFrame(Q('dose')).to_csv({file!r})",
        "np.log(Q('dose'), open({file!r}, 'w'))",
        "I(Q('dose'), x=[open({file!r}, 'w') for _ in 'a'])",
        "(lambda: open({file!r}, 'w'))()",
        "Q('dose').__class__.__base__",
        "f'{{Q(\"dose\")}}'",
    ],
)
def test_a_stored_formula_cannot_run_code(code, path):
    edited(path, "source", lambda _: code.format(file=str(path.with_name("ran"))))
    with pytest.raises(SemiregError, match="code that semireg does not run"):
        semireg.load(path)
    assert list(path.parent.iterdir()) == [path]


class Touch:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


def test_nothing_is_unpickled(path):
    (manifest, arrays), payload = unpack(path), pickle.dumps(Touch(path.with_name("ran")))
    next(owner for owner, key in places(manifest) if key == "dtype")["dtype"] = "|O"
    for content in (payload, pack(manifest, [payload, *arrays[1:]])):
        path.write_bytes(content)
        with pytest.raises(SemiregError, match="not a semireg model"):
            semireg.load(path)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("name", ["os.system", "local-dir:.", "../resnet18", "vit_huge_patch14_224"])
def test_a_stored_network_name_reaches_nothing_else(name, tmp_path):
    data = semireg.datasets.simulate_lesions(60, size=8)
    fit = semireg.fit("malignant ~ cnn(image, size=8, epochs=1, members=1)", data, "mle", progress=False)
    fit.save(tmp_path / "model")
    with pytest.raises(SemiregError, match=r"timm model's name|could not be loaded|do not fit the network"):
        semireg.load(edited(tmp_path / "model", "backbone", lambda _: name)).predict(data)


def test_a_newer_format_asks_for_an_upgrade(path):
    with pytest.raises(SemiregError, match="Upgrade semireg"):
        semireg.load(edited(path, "format", lambda number: number + 1))


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-30],
        lambda content: content[: len(content) // 2],
        lambda content: content[:100_000] + bytes([content[100_000] ^ 1]) + content[100_001:],
        lambda content: content.replace(b"torso", b"trunk"),
    ],
)
def test_a_damaged_file_is_refused(damage, path):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(SemiregError, match="damaged"):
        semireg.load(path)


def repacked(path, change, compression=zipfile.ZIP_STORED):
    with (
        zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old,
        zipfile.ZipFile(path, "w", compression) as new,
    ):
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name == "model.json" else old.read(name))
    return path


def test_an_edit_by_hand_is_noticed(path):
    with pytest.raises(SemiregError, match="changed since it was saved"):
        semireg.load(repacked(path, lambda text: text.replace(b"np.log(age)", b"np.sqrt(age)")))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: repacked(path, lambda text: text + b" " * 2**25, zipfile.ZIP_DEFLATED), "compresses"),
        (lambda path: repacked(path, lambda text: b"[" * 10**6), "damaged"),
        (lambda path: edited(path, "shape", lambda _: [2**30]), "damaged"),
        (lambda path: edited(path, "shape", lambda _: [0, 2**40]), "damaged"),
        (lambda path: edited(path, "size", lambda _: 10**12), "damaged"),
        (lambda path: edited(path, "array", lambda _: 0), "damaged"),
        (lambda path: edited(path, "source", lambda old: "(" * 10**5 + old), "limit"),
    ],
)
def test_a_small_file_cannot_take_much_memory(spoil, message, path):
    spoil(path)
    tracemalloc.start()
    try:
        with pytest.raises(SemiregError, match=message):
            semireg.load(path)
        assert tracemalloc.get_traced_memory()[1] < 5 * 2**20
    finally:
        tracemalloc.stop()


def test_save_and_load_share_their_limits(path, monkeypatch):
    fit = semireg.load(path)
    monkeypatch.setattr(archive, "MAX_MANIFEST", len(json.dumps(unpack(path)[0])) - 1)
    for action in (semireg.load, fit.save):
        with pytest.raises(SemiregError, match="past the limits"):
            action(path)


def test_paths(path, tmp_path):
    fit = semireg.load(str(path))
    for bad in (tmp_path, tmp_path / "absent" / "model", io.BytesIO(), None):
        for action in (fit.save, semireg.load):
            with pytest.raises(SemiregError, match="file"):
                action(bad)
    path.chmod(0o600)
    (tmp_path / "link").symlink_to(path)
    fit.save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
