import sys

from semireg.util.progress import visible


def test_tqdm_disable_turns_off_the_bars_of_a_notebook(monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    assert visible(True)
    monkeypatch.setenv("TQDM_DISABLE", "1")
    assert not visible(True)
