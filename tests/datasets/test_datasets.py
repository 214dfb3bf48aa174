import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from PIL import Image

from semireg.datasets import load_ham10000, load_isic2020, simulate_cohort, simulate_lesions
from semireg.errors import SemiregError, SemiregWarning

# Invented rows under the publishers' headings.
ISIC = """\
image_name,patient_id,sex,age_approx,anatom_site_general_challenge,diagnosis,benign_malignant,target
ISIC_03,IP_1,male,45.0,head/neck,unknown,benign,0
ISIC_01,IP_2,female,,upper extremity,melanoma,malignant,1
ISIC_02,IP_1,,0.0,,nevus,benign,0
"""
HAM = """\
lesion_id,image_id,dx,dx_type,age,sex,localization,dataset
HAM_1,ISIC_03,bcc,histo,80.0,male,scalp,rosendahl
HAM_2,ISIC_01,nv,follow_up,,unknown,unknown,vidir_molemax
HAM_3,ISIC_02,mel,histo,5.0,female,lower extremity,rosendahl
"""


def isic(folder, text=ISIC, encoding="utf-8"):
    (folder / "train.csv").write_bytes(text.encode(encoding))
    return load_isic2020(folder)


def ham(folder, text=HAM):
    (folder / "HAM10000_metadata").write_bytes(text.encode())
    return load_ham10000(folder)


def pictures(folder, *numbers):
    folder.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        Image.new("RGB", (60, 45), (number * 50,) * 3).save(folder / f"ISIC_0{number}.jpg")


def assert_recovers(fit, truth):
    assert set(fit.params.index) <= set(truth)
    assert ((fit.params - pd.Series(truth)[fit.params.index]).abs() < 3.5 * fit.bse).all()


def test_lesions_have_the_stated_effects():
    data = simulate_lesions(20_000, size=8, age_effect=-0.03, trait_effect=1, correlation=0.6)
    assert_recovers(smf.logit("malignant ~ age + sex + trait", data).fit(disp=0), data.attrs["truth"])
    assert data.attrs["truth"]["age"] == -0.03
    assert data.trait.corr(data.age) == pytest.approx(0.6, abs=0.02)
    assert (data.image[0].shape, data.image[0].dtype) == ((8, 8, 3), np.uint8)


def test_difficulty_hides_the_trait_from_overall_tone():
    def visibility(difficulty):
        data = simulate_lesions(500, difficulty=difficulty)
        return abs(data.trait.corr(data.image.map(np.mean)))

    assert visibility(0) > 0.9 > visibility(0.5) > 0.3 > visibility(1)


def test_simulations_follow_their_seed():
    first, again, other = (np.stack(simulate_lesions(3, seed).image) for seed in (1, 1, 2))
    assert (first == again).all()
    assert (first != other).any()
    pd.testing.assert_frame_equal(simulate_cohort(1, 1), simulate_cohort(1, 1))


@pytest.mark.parametrize(
    "option", [{"n": 0}, {"size": 4}, {"correlation": 2}, {"difficulty": "hard"}, {"age_effect": np.nan}]
)
def test_bad_options_are_named(option):
    with pytest.raises(SemiregError, match=f"{next(iter(option))} must be"):
        simulate_lesions(**{"n": 5} | option)


def test_the_cohort_has_the_stated_effects():
    data = simulate_cohort(20_000, patient_sd=0)
    truth, formulas = data.attrs["truth"], data.attrs["formulas"]
    fixed = formulas["malignant"].removesuffix(" + (1 | patient)")
    assert_recovers(smf.logit(fixed, data).fit(disp=0), truth["malignant"])
    assert_recovers(smf.ols(formulas["thickness"], data).fit(), truth["thickness"])
    assert_recovers(smf.poisson("visits ~ age + sex", data, exposure=data.years).fit(disp=0), truth["visits"])
    high = smf.logit("high ~ age + size", data.assign(high=1 * (data.grade == "high"))).fit(disp=0)
    assert_recovers(high, truth["grade"] | {"Intercept": -truth["grade"]["medium/high"]})
    assert (data.groupby("patient")[["age", "sex", "centre"]].nunique() == 1).all(axis=None)


def test_missing_values_only_blank_cells():
    full, holed = simulate_cohort(2000), simulate_cohort(2000, missing=0.1)
    assert holed[["age", "site", "size"]].isna().mean().between(0.07, 0.13).all()
    pd.testing.assert_frame_equal(holed.dropna(), full.loc[holed.dropna().index])


def test_tables_without_images(tmp_path):
    data = isic(tmp_path)
    assert "image" not in data
    assert data.image_name.tolist() == ["ISIC_03", "ISIC_01", "ISIC_02"]
    assert data.malignant.tolist() == data.target.tolist() == [0, 1, 0]
    np.testing.assert_array_equal(data.age, [45, np.nan, 0])
    assert data.diagnosis.isna().tolist() == [True, False, False]
    pd.testing.assert_frame_equal(load_isic2020(str(tmp_path / "train.csv")), data)
    data = ham(tmp_path)
    assert (data.malignant.tolist(), data.melanoma.tolist()) == ([1, 0, 1], [0, 0, 1])
    assert data.loc[1, ["age", "sex", "site"]].isna().all()


def test_a_column_with_no_values(tmp_path):
    assert isic(tmp_path, ISIC.replace("45.0", "").replace("0.0", "")).age.isna().all()


def test_images_are_found_in_the_publishers_folders(tmp_path):
    pictures(tmp_path / "HAM10000_images_part_1", 1, 2)
    pictures(tmp_path / "A few copies", 1)
    with pytest.warns(SemiregWarning, match=r"1 of 3 images .*ISIC_03"):
        assert ham(tmp_path).image.isna().tolist() == [True, False, False]
    pictures(tmp_path / "jpeg" / "train", 3)
    for data in (ham(tmp_path), isic(tmp_path)):
        assert [Path(path).stem for path in data.image] == data.image_name.tolist()
        assert "part_1" in data.image[1]


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace(",", ";").replace(".0", ",0"),
        lambda text: text.replace(",", "\t").replace(".0", ""),
        lambda text: "sep=;\n" + text.replace(",", ";"),
        lambda text: "My copy,,\n\n" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", "\n,,,,,,,\n\n"),
        lambda text: text.replace("\n", ",,\n"),
        lambda text: text.replace(",", " ,\xa0"),
        lambda text: "\n".join('"' + line.replace(",", '","') + '"' for line in text.splitlines()),
        lambda text: text.replace(",,", ",NA,"),
        lambda text: text.replace("45.0", "4.50E+01"),
        str.upper,
        str.lower,
    ],
)
def test_resaved_tables_give_the_same_frame(tmp_path, resave):
    pd.testing.assert_frame_equal(isic(tmp_path, resave(ISIC)), isic(tmp_path))
    pd.testing.assert_frame_equal(ham(tmp_path, resave(HAM)), ham(tmp_path))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("45.0", "45y", r"'age_approx' .* '45y' \(line 2\)"),
        ("45.0", "45.000", "whole numbers"),
        ("45.0", "450", "from 0 to 120"),
        ("45.0", "45,0", "another number of cells on line 2"),
        (",nevus,benign,0", "", "another number of cells on line 4"),
        ("malignant,1", "malignant,", r"'target' .*line 3"),
        ("malignant,1", "malignant,0", "'target' says otherwise"),
        ("female", "f", "Use: female, male"),
        ("ISIC_02", "ISIC_03", r"line 4.*earlier line"),
        ("IP_2", "", "Every row needs one"),
        ("age_approx", "years", "lacks the columns age_approx"),
        ("diagnosis", "Sex", "more than one column named sex"),
        (ISIC, "", "lacks the columns"),
    ],
    ids=lambda value: value[:20],
)
def test_damaged_tables_are_refused(tmp_path, old, new, message):
    with pytest.raises(SemiregError, match=message):
        isic(tmp_path, ISIC.replace(old, new))


def test_other_mistakes_are_named(tmp_path):
    with pytest.raises(SemiregError, match="does not exist"):
        load_ham10000(tmp_path / "absent")
    with pytest.raises(SemiregError, match="CSV UTF-8"):
        isic(tmp_path, encoding="utf-16")
    with pytest.raises(SemiregError, match=r"none of HAM10000_metadata.csv.*holds train.csv"):
        load_ham10000(tmp_path)
    with pytest.raises(SemiregError, match="'melanoma'"):
        ham(tmp_path, HAM.replace(",mel,", ",melanoma,"))


def prepare(monkeypatch, name, download, data):
    monkeypatch.setattr(sys, "argv", [name, str(download), str(data)])
    runpy.run_path(str(Path(__file__).parents[2] / "data-raw" / f"{name}.py"), run_name="__main__")


def test_the_image_scripts_write_what_the_loaders_read(tmp_path, monkeypatch):
    download, data = tmp_path / "download", tmp_path / "data"
    pictures(download / "train", 1, 2, 3)
    for name, write, load in (("isic2020", isic, load_isic2020), ("ham10000", ham, load_ham10000)):
        expected = write(download).drop(columns="image")
        prepare(monkeypatch, name, download, data)
        found = load(data / name)
        pd.testing.assert_frame_equal(found.drop(columns="image"), expected)
        with Image.open(found.image[0]) as image:
            assert (image.size, image.getpixel((0, 0))) == ((128, 128), (150, 150, 150))
    table = pd.read_csv(data / "ham10000" / "lesions.csv")
    assert table.image.tolist() == [f"images/ISIC_0{number}.jpg" for number in (1, 2, 3)]
    assert set(table.split) <= {"train", "test"}


def test_the_ovarian_script_keeps_cells_as_they_are(tmp_path, monkeypatch):
    openpyxl = pytest.importorskip("openpyxl")
    book = openpyxl.Workbook()
    for row in (["SUBJECT_ID", "TYPE", "CA125"], [1, 0, ">5000.00\t"], [2, 1, None]):
        book.active.append(row)
    book.save(tmp_path / "book.xlsx")
    prepare(monkeypatch, "ovarian", tmp_path / "book.xlsx", tmp_path)
    text = (tmp_path / "tabular" / "ovarian.csv").read_text()
    assert text == "SUBJECT_ID,TYPE,CA125\n1,0,>5000.00\t\n2,1,\n"


def test_the_published_tables(shared_data):
    data = load_isic2020(shared_data / "isic2020")
    assert (len(data), data.malignant.sum(), data.patient_id.nunique()) == (33_126, 584, 2056)
    assert len(data.dropna(subset=["age", "sex", "site"])) == 32_531
    data = load_ham10000(shared_data / "ham10000").sort_values("image_name", ignore_index=True)
    table = pd.read_csv(shared_data / "ham10000" / "lesions.csv")
    assert data.image.tolist() == [str(shared_data / "ham10000" / name) for name in table.image]
    same = ["lesion_id", "age", "sex", "site", "diagnosis", "confirmed_by", "malignant", "melanoma"]
    pd.testing.assert_frame_equal(data[same], table[same])


def test_the_copies_of_a_picture_stay_together(tmp_path):
    assert "lesion_id" not in isic(tmp_path)
    listed = tmp_path / "ISIC_2020_Training_Duplicates.csv"
    listed.write_text("image_name_1,image_name_2\nISIC_02,ISIC_03\nISIC_01,ISIC_77\n")
    data = isic(tmp_path)
    assert data.lesion_id.tolist() == ["ISIC_02", "ISIC_01", "ISIC_02"]
    assert data.patient_id.tolist() == ["IP_1", "IP_2", "IP_1"]
    listed.write_text("image_name_1,image_name_2\nISIC_02,ISIC_03\nISIC_01,ISIC_03\n")
    assert isic(tmp_path)[["lesion_id", "patient_id"]].nunique().tolist() == [1, 1]
