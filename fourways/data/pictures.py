"""Reading pictures from their files, and preparing them for training or validation."""

import os
import warnings
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor
from torchvision import transforms

from fourways.data.processor import Processor
from fourways.errors import UserError

MEAN = [0.485, 0.456, 0.406]
DEVIATION = [0.229, 0.224, 0.225]
MOST_PIXELS = 80_000_000


class Picture(NamedTuple):
    path: str
    label: int


def preparation(side: int | None, processor: Processor | None) -> dict[str, Any]:
    """How validation prepares a picture: by the processor, or it resizes the shorter side and crops."""
    if processor and side in (None, processor.side):
        return processor.description()
    side = side or 224
    mean, deviation = (processor.mean, processor.deviation) if processor else (MEAN, DEVIATION)
    return {"image_size": side, "resize": round(side * 256 / 224), "mean": mean, "deviation": deviation}


def make_transform(side: int | None, processor: Processor | None, augment: bool) -> transforms.Compose:
    facts = preparation(side, processor)
    steps = []
    if augment:
        steps += [transforms.RandomResizedCrop(facts["image_size"]), transforms.RandomHorizontalFlip()]
    if "processor" in facts:
        return transforms.Compose([*steps, processor])
    if not augment:
        steps += [transforms.Resize(facts["resize"]), transforms.CenterCrop(facts["image_size"])]
    steps += [transforms.ToTensor(), transforms.Normalize(facts["mean"], facts["deviation"])]
    return transforms.Compose(steps)


class Photos:
    def __init__(self, pictures: list[Picture], classes: list[str], transform: transforms.Compose) -> None:
        # Arrays, as a forked loader worker would copy Python objects merely by reading them.
        self.paths = np.array([os.fsencode(picture.path) for picture in pictures])
        self.labels = np.array([picture.label for picture in pictures])
        self.classes = classes
        self.transform = transform

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = read_image(os.fsdecode(self.paths[index]))
        return self.transform(image), int(self.labels[index])


def read_image(path: str) -> Image.Image:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Pillow's remarks on EXIF, palettes and size
            with Image.open(path) as file:
                return to_rgb(file)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(
            f"cannot use the image {path} ({error}): replace or remove it, but do not rename it"
        ) from None


def to_rgb(image: Image.Image) -> Image.Image:
    if image.width * image.height > MOST_PIXELS or max(image.size) > 1000 * min(image.size):
        raise ValueError(f"its size, {image.size}, is over 80 million pixels or 1000 to 1")
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I;16"):  # convert() would clip these to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError("its values have no known range, as those of an 8-bit or 16-bit PNG have")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")
