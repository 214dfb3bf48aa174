import os
from pathlib import Path

import matplotlib
import pandas as pd
import pytest

from semireg.util.files import cache_folder

matplotlib.use("agg")


@pytest.fixture(scope="session")
def shared_data():
    folder = os.environ.get("SEMIREG_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set SEMIREG_DATA to the folder of real data to run this test")
    return Path(folder).resolve()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep test images out of the user's cache, but share the Stan program, which is slow to compile."""
    folder = tmp_path_factory.mktemp("cache")
    (folder / "stan").symlink_to(cache_folder("stan"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SEMIREG_CACHE", str(folder))
        yield


@pytest.fixture(scope="session")
def isic_table(shared_data):
    return pd.read_csv(shared_data / "isic2020" / "ISIC_2020_Training_GroundTruth.csv")


@pytest.fixture(scope="session")
def isic(isic_table):
    """The rows complete in age, sex and site, with torso as the reference site."""
    data = isic_table.rename(columns={"age_approx": "age", "anatom_site_general_challenge": "site"})
    data = data.dropna(subset=["age", "sex", "site"])
    sites = ["torso", *sorted(set(data.site) - {"torso"})]
    return data.assign(site=pd.Categorical(data.site, sites))
