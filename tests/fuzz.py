"""Fuzz the formula reader and ``load``: every case must give a result or a SemiregError.

python tests/fuzz.py formula 10000 [first seed]
python tests/fuzz.py load 10000 [first seed]
"""

import hashlib
import io
import json
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np

import semireg
from semireg.formula.functions import KNOWN

SECONDS, MEMORY = 10, 2 * 2**30  # for one case; beyond what the process holds at the start
CUT, KNOTS, TABLE = 50, [40, 60], {"arm": 1, "leg": 2}

NUMBERS = ["age", "size", "years", "`x (1)`", "visits"]
NAMES = [*NUMBERS, "sex", "site", "grade", "flag", "patient", "malignant", "agee", "."]
LITERALS = [
    "0",
    "1",
    "2",
    "3",
    "4",
    "-1",
    "0.5",
    "50",
    "1e308",
    "1e-320",
    "99999999999999999999",
    "1j",
    "True",
    "None",
    "'arm'",
    "'male'",
    "''",
    "b'a'",
    "...",
]
LITERALS += [
    "[]",
    "[40,60]",
    "[[1]]",
    "(1,'a')",
    "{}",
    "{'arm':1}",
    "{1,2}",
    "CUT",
    "KNOTS",
    "TABLE",
    "KNOTS[0]",
    "own",
    "np",
    "Sum",
    "Poly",
    "float",
]
LITERALS += ["Treatment('leg')", "contr.custom()", "'center'", "np.pi", "str", "Helmert(1,2,3)"]
FUNCTIONS = sorted(name for name in KNOWN if not name.startswith((".", "np.")))
FUNCTIONS += ["C", "C", "Q", "s", "offset", "own", "eval", "np.where", "np.log", "np.mean", "np.isin"]
EVERY = sorted(KNOWN)
OPTIONS = [
    "df",
    "degree",
    "knots",
    "k",
    "by",
    "levels",
    "contrasts",
    "center",
    "raw",
    "bins",
    "labels",
    "q",
    "constraints",
    "extrapolation",
    "x",
]
DEBRIS = [*"()[]{}`'\"~|+-*/:^.,=#\\\n\0%@!<é²٣ 01", "%in%", "lambda", " for ", "__class__", "(1|", "\ud800"]


def own(x):
    return x * 2


def cohort():
    data = semireg.datasets.simulate_cohort(80)
    data.attrs.clear()
    return data.assign(flag=data["size"] > 5, **{"x (1)": np.sin(np.arange(80))})


def expression(rng, depth):
    roll = rng.random()
    if depth <= 0 or roll < 0.35:
        return rng.choice(NUMBERS if rng.random() < 0.7 else NAMES)
    if roll < 0.45:
        return rng.choice(LITERALS)
    if roll < 0.7:
        operator = rng.choice([*"+-*/%&|^<>@", "**", "==", "!=", "//", " and ", " in "])
        other = rng.choice(LITERALS) if rng.random() < 0.5 else expression(rng, depth - 1)
        return f"({rng.choice(['', '', '', '-', '~'])}{expression(rng, depth - 1)}{operator}{other})"
    return call(rng, depth)


def call(rng, depth):
    name, first = rng.choice(FUNCTIONS if rng.random() < 0.7 else EVERY), expression(rng, depth - 1)
    more = [rng.choice(LITERALS + NUMBERS) for _ in range(rng.choice([0, 0, 0, 1, 1, 2]))]
    more += [f"{rng.choice(OPTIONS)}={rng.choice(LITERALS + NAMES[3:7])}" for _ in range(rng.random() < 0.3)]
    return f"{first}{name}({', '.join(more)})" if name[0] == "." else f"{name}({', '.join([first, *more])})"


def terms(rng, depth):
    roll = rng.random()
    if depth > 0 and roll < 0.6:
        joined = terms(rng, depth - 1) + rng.choice([*"++++*:/-", " %in% "]) + terms(rng, depth - 1)
        return rng.choice(["{}", "{}", "({})", "({})**2"]).format(joined)
    if rng.random() < 0.1:
        return rng.choice(["0", "1", "(1|patient)", "(1|site/sex)", "{" + expression(rng, 2) + "}"])
    return rng.choice(NAMES) if rng.random() < 0.5 else call(rng, 2)


def garbled(rng, text):
    place = rng.randrange(len(text) + 1)
    inserted = rng.choice([rng.choice(DEBRIS), "", text[place : place + 5] * rng.choice([1, 60, 3000])])
    return text[:place] + inserted + text[place + rng.randrange(3) :]


def formula_cases(folder):
    data = cohort()

    def case(rng):
        formula = f"{'thickness' if rng.random() < 0.9 else call(rng, 2)} ~ {terms(rng, rng.randrange(3))}"
        for _ in range(rng.choice([0, 0, 0, 1, 2])):
            formula = garbled(rng, formula)

        def run():
            found = semireg.fit(formula, data, "mle", family="gaussian", progress=False)
            try:
                found.save(folder / "model", disclose=True)
                alone = semireg.load(folder / "model", {"own": own}).predict(data[3:4]).item()
            except semireg.SemiregError as error:
                raise AssertionError("it fitted, so it must load and predict") from error
            assert np.isclose(alone, found.fittedvalues.iloc[3], 1e-5, 1e-6 * found.fittedvalues.std())

        return formula, run

    return case


def unpack(path):
    """A saved model's manifest and arrays."""
    with zipfile.ZipFile(path) as archive:
        arrays = [archive.read(name) for name in archive.namelist() if name.startswith("arrays/")]
        return json.loads(archive.read("model.json")), arrays


def pack(manifest, arrays):
    """A file with a right checksum, as someone who meant harm would make it."""
    text, file = json.dumps(manifest).encode(), io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("model.json", text)
        for number, content in enumerate(arrays):
            archive.writestr(f"arrays/{number}", content)
        archive.writestr("sha256", hashlib.sha256(b"".join([text, *arrays])).hexdigest())
    return file.getvalue()


def places(value):
    """Every (container, key) in a manifest."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def edit(rng, manifest, arrays):
    found = list(places(manifest))
    described = [owner for owner, key in found if key == "shape"]
    if rng.random() < 0.3 and described:
        return edit_array(rng, rng.choice(described), arrays)
    owner, key = rng.choice(found)
    old, roll = owner[key], rng.random()
    alike = [other[k] for other, k in found if k == key or (type(other[k]) is type(old) and roll < 0.3)]
    if roll < 0.1:
        del owner[key]
        return f"deleted {key}"
    if key == "source":
        new = rng.choice(
            [garbled(rng, old), expression(rng, 2).replace("age", "Q('age')"), rng.choice(alike)]
        )
    elif roll < 0.5:
        new = rng.choice(alike)
    elif isinstance(old, list) and roll < 0.8:
        new = rng.choice([old[1:], old * 2, old[::-1]])
    elif isinstance(old, str) and roll < 0.9:
        new = rng.choice([garbled(rng, old), "", "image", "level", "number", "mle", "Poisson", "resnet18"])
    elif isinstance(old, int | float) and roll < 0.9:
        new = rng.choice([0, 1, -1, old + 1, 10**9, 10**400, 0.5, 1e308, np.nan, np.inf, not old])
    else:
        new = rng.choice([None, [], {}, "", 0, True, {"user_object": "own"}, {"dict": {}}])
    owner[key] = json.loads(json.dumps(new))
    return f"{key}: {old!r:.80} -> {new!r:.80}"


def edit_array(rng, entry, arrays):
    array = np.frombuffer(arrays[entry["array"]], entry["dtype"]).reshape(entry["shape"])
    spoilt = array.astype(float)
    spoilt.flat[:: rng.choice([1, 7])] = rng.choice([np.nan, np.inf, 1e308, -1e308, 0, -1, 1e6])
    with np.errstate(all="ignore"):
        choices = [
            spoilt.astype(array.dtype),
            spoilt.astype(array.dtype),
            array.T,
            array[None],
            array.ravel(),
        ]
        choices += [array.astype(rng.choice(["<i8", "|b1", "<f2", "<f8"])), np.zeros(())]
    if array.ndim:
        choices += [array[:1], array[:0], array[1:], array[..., 1:], np.concatenate([array, array])]
    new = rng.choice(choices)
    arrays[entry["array"]] = new.tobytes()
    entry.update(dtype=new.dtype.str, shape=list(new.shape))
    return f"array {entry['array']}: {array.dtype}{array.shape} -> {new.dtype}{new.shape}, {new.ravel()[:1]}"


def damaged(rng, content):
    # Headers and the manifest lie at the ends; the middle is all array.
    place = rng.choice(
        [rng.randrange(len(content)), rng.randrange(3000), len(content) - rng.randrange(1, 1200)]
    )
    noise = rng.randbytes(rng.choice([1, 1, 4, 100]))
    tail = rng.choice([b"", noise + content[place:], *[noise + content[place + len(noise) :]] * 4])
    return content[:place] + tail


def load_cases(folder, images=True):
    data, saved = cohort(), []
    models = [
        ("malignant ~ own(age) + sex * np.log(size) + bs(years, df=4)", "tmvi", "bernoulli", data),
        (
            "thickness ~ s(age, k=4, by=sex) + C(site, Sum) + (1 | patient) + (1 | centre)",
            "mle",
            "gaussian",
            data,
        ),
        ("grade ~ poly(age, 2) + flag", "mle", "ordinal", data),
        ("visits ~ sex + mlp(age, site, hidden=2) + offset(np.log(years))", "evidence_ard", "poisson", data),
    ]
    if images:
        lesions = semireg.datasets.simulate_lesions(60, size=8)
        models.append(
            ("malignant ~ age + cnn(image, size=8, epochs=1, members=2)", "mle", "bernoulli", lesions)
        )
    for formula, method, family, frame in models:
        with warnings.catch_warnings(action="ignore", category=semireg.SemiregWarning):
            found = semireg.fit(formula, frame, method, family=family, missing="impute", progress=False)
        found.save(folder / "model", groups=True, disclose=True)
        saved.append(((folder / "model").read_bytes(), frame[:3]))

    def case(rng):
        content, rows = rng.choice(saved)
        if rng.random() < 0.2:
            content, change = damaged(rng, content), "bytes"
        else:
            manifest, arrays = unpack(io.BytesIO(content))
            change = edit(rng, manifest, arrays)
            content = pack(manifest, arrays)
        (folder / "model").write_bytes(content)

        def run():
            # Edited weights may overflow; that is a result, however useless.
            with np.errstate(all="ignore"):
                loaded = semireg.load(folder / "model", {"own": own})
                loaded.summary().as_text()
                loaded.predict(rows, interval=True, conditional=rng.random() < 0.5)

        return change, run

    return case


def fuzz(case, seeds, before=lambda: None):
    """Counts of the outcomes, the failures by where they arose, and the slowest case's seconds."""
    counts, failures, slowest = Counter(), {}, 0.0
    for seed in seeds:
        what, run = case(random.Random(seed))
        before()
        start = time.process_time()
        try:
            with warnings.catch_warnings(action="error"):
                warnings.simplefilter("ignore", semireg.SemiregWarning)
                run()
            counts["result"] += 1
        except BaseException as error:
            cause = error.__cause__
            if isinstance(error, semireg.SemiregError) and not isinstance(cause, MemoryError | Warning):
                counts["refused"] += 1
            elif isinstance(error, KeyboardInterrupt):
                raise
            else:
                counts["failed"] += 1
                frames = [f for f in traceback.extract_tb(error.__traceback__) if "semireg" in f.filename]
                where = f"{Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else str(seed)
                failures.setdefault(where, f"seed {seed}: {what!r:.200}: {error!r:.200} from {cause!r:.200}")
        slowest = max(slowest, time.process_time() - start)
    return counts, failures, slowest


class TooSlow(BaseException):
    """Not an Exception, so that nothing in semireg turns it into a refusal."""


def main(kind, count, first=0):
    def too_slow(*_):
        raise TooSlow

    with tempfile.TemporaryDirectory() as folder:
        case = {"formula": formula_cases, "load": load_cases}[kind](Path(folder))
        held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (held + MEMORY, held + MEMORY))
        signal.signal(signal.SIGPROF, too_slow)
        seeds = range(int(first), int(first) + int(count))
        counts, failures, slowest = fuzz(case, seeds, lambda: signal.setitimer(signal.ITIMER_PROF, SECONDS))
        signal.setitimer(signal.ITIMER_PROF, 0)
    print(*(f"{where} {what}" for where, what in failures.items()), sep="\n")
    print(f"{dict(counts)}; slowest case {slowest:.2f} s")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
