"""One point of a study, in a worker: train it with the ordinary trainer, then measure it."""

from functools import partial

from pmoe.engine.checkpoints.stored import open_run
from pmoe.engine.config.keys import keys_of
from pmoe.engine.config.schedule import Schedule
from pmoe.engine.monitoring import metrics
from pmoe.engine.runtime.world import World, join
from pmoe.engine.training.classification import Classification
from pmoe.engine.training.evaluate import evaluate, rows_at_once
from pmoe.engine.training.flops import flops_per_image
from pmoe.engine.training.job import train
from pmoe.models.layer import moe_layers
from pmoe.processes import set_rank_cores
from pmoe.studies.hessian import Curvature
from pmoe.studies.routing import ObservedRouting, hit_rates, observe
from pmoe.studies.sweep.inference import inference_costs
from pmoe.studies.sweep.result import Evaluation, Result, Score
from pmoe.studies.sweep.study import Point, StudyConfig
from pmoe.studies.tables import Row
from pmoe.studies.trained import Trained

ROUTED_IMAGES = 1000


def _join(point: Point, threads: int) -> World:
    parallel = point.config.parallel
    world = join(parallel.model_copy(update={"threads": parallel.threads or threads}))
    # The sweep's other runs have the rest.
    set_rank_cores(threads)
    return world


def _open(point: Point, options: StudyConfig, world: World) -> Trained:
    """The study names the same code, so that is trusted."""
    keys = {key: value for key, value in keys_of(point.config).items() if key.startswith("data.")}
    return Trained(open_run(point.folder, options.best, True, keys), world.device)


def measure(point: Point, options: StudyConfig, threads: int) -> Result:
    world = _join(point, threads)
    closing = train(point.config, world, quiet=True)
    run = _open(point, options, world)
    metric, rows = run.task.metric, rows_at_once(run.config.train, world)
    schedule = Schedule(run.config, run.dataset.counts["train"])
    evaluations = _evaluations(point, run, schedule, closing[metric])
    scores = {
        split: evaluate(run.network, run.task, run.dataset, split, rows, world)
        for split in run.dataset.counts
    }
    test = scores.pop("test")
    row: Row = {
        "samples": run.dataset.counts["train"],
        "seed": run.config.run.seed,
        metric: test[metric],
        "seconds": evaluations[-1].seconds,
        "flops": evaluations[-1].flops,
        **{
            name: value
            for name, value in test.items()
            if name != "count" and "group" not in name and "/" not in name
        },
        **{
            f"{split}_{name}": score[name]
            for split, score in scores.items()
            for name in (metric, "loss")
            if name in score
        },
        **{name: value for name, value in test.items() if "group" in name or "/" in name},
    }
    if options.best:
        row["best_epoch"] = run.step / schedule.epoch_steps
    routing = _last_routing(run, "test")
    row |= _hits(run, routing) | _curvature(run, options)
    result = Result(
        best=options.best,
        hessian=options.hessian,
        score=Score(metric, run.task.higher_is_better),
        row=row,
        evaluations=evaluations,
        routing=routing.mean_map().sum(0).tolist() if routing else [],
        data_fingerprint=run.dataset.fingerprint,
    )
    result.write(point.folder)
    return result


def _evaluations(point: Point, run: Trained, schedule: Schedule, closing: float) -> list[Evaluation]:
    """Time comes from the log, so it is the steps' alone, and adds up over resumes."""
    step_flops = flops_per_image(run.config, run.dataset.info) * run.config.train.batch_size
    evaluations, seconds, before = [], 0.0, 0
    for line in metrics.read(point.folder):
        step = int(line["step"])
        seconds, before = seconds + (step - before) * line["perf/step_ms"] / 1000, step
        # A signal may have cut the last evaluation short, before it was logged.
        if (
            score := line.get(f"eval/{run.task.metric}", closing if step == schedule.steps else None)
        ) is not None:
            # Fitting the routers alone is one dot product an image, which is nothing beside a full step.
            flops = step_flops * max(0, step - schedule.router_steps)
            evaluations.append(Evaluation(score, step / schedule.epoch_steps, seconds, flops))
    return evaluations


def _last_routing(run: Trained, split: str) -> ObservedRouting | None:
    layers = observe(run, run.sample(split, ROUTED_IMAGES)) if moe_layers(run.network) else {}
    return next(reversed(layers.values()), None)


def _hits(run: Trained, test: ObservedRouting | None) -> Row:
    """Where the data knows its key patch."""
    if not run.dataset.info.key_side or test is None or (train := _last_routing(run, "train")) is None:
        return {}
    hits = hit_rates(train, test)
    means = {
        f"key_{name}": sum(getattr(hit, name) * hit.images for hit in hits) / sum(hit.images for hit in hits)
        for name in ("routed", "first", "top4")
    }
    return means | {f"key_first/{run.dataset.info.classes[hit.label]}": hit.first for hit in hits}


def _curvature(run: Trained, options: StudyConfig) -> Row:
    row: Row = {}
    for split in ("train", "test") if options.hessian else ():
        batches = run.batches(run.sample(split, options.hessian), options.hessian_batch_size)
        curvature = Curvature(run.network, run.task, batches)
        row[f"{split}_eigenvalue"] = curvature.top(1)[0][0]
        row[f"{split}_trace"], row[f"{split}_trace_error"] = curvature.trace()
    return row


def measure_inference(point: Point, options: StudyConfig, threads: int) -> Row:
    run = _open(point, options, _join(point, threads))
    (inputs,) = run.batches(run.sample("test", options.inference), options.inference)
    if isinstance(run.task, Classification):
        return inference_costs(run.network, partial(run.network, inputs.images), inputs.images)
    # Only its task knows how to call any other network.
    return inference_costs(run.network, partial(run.task.metrics, run.network, *inputs), inputs.images)
