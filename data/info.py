"""What a model needs to know about its data. It is saved with checkpoints and exports."""

import math
from collections.abc import Mapping
from typing import Any

from pmoe.data.config import DERIVED_TASKS, CropMode, DataConfig, Interpolation
from pmoe.errors import UserError
from pmoe.plugins import is_object
from pmoe.section import Section

MAX_ATTRIBUTES = 4096


class DataInfo(Section):
    channels: int
    height: int
    """As the model sees it, like the width."""
    width: int
    classes: list[str]
    multi_label: bool = False
    """The classes are attributes, of which an image has any number."""
    mean: list[float]
    """For each channel, of pixels scaled to [0, 1], like the std."""
    std: list[float]
    groups: list[str] = []  # noqa: RUF012
    """Names of the groups whose accuracy is reported apart, if the task has any."""
    stored_size: tuple[int, int] | None = None
    """Height and width in the shards, where the model's differ."""
    padded: bool = False
    """Whether stored images reach the model's size by padding, rather than by scaling."""
    whole: bool = False
    """Photos keep their own shapes until they are decoded, and are then cropped straight to the model's."""
    crop_pct: float = 1
    """The share of a stored image's side that is kept, around its centre, when it is scaled."""
    crop_mode: CropMode = "center"
    interpolation: Interpolation = "bilinear"
    pixel_range: tuple[float, float] | None = None
    """The values of images deeper than 8 bits that become black and white, if not the usual ones."""
    key_side: int | None = None
    """In a derived set, the side of the cells of which one decides the label."""

    @property
    def decoded_shape(self) -> tuple[int, int, int]:
        """Channels, height and width of an image file once it is decoded."""
        size = self.height, self.width
        return self.channels, *(size if self.whole else self.stored_size or size)

    @property
    def scaled_size(self) -> tuple[int, int]:
        """What an image is scaled to cover, before its centre is cut out."""
        return math.floor(self.height / self.crop_pct), math.floor(self.width / self.crop_pct)

    @property
    def preprocessing(self) -> dict[str, Any]:
        """What weights that were trained on this data expect of any other."""
        return self.model_dump(include={"mean", "std", "crop_pct", "crop_mode", "interpolation"})


def expecting(info: DataInfo, preprocessing: Mapping[str, Any], config: DataConfig) -> DataInfo:
    """With a network's preprocessing, where the recipe leaves that open."""
    asked = config.model_dump(include={"crop_pct", "crop_mode", "interpolation"}, exclude_none=True)
    fields = {**preprocessing, **asked}
    if is_object(config.shards):
        # A dataset's own transform has cropped its images, and normalised any that are floats.
        fields["crop_pct"] = config.crop_pct or 1
        if not any(info.mean) and set(info.std) == {1}:
            fields |= {"mean": info.mean, "std": info.std}
    if config.pad_to or config.task in DERIVED_TASKS:
        fields["crop_pct"] = 1
    for name, values in (("mean", config.mean), ("std", config.std)):
        if values is None:
            continue
        if len(values) not in (1, info.channels):
            raise UserError(
                f"data.{name} has {len(values)} values for {info.channels} channels; give one, or that many"
            )
        fields[name] = list(values) * (info.channels // len(values))
    return info.model_copy(update=fields)
