"""Running a study: what is left of it, side by side, and then its tables and figures."""

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from tqdm import tqdm

from pmoe.data.config import DataConfig
from pmoe.engine.recipe import flatten, keys_of, make_config, read_yaml
from pmoe.errors import UserError
from pmoe.studies.result import Result
from pmoe.studies.study import Point, Study, StudyConfig
from pmoe.studies.tables import Row
from pmoe.studies.workers import Workers

LOCK = ".pmoe-sweep"
MAX_FAULTS = 3
FREE = (
    *("run.dir", "train.compile", "model.recompute", "parallel.", "log.", "checkpoint."),
    *(f"data.{key}" for key in DataConfig.FREE_ON_RESUME - {"shards"}),
)
"""Stricter than a run's own resume: a run that was made longer is not the run that its row claims."""


def sweep(study: Study, jobs: int | None = None) -> str:
    """Writes the results under `study.out`, and gives their tables as text."""
    with _claim(study.out):
        for point in study.points:
            _refuse_changes(point)
        results = [Result.read(point.folder, study.options) for point in study.points]
        inference: list[Row] = []
        try:
            if None in results or study.options.inference:
                device = study.points[0].config.parallel.device
                with closing(Workers(jobs, results.count(None), device)) as workers:
                    _run(study, results, workers)
                    inference = _time_inference(study, workers)
        finally:
            from pmoe.studies.summary import write_summary

            done = [(point, result) for point, result in zip(study.points, results, strict=True) if result]
            text = write_summary(study, done, inference) if done else ""
    return text


@contextmanager
def _claim(out: Path) -> Iterator[None]:
    try:
        out.mkdir(parents=True, exist_ok=True)
        if not (out / LOCK).exists() and not (out / "runs").exists() and any(out.iterdir()):
            raise UserError(f"--out {out} holds files but is not a sweep; choose a new or empty folder")
        (out / LOCK).mkdir(exist_ok=True)
        lock = FileLock(out / LOCK / "lock").acquire(blocking=False)
    except Timeout as error:
        raise UserError(f"another sweep is running in {out}; end it, or choose another --out") from error
    except OSError as error:
        raise UserError(f"cannot use --out {out}: {error.strerror}; choose another folder") from error
    with lock:
        yield


def _refuse_changes(point: Point) -> None:
    if not (point.folder / Result.FILE).exists() and not any(point.folder.glob("checkpoints/step-*")):
        return
    before = keys_of(make_config(flatten(read_yaml(point.folder / "config.yaml"))))
    now = keys_of(point.config)
    # The run recorded its device's default.
    now["train.precision"] = now["train.precision"] or before["train.precision"]
    if changed := [
        f"{key}={before.get(key)}, not {now.get(key)}"
        for key in before | now
        if before.get(key) != now.get(key) and not key.startswith(FREE)
    ]:
        raise UserError(
            f"{point.folder} was run with {'; '.join(changed)}. Change that back, or use another --out"
        )


def _measure(point: Point, options: StudyConfig, threads: int) -> Result:
    # Imported in the worker alone: DeepSpeed takes seconds.
    from pmoe.studies.measure import measure

    return measure(point, options, threads)


def _run(study: Study, results: list[Result | None], workers: Workers) -> None:
    """Fills in `results`. One run that fails, by diverging say, does not hold up the others."""
    points = study.points
    # Seed by seed, so that a sweep cut short has every curve; long runs first, so that all end together.
    todo = sorted(
        (index for index, result in enumerate(results) if result is None),
        key=lambda index: (points[index].config.run.seed, -(points[index].config.data.samples or 0)),
    )
    print(f"{len(todo)} of {len(points)} runs to do, {workers.jobs} at a time", file=sys.stderr)
    tasks = [(points[index], study.options, max(1, workers.cores // workers.jobs)) for index in todo]
    faults: dict[str, str] = {}
    with tqdm(total=len(points), initial=len(points) - len(todo), unit="run", disable=None) as bar:
        for number, result in workers.each(_measure, tasks):
            name = points[todo[number]].folder.name
            bar.update()
            if isinstance(result, UserError):
                faults.setdefault(str(result), name)
            else:
                results[todo[number]] = result
                bar.write(f"{name}: accuracy {result.row['accuracy']:.2%}", sys.stderr)
    if faults:
        causes = [f"{name}: {fault}" for fault, name in faults.items()][:MAX_FAULTS]
        raise UserError("\n".join([f"{results.count(None)} of {len(points)} runs failed, such as", *causes]))


def _costs(point: Point, options: StudyConfig, threads: int) -> Row:
    from pmoe.studies.measure import measure_inference

    return point.variant | measure_inference(point, options, threads)


def _time_inference(study: Study, workers: Workers) -> list[Row]:
    """One run of each variant, with the machine to itself."""
    rows = []
    variants = {tuple(point.variant.values()): point for point in study.points if study.options.inference}
    for point in variants.values():
        ((_, row),) = workers.each(_costs, [(point, study.options, workers.cores)])
        if isinstance(row, UserError):
            raise row
        rows.append(row)
    return rows
