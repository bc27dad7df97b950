"""The `data` section of a recipe. It imports nothing heavy, so that a mistake is reported at once."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from pmoe.address import Address
from pmoe.section import LocalPath, Scale, Section

DERIVED_TASKS = ("collage", "vehicles", "patterns")
Interpolation = Literal["bilinear", "bicubic"]
CropMode = Literal["center", "squash"]
_Listed = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])


class DataConfig(Section):
    """Where the images come from, what is to be learnt from them, and how they are augmented."""

    FREE_ON_RESUME: ClassVar[frozenset[str]] = frozenset(
        {"shards", "workers", "cache_dir", "cache_gb", "retries"}
    )

    shards: Address = Address("digits")
    """Folder or URL with a manifest, or `digits` for the embedded digits."""
    workers: int | None = Field(None, ge=0, le=256)
    """Processes a rank that decode images; 0 reads on demand. Default: the rank's cores, up to 32."""
    cache_dir: LocalPath | None = None
    """Where a node's ranks share downloaded shards; by default under the temporary folder."""
    cache_gb: float = Field(20.0, gt=0, le=1e9)
    """Size of that cache, past which the shards used longest ago are removed."""
    retries: int = Field(8, ge=0)
    """Further tries of a failed download."""

    task: str = "classes"
    """`classes`, all `attributes`, some crossed (`Smiling+Eyeglasses`), `spurious`, `collage`, `vehicles` or
    `patterns`."""
    samples: int | None = Field(None, gt=0, le=2**40)
    """Train on a seeded, class-balanced subset of this size; for a derived set, how many to make."""
    test_samples: int | None = Field(None, gt=0, le=2**40)
    """Likewise for the test split, but the same for every seed."""
    validation: int = Field(0, ge=0, le=2**40)
    """Training images to set aside for validation, the same for every seed."""
    balance: bool = False
    """Balanced sampling: draw a class for each row of a batch, then one of its images."""

    grid: int = Field(4, ge=2, le=32)
    """Cells along a side of a `collage` or `patterns` image."""
    intensity: float = Field(0.5, ge=0, le=1)
    """Brightness of the animals in `vehicles`."""
    pattern_side: int = Field(8, ge=2, le=64)
    """Side of a pattern, in pixels."""
    pattern_clusters: int = Field(16, ge=1, le=4096)
    """Clusters that the distracting patterns come from."""
    pattern_spread: float = Field(0.05, ge=0, le=1)
    """Size of the noise around a cluster's centre."""
    class_overlap: float = Field(0.0, gt=-1, lt=1)
    """Inner product of the two classes' patterns: the theory's delta_d."""
    distractor_overlap: float = Field(0.3, ge=0, lt=1)
    """Bound on a distractor's inner product with either class's pattern: the theory's delta_r."""

    pad_to: int | None = Field(None, gt=0, le=2048)
    """Pad smaller images with black to this side."""
    resize: int | None = Field(None, gt=0, le=2048)
    """Scale the images to this side."""
    crop_pct: float | None = Field(None, ge=0.1, le=1)
    """Keep this share of each side, around the centre. Default: a pretrained network's own; 0.875 for whole
    photos with `resized_crop`; or else 1."""
    crop_mode: CropMode | None = None
    """`squash` first scales a whole photo to a square. Default: a pretrained network's, or `center`."""
    interpolation: Interpolation | None = None
    """`bilinear` or `bicubic`, for all scaling. Default: a timm network's own, or else `bilinear`."""
    mean: Annotated[tuple[float, ...], _Listed] | None = None
    """Of pixels in [0, 1], for all channels or for each. Default: a pretrained network's, or the data's."""
    std: Annotated[tuple[Scale, ...], _Listed] | None = None
    """Likewise. With 0.5 for both, inputs lie in [-1, 1]."""
    crop: int = Field(0, ge=0, le=2048)
    """Padding of the random crop; 0 is off."""
    resized_crop: float | None = Field(None, gt=0, le=1)
    """Smallest share of the area that a random resized crop keeps, often 0.08."""
    flip: bool = False
    """Mirror half of the training images."""
    randaugment: int = Field(0, ge=0, le=8)
    """RandAugment operations an image, often 2; 0 is off."""
    magnitude: int = Field(9, ge=0, le=30)
    """Strength of those operations, out of 30."""
    mixup: float = Field(0.0, ge=0, le=100)
    """Alpha of mixup's Beta(alpha, alpha), often 0.2; 0 is off."""
    cutmix: float = Field(0.0, ge=0, le=100)
    """Likewise for CutMix, often 1. With both, each row takes one of the two."""
    erase: float = Field(0.0, ge=0, le=1)
    """Random erasing: the chance that a box of an image is replaced with noise, often 0.25."""

    @property
    def rows_together(self) -> int:
        """Rows of a batch that must stay on one rank: mixup and CutMix pair rows 2i and 2i + 1."""
        return 2 if self.mixup or self.cutmix else 1

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        clashes = [("pad_to", "resize"), ("pad_to", "crop_pct"), ("crop", "resized_crop")]
        if self.task in DERIVED_TASKS:
            clashes += [("task", key) for key in ("pad_to", "resize", "crop_pct", "validation")]
        if self.task == "patterns":
            clashes.append(("task", "randaugment"))
        for first, second in clashes:
            if (one := getattr(self, first)) and (other := getattr(self, second)):
                raise ValueError(f"data.{first}={one} does not go with data.{second}={other}; drop one")
        return self
