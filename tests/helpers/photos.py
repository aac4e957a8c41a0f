"""Folders of small pictures."""

import numpy as np
from PIL import Image


def picture(seed):
    blocks = np.random.default_rng(seed).integers(0, 256, (2, 3, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize((48, 32), Image.Resampling.NEAREST)


def tree(root, splits=("train", "val"), classes=("cat", "café au lait", "dog"), count=4):
    for number, split in enumerate(splits):
        for label, name in enumerate(classes):
            (root / split / name).mkdir(parents=True)
            for i in range(count):
                picture(1000 * number + 10 * label + i).save(root / split / name / f"photo {i}.png")
    return root
