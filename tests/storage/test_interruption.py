"""Kills, interrupts and a full disk, while saving and while Stan's program compiles."""

import errno
import os
import resource
import signal
import subprocess
import tempfile
import time
import zipfile
from contextlib import suppress

import pytest
from entry_points import clinic, mle

import semireg
from semireg import SemiregError
from semireg.families.bernoulli import Bernoulli
from semireg.inference.methods import toolchain
from semireg.util.files import scratch_folder

# Forking spares each process the imports, so these tests need POSIX.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
DATA = clinic()
EARLIER, LATER = mle("y ~ age", DATA), mle("y ~ age + site", DATA)


def start(work):
    """Run ``work`` in a new process, in a group of its own."""
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        work()
        os._exit(0)
    finally:
        os._exit(1)


def status(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture
def path(tmp_path):
    EARLIER.save(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize(
    "step", [(zipfile.ZipFile, "writestr"), (zipfile.ZipFile, "close"), (os, "fsync"), (os, "replace")]
)
def test_a_kill_while_saving_keeps_the_earlier_file(step, path):
    before = path.read_bytes()

    def work():
        setattr(*step, lambda *_: die())
        LATER.save(path)

    assert status(start(work)) == -signal.SIGKILL
    assert path.read_bytes() == before
    LATER.save(path)
    assert semireg.load(path).formula == LATER.formula


def test_a_full_disk_keeps_the_earlier_file(path):
    before = path.read_bytes()

    def work():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        with pytest.raises(SemiregError, match=f"cannot save to .*model.*{os.strerror(errno.EFBIG)}"):
            LATER.save(path)

    assert status(start(work)) == 0
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_an_interrupt_keeps_the_earlier_file(path, monkeypatch):
    before = path.read_bytes()
    monkeypatch.setattr(zipfile.ZipFile, "writestr", lambda *_: signal.default_int_handler(0, None))
    with pytest.raises(KeyboardInterrupt):
        LATER.save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


MAKE = """#!/bin/sh
for target; do :; done
case "$target" in *" "*) echo "make fails on spaces" >&2; exit 2;; esac
printf half > "$target"
echo started >> "$HOME/log"
while [ -e "$HOME/hold" ]; do sleep 0.02; done
[ -e "$HOME/fail" ] && echo "no compiler" >&2 && exit 2
printf '#!/bin/sh\\necho whole\\n' > "$target"
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A machine without CmdStan, whose cache has a space in its path."""
    monkeypatch.delenv("CMDSTAN", raising=False)
    monkeypatch.delenv("CONDA_PREFIX", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SEMIREG_CACHE", str(tmp_path / "my cache"))
    return tmp_path


@pytest.fixture
def stan(home, monkeypatch):
    """With a CmdStan whose make writes half a program, and then waits while ``hold`` exists."""
    (home / "cmdstan" / "bin").mkdir(parents=True)
    (home / "cmdstan" / "bin" / "stanc").touch()
    (home / "make").write_text(MAKE)
    (home / "make").chmod(0o700)
    monkeypatch.setenv("CMDSTAN", str(home / "cmdstan"))
    monkeypatch.setenv("MAKE", str(home / "make"))
    yield home
    (home / "hold").unlink(missing_ok=True)


def check_program():
    assert subprocess.check_output([toolchain.executable(Bernoulli)]) == b"whole\n"


def wait_for_make(home):
    for _ in range(6000):
        if (home / "log").exists():
            return
        time.sleep(0.01)
    pytest.fail("make never started")


@pytest.mark.parametrize("kill", [os.kill, os.killpg], ids=["make lives on", "make dies too"])
def test_a_kill_while_compiling_breaks_nothing(kill, stan):
    (stan / "hold").touch()
    pid = start(lambda: toolchain.executable(Bernoulli))
    wait_for_make(stan)
    kill(pid, signal.SIGKILL)
    assert status(pid) == -signal.SIGKILL
    (stan / "hold").unlink()
    check_program()
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def test_a_kill_while_storing_the_program_breaks_nothing(stan):
    def work():
        os.fsync = lambda _: die()
        toolchain.executable(Bernoulli)

    assert status(start(work)) == -signal.SIGKILL
    check_program()


def test_several_processes_compile_once(stan):
    (stan / "hold").touch()
    pids = [start(check_program) for _ in range(4)]
    wait_for_make(stan)
    (stan / "hold").unlink()
    assert [status(pid) for pid in pids] == [0] * 4
    assert (stan / "log").read_text() == "started\n"


def test_a_failed_compilation_is_reported_and_not_kept(stan):
    (stan / "fail").touch()
    with pytest.raises(SemiregError, match=r"(?s)install_stan\(\).*no compiler"):
        toolchain.executable(Bernoulli)
    (stan / "fail").unlink()
    check_program()


@pytest.mark.parametrize("entry", [semireg.fit, semireg.cross_validate, semireg.resample])
def test_mcmc_without_cmdstan_says_so_before_it_reads_an_image(entry, home):
    with pytest.raises(SemiregError, match=r"semireg.install_stan\(\)"):
        entry("y ~ age + cnn(image)", DATA.assign(image=str(home / "absent.png")), method="mcmc")


def test_an_old_cmdstan_is_passed_over_before_any_training(stan):
    (stan / "cmdstan" / "makefile").write_text("CMDSTAN_VERSION := 2.36.0\n")
    with pytest.raises(SemiregError, match=r"CmdStan 2\.37 or later.*install_stan"):
        semireg.fit("y ~ age", DATA, "mcmc")
    newer = stan / ".cmdstan" / "cmdstan-2.39.0"
    (newer / "bin").mkdir(parents=True)
    (newer / "bin" / "stanc").touch()
    (newer / "makefile").write_text("CMDSTAN_VERSION := 2.39.0\n")
    assert toolchain.find_cmdstan() == newer


def test_rows_that_a_kill_leaves_behind_are_removed_by_the_next_run(tmp_path, monkeypatch):
    def killed():
        with scratch_folder() as folder:
            (folder / "data.json").write_text("rows")
            die()

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert status(start(killed)) == -signal.SIGKILL
    assert list(tmp_path.glob("*/data.json"))
    with scratch_folder() as in_use:
        assert not list(tmp_path.glob("*/data.json"))
        with scratch_folder():
            assert in_use.is_dir()
    assert not list(tmp_path.iterdir())


def test_a_new_file_gets_the_rights_of_its_folder(path):
    (path.parent / "plain").touch()
    assert path.stat().st_mode == (path.parent / "plain").stat().st_mode


def test_an_unreadable_file_is_named_with_the_cause(path, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(type(path), "open", refuse)
    with pytest.raises(SemiregError, match=r"cannot load '.*model': Permission denied"):
        semireg.load(path)
