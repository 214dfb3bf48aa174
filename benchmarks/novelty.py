"""How well the image novelty score tells HAM10000's lesions from other pictures.

    SEMIREG_DATA=folder python benchmarks/novelty.py [--design]

With --design a fifth of the training lesions stand in for the test split, which stays unseen.
"""

import io
import os
import sys
import time
from pathlib import Path

import matplotlib.cbook
import numpy as np
import pandas as pd
from PIL import Image, ImageDraw
from scipy import ndimage
from sklearn.datasets import load_sample_images
from sklearn.metrics import roc_auc_score

from semireg.vision.novelty import ImageProfile
from semireg.vision.reading.form import ImageForm
from semireg.vision.reading.images import read_images

SIZE, EACH = 128, 300


def photographs(rng):
    with matplotlib.cbook.get_sample_data("grace_hopper.jpg") as file:
        sources = [*load_sample_images().images, np.asarray(Image.open(file))]
    for index in range(EACH):
        source = sources[index % len(sources)]
        side = rng.integers(SIZE // 2, min(source.shape[:2]))
        top, left = (rng.integers(length - side) for length in source.shape[:2])
        yield np.asarray(Image.fromarray(source[top : top + side, left : left + side]).resize((SIZE, SIZE)))


def drawings(rng):
    for _ in range(EACH):
        image = Image.new("RGB", (SIZE, SIZE), tuple(rng.integers(256, size=3)))
        pen = ImageDraw.Draw(image)
        for shape in rng.choice([pen.ellipse, pen.rectangle, pen.line], rng.integers(1, 9)):
            box = np.sort(rng.integers(SIZE, size=(2, 2)), axis=0).ravel().tolist()
            shape(box, fill=tuple(rng.integers(256, size=3)))
        yield np.asarray(image)


def noise(rng, lesions):
    """Uniform noise, and Gaussian noise with a lesion's own colour and contrast."""
    for index, lesion in enumerate(lesions[:EACH]):
        matched = rng.normal(lesion.mean(axis=(0, 1)), lesion.std(axis=(0, 1)), lesion.shape)
        yield (matched.clip(0, 255) if index % 2 else rng.integers(256, size=lesion.shape)).astype(np.uint8)


def altered(rng, lesions, degrees=0, shift=0.0, flip=False, brightness=(1, 1), fill="nearest", order=1):
    """Draw each change uniformly from its range, as Keras's ImageDataGenerator does."""
    for lesion in lesions[rng.choice(len(lesions), EACH, replace=False)]:
        angle = np.radians(rng.uniform(-degrees, degrees))
        turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        middle = np.full(2, (SIZE - 1) / 2)
        offset = middle + turn @ (rng.uniform(-shift, shift, 2) * SIZE - middle)
        planes = np.moveaxis(lesion, 2, 0).astype(np.float32)
        if degrees or shift:
            planes = [ndimage.affine_transform(p, turn, offset, order=order, mode=fill) for p in planes]
        image = np.stack(planes, axis=2)
        if flip:
            image = np.flip(image, [(0,), (1,), (0, 1)][rng.integers(3)])
        yield np.rint(image * rng.uniform(*brightness)).clip(0, 255).astype(np.uint8)


def saved_as_jpeg(images):
    for image in images:
        file = io.BytesIO()
        Image.fromarray(image).save(file, "jpeg", quality=95)
        yield np.asarray(Image.open(file))


def strangers(lesions):
    rng = np.random.default_rng(0)
    usual = {"degrees": 40, "shift": 0.2, "flip": True, "brightness": (0.5, 1.5)}
    mild = {"degrees": 15, "shift": 0.1, "flip": True, "brightness": (0.8, 1.2)}
    kinds = {"photographs": photographs(rng), "drawings": drawings(rng), "noise": noise(rng, lesions)}
    for name, ranges in (("all four", usual), ("all four, mild", mild)):
        for fill in ("nearest", "constant", "reflect", "grid-wrap"):
            kinds[f"{name}, {fill} fill"] = altered(rng, lesions, fill=fill, **ranges)
        kinds[f"{name}, reflect fill, no interpolation"] = altered(
            rng, lesions, fill="reflect", order=0, **ranges
        )
        for fill in ("nearest", "reflect"):
            kinds[f"{name}, {fill} fill, saved as JPEG"] = saved_as_jpeg(
                altered(rng, lesions, fill=fill, **ranges)
            )
    kinds["rotated up to 40 degrees"] = altered(rng, lesions, degrees=40)
    kinds["shifted up to 20%"] = altered(rng, lesions, shift=0.2)
    kinds["flipped"] = altered(rng, lesions, flip=True)
    kinds["brightened 1.2 to 1.5 times"] = altered(rng, lesions, brightness=(1.2, 1.5))
    kinds["darkened 0.5 to 0.8 times"] = altered(rng, lesions, brightness=(0.5, 0.8))
    return {name: np.stack(list(images)) for name, images in kinds.items()}


def split(design):
    folder = Path(os.environ["SEMIREG_DATA"]) / "ham10000"
    table = pd.read_csv(folder / "lesions.csv")
    table["group"] = pd.factorize(table["lesion_id"])[0]
    if design:
        table = table[table["split"] == "train"]
    held = table["group"] % 5 == 0 if design else table["split"] == "test"
    train, test = (
        read_images(np.array([folder / name for name in part["image"]]), ImageForm(SIZE), part.index, False)[
            :
        ]
        for part in (table[~held], table[held])
    )
    return train, table["group"][~held].to_numpy(), test


def main():
    train, groups, test = split("--design" in sys.argv)
    start = time.process_time()
    profile = ImageProfile.learn(train, groups, seed=0)
    learnt = time.process_time()
    ordinary = profile.score(test)
    each = (time.process_time() - learnt) / len(test)
    print(f"CPU time: {learnt - start:.1f} s to learn, {1000 * each:.2f} ms to score an image")
    print(f"{'':48} AUROC  flagged\n{'ordinary':48}        {np.mean(ordinary > 1):6.1%}")
    originals = np.array(sorted((Path(os.environ["SEMIREG_DATA"]) / "ham10000" / "originals").glob("*.jpg")))
    flagged = profile.score(read_images(originals, ImageForm(SIZE), originals, False)) > 1
    print(f"{flagged.sum()} of {len(flagged)} full-size originals are flagged")
    for name, images in strangers(test).items():
        scores = profile.score(images)
        auroc = roc_auc_score(np.repeat([0, 1], [len(test), len(images)]), np.r_[ordinary, scores])
        print(f"{name:48} {auroc:.3f}  {np.mean(scores > 1):6.1%}")


if __name__ == "__main__":
    main()
