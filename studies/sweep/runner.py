"""Running a study: what is left of it, side by side, and then its tables and figures."""

import sys
from contextlib import closing

from tqdm import tqdm

from pmoe import folders
from pmoe.engine.monitoring.metrics import shown
from pmoe.errors import UserError
from pmoe.studies.sweep.result import Result
from pmoe.studies.sweep.study import Point, Study, StudyConfig
from pmoe.studies.sweep.workers import Workers
from pmoe.studies.tables import Row

SWEEP = folders.Output("sweep")
MAX_FAULTS = 3


def sweep(study: Study, jobs: int | None = None) -> str:
    """Writes the results under `study.out`, and gives their tables as text."""
    with folders.claim(study.out, SWEEP):
        from pmoe.studies.sweep.preflight import check_study

        results = [Result.read(point.folder, study.options) for point in study.points]
        check_study(study, results)
        inference: list[Row] = []
        try:
            if None in results or study.options.inference:
                device = study.points[0].config.parallel.device
                with closing(Workers(jobs, results.count(None), device)) as workers:
                    _run(study, results, workers)
                    inference = _time_inference(study, workers)
        finally:
            from pmoe.studies.sweep.summary import write_summary

            done = [(point, result) for point, result in zip(study.points, results, strict=True) if result]
            text = write_summary(study, done, inference) if done else ""
    return text


def _measure(point: Point, options: StudyConfig, threads: int) -> Result:
    # Imported in the worker alone: DeepSpeed takes seconds.
    from pmoe.studies.sweep.measure import measure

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
                metric = result.score.name
                bar.write(f"{name}: test {metric} {shown(metric, result.row[metric])}", sys.stderr)
    if faults:
        causes = [f"{name}: {fault}" for fault, name in faults.items()][:MAX_FAULTS]
        raise UserError("\n".join([f"{results.count(None)} of {len(points)} runs failed, such as", *causes]))


def _costs(point: Point, options: StudyConfig, threads: int) -> Row:
    from pmoe.studies.sweep.measure import measure_inference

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
