"""A pretrained image model's own preprocessing."""

from typing import Any

from PIL import Image
from torch import Tensor

from fourways.data import hub
from fourways.flags import model_kind


class Processor:
    """transformers' image processor, and what it is seen to do to a black and a white picture."""

    def __init__(self, original: Any) -> None:
        self.original = original
        black, white = self.batch([Image.new("RGB", (64, 64), colour) for colour in ("black", "white")])
        self.side = black.shape[-1]
        deviation = 1 / (white - black).mean((1, 2))
        self.deviation = [round(value, 6) for value in deviation.tolist()]
        self.mean = [round(value, 6) for value in (-black.mean((1, 2)) * deviation).tolist()]

    def batch(self, images: list[Any]) -> Tensor:
        return self.original(images, return_tensors="pt")["pixel_values"]

    def __call__(self, image: Image.Image) -> Tensor:
        return self.batch([image])[0]

    def description(self) -> dict[str, Any]:
        return {"image_size": self.side, "processor": "pretrained"}


def find_processor(model: str) -> Processor | None:
    if model_kind(model) != "hf":
        return None
    with hub.library(model) as (transformers, name):
        try:
            original = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        except OSError:  # it has none
            return None
    return Processor(original)
