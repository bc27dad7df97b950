"""What a model needs to know about its data. It is saved with checkpoints and exports."""

from collections.abc import Mapping
from typing import Any

from pmoe.data.config import DERIVED_TASKS, DataConfig, Interpolation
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
    crop_pct: float = 1
    """The share of a stored image's side that is kept, around its centre, when it is scaled."""
    interpolation: Interpolation = "bilinear"
    pixel_range: tuple[float, float] | None = None
    """The values of images deeper than 8 bits that become black and white, if not the usual ones."""
    key_side: int | None = None
    """In a derived set, the side of the cells of which one decides the label."""

    @property
    def preprocessing(self) -> dict[str, Any]:
        """What weights that were trained on this data expect of any other."""
        return self.model_dump(include={"mean", "std", "crop_pct", "interpolation"})


def expecting(info: DataInfo, preprocessing: Mapping[str, Any], config: DataConfig) -> DataInfo:
    """With a network's preprocessing, where the recipe leaves that open."""
    fields = {**preprocessing, **config.model_dump(include={"crop_pct", "interpolation"}, exclude_none=True)}
    if is_object(config.shards):
        # A dataset's own transform has cropped its images, and normalised any that are floats.
        fields["crop_pct"] = config.crop_pct or 1
        if not any(info.mean) and set(info.std) == {1}:
            fields |= {"mean": info.mean, "std": info.std}
    if config.pad_to or config.task in DERIVED_TASKS:
        fields["crop_pct"] = 1
    return info.model_copy(update=fields)
