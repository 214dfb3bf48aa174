"""Find or install CmdStan, and compile a family's Stan program into the user's cache."""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

lazy import cmdstanpy
lazy from cmdstanpy.utils.cmdstan import make_command
lazy from filelock import FileLock

from semireg.errors import SemiregError
from semireg.families import FAMILIES, Family
from semireg.inference.methods.stan_program import stan_program
from semireg.util.files import cache_folder, replacing

OLDEST_CMDSTAN = (2, 37)  # that cmdstanpy runs
_OLDEST = ".".join(map(str, OLDEST_CMDSTAN))
_EXTENSION = ".exe" if os.name == "nt" else ""


def install_stan() -> Path:
    """Set up CmdStan for ``method="mcmc"`` and compile semireg's program. Returns CmdStan's folder.

    Takes an existing installation if it is new enough; else conda-forge's build, where micromamba, mamba
    or conda is on the path; else runs cmdstanpy's installer, which needs make and a C++ compiler.
    """
    _home().mkdir(exist_ok=True)
    with FileLock(_home() / "semireg.lock"):
        folder = find_cmdstan() or _download()
    for family in FAMILIES.values():
        executable(family)
    return folder


def find_cmdstan() -> Path | None:
    named = [
        Path(os.environ[name]) / part
        for name, part in (("CMDSTAN", ""), ("CONDA_PREFIX", "bin/cmdstan"))
        if os.environ.get(name)
    ]
    ours = [_environment() / "bin" / "cmdstan"] if (_environment() / "complete").exists() else []
    others = sorted(_home().glob("cmdstan-*"), reverse=True)
    built = (path for path in (*named, *ours, *others) if (path / "bin" / f"stanc{_EXTENSION}").is_file())
    return next((path for path in built if _version(path) >= OLDEST_CMDSTAN), None)


def _version(cmdstan: Path) -> tuple[int, ...]:
    """From its makefile, where cmdstanpy reads it too."""
    makefile = cmdstan / "makefile"
    found = makefile.is_file() and re.search(rb"CMDSTAN_VERSION := (\d+)\.(\d+)", makefile.read_bytes())
    return tuple(map(int, found.groups())) if found else OLDEST_CMDSTAN


def executable(family: type[Family]) -> Path:
    """The family's compiled program. It links to CmdStan, so its name depends on that installation too."""
    cmdstan = find_cmdstan()
    if cmdstan is None:
        raise SemiregError(
            f"method='mcmc' needs CmdStan {_OLDEST} or later, which was not found. Run "
            "semireg.install_stan() once, or use method='tmvi'."
        )
    made = (cmdstan / "bin" / f"stanc{_EXTENSION}").stat().st_mtime_ns
    program = stan_program(family)
    key = hashlib.sha256(f"{program} {cmdstan} {made} {platform.machine()}".encode()).hexdigest()[:16]
    path = cache_folder("stan") / f"regression-{key}{_EXTENSION}"
    if not path.exists():
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                compile_program(program, cmdstan, path)
    return path


def _home() -> Path:
    """Where cmdstanpy keeps installations. Our cache will not do: its path may hold spaces."""
    return Path.home() / ".cmdstan"


def _environment() -> Path:
    return _home() / "conda-forge"


def _download() -> Path:
    manager = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if manager and os.name != "nt":
        shutil.rmtree(_environment(), ignore_errors=True)  # left by an interrupted installation
        package = ["--override-channels", "--channel", "conda-forge", f"cmdstan>={_OLDEST}"]
        _run(
            [manager, "create", "--yes", "--quiet", "--prefix", str(_environment()), *package],
            "installing CmdStan",
        )
        (_environment() / "complete").touch()
    else:
        cmdstanpy.install_cmdstan(cores=os.process_cpu_count() or 1, compiler=os.name == "nt")
    if (folder := find_cmdstan()) is None:
        raise SemiregError(
            "CmdStan could not be installed. Check the network connection, or install it yourself "
            "(conda install -c conda-forge cmdstan) and call semireg.install_stan() again."
        )
    return folder


def compile_program(program: str, cmdstan: Path, path: Path) -> None:
    """Build in a temporary folder, so that ``path`` appears whole or not at all."""
    make = make_command()  # on Windows this also puts cmdstanpy's compiler on the path
    # conda's CmdStan works only with its environment's compiler, which nothing has activated for us.
    compilers = sorted([*cmdstan.parent.glob("*-conda-*-c++"), *cmdstan.parent.glob("*-apple-*-clang++")])
    environment = dict(os.environ)
    if compilers:
        environment |= {
            "CXX": str(compilers[0]),
            "PATH": f"{cmdstan.parent}{os.pathsep}{os.environ.get('PATH', '')}",
        }
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder) / "model.stan"
        source.write_text(program, encoding="utf-8")
        built = source.with_suffix(_EXTENSION)
        command = [
            make,
            "STANCFLAGS=--O1",
            # STAN_NO_RANGE_CHECKS itself would build files inside CmdStan, which a kill leaves half written.
            "CXXFLAGS_NO_RANGE_CHECKS=-DSTAN_NO_RANGE_CHECKS",
            "PRECOMPILED_HEADERS=false",
            built.as_posix(),
        ]
        _run(command, "compiling the Stan program", cmdstan, environment)
        with replacing(path) as file:
            file.write(built.read_bytes())
            Path(file.name).chmod(0o700)


def _run(
    command: list[str], what: str, folder: Path | None = None, environment: dict[str, str] | None = None
) -> None:
    try:
        subprocess.run(
            command, cwd=folder, env=environment, check=True, capture_output=True, text=True, errors="replace"
        )
    except (OSError, subprocess.CalledProcessError) as error:
        output = getattr(error, "stderr", None) or str(error)
        raise SemiregError(
            f"{what} failed. Mend the cause and call semireg.install_stan():\n{output[-2000:]}"
        ) from error
