"""What a sweep keeps of a finished run, so that it need not open the run again."""

from pathlib import Path
from typing import ClassVar, Literal, NamedTuple, Self

from pydantic import BaseModel, ValidationError

from pmoe import folders
from pmoe.studies.sweep.study import StudyConfig
from pmoe.studies.tables import Row


class Score(NamedTuple):
    """The metric by which a task's runs are compared."""

    name: str = "accuracy"
    higher_is_better: bool = True

    @property
    def sign(self) -> int:
        return 1 if self.higher_is_better else -1

    def reaches(self, value: float, target: float) -> bool:
        return self.sign * value >= self.sign * target


ACCURACY = Score()


class Evaluation(NamedTuple):
    """One made during training, with the cost up to then."""

    score: float
    epoch: float
    seconds: float
    flops: int


class Result(BaseModel):
    FILE: ClassVar[str] = "result.json"

    version: Literal[1] = 1
    best: bool
    hessian: int
    score: Score = ACCURACY
    row: Row
    evaluations: list[Evaluation]
    routing: list[list[float]] = []
    """For each row and column of the last MoE layer's patches, its share of the gate weight."""
    data_fingerprint: str = ""
    """Its checkpoints have that too, but may have been deleted to save space."""

    @classmethod
    def read(cls, run: Path, options: StudyConfig) -> Self | None:
        """None unless it is whole, and was measured with these options; the run can always give it again."""
        try:
            result = cls.model_validate_json((run / cls.FILE).read_bytes())
        except (FileNotFoundError, ValidationError):
            return None
        return result if (result.best, result.hessian) == (options.best, options.hessian) else None

    def write(self, run: Path) -> None:
        folders.write(run / self.FILE, self.model_dump_json())
