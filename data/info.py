"""What a model needs to know about its data. It is saved with checkpoints and exports."""

from pmoe.section import Section

MAX_ATTRIBUTES = 63
"""An image's attributes are the bits of one signed 64-bit number."""


class DataInfo(Section):
    channels: int
    height: int
    """As the model sees it, like the width."""
    width: int
    classes: list[str]
    mean: list[float]
    """For each channel, of pixels scaled to [0, 1], like the std."""
    std: list[float]
    groups: list[str] = []  # noqa: RUF012
    """Names of the groups whose accuracy is reported apart, if the task has any."""
    stored_size: tuple[int, int] | None = None
    """Height and width in the shards, where the model's differ."""
    padded: bool = False
    """Whether stored images reach the model's size by padding, rather than by scaling."""
    pixel_range: tuple[float, float] | None = None
    """The values of images deeper than 8 bits that become black and white, if not the usual ones."""
    key_side: int | None = None
    """In a derived set, the side of the cells of which one decides the label."""
