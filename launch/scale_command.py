"""`pmoe scale`: measure the points that fit here, write job scripts for the rest, and merge all results."""

import argparse
import math
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pmoe import folders
from pmoe.address import without_credentials
from pmoe.launch.options import count, local_path, positive
from pmoe.launch.ranks import start_ranks

if TYPE_CHECKING:
    from pmoe.engine.config.sections import Config
    from pmoe.studies.scaling.points import ScalingPoint
    from pmoe.studies.tables import Row

_count = count(most=65536)


def _counts(text: str) -> list[int]:
    return sorted(set(map(_count, text.split(","))))


def add_commands(commands: argparse._SubParsersAction) -> None:
    scale = commands.add_parser("scale", help="strong and weak scaling, beside the dense baseline")
    scale.set_defaults(run=_scale)
    add = scale.add_argument
    add("recipe", help="a YAML file, or the name of a shipped recipe")
    add("overrides", nargs="*", metavar="key=value", default=[])
    add("--out", type=local_path, required=True, help="a folder; points already measured there are kept")
    add("--ranks", type=_counts, required=True, help="numbers of ranks, such as 1,2,4")
    add("--expert-ranks", type=_counts, help="sizes of an expert group; default: the most inside a node")
    add("--experts", type=_counts, help="numbers of experts; default: the recipe's")
    add("--steps", type=_count, default=10, help="timed steps for each point")
    add("--node-ranks", type=_count, help="ranks on each node; default: this one's GPUs, or else cores")
    add("--link-gbit", type=positive, default=400, help="for the projection: a rank's speed to other nodes")
    add("--node-gbit", type=positive, default=3600, help="the same inside a node")
    add("--tflops", type=positive, help="for the projection: what a rank sustains; default: as measured")
    add("--measure", action="store_true", help="under a launcher: only measure the points of its size")


def _scale(args: argparse.Namespace) -> None:
    from pmoe.engine.config.recipe import load_recipe
    from pmoe.engine.runtime.rendezvous import world_size
    from pmoe.studies.scaling.points import SCALING, pending, plan, refuse_other_data, table

    config, out = load_recipe(args.recipe, args.overrides), args.out
    from pmoe.data.loading.dataset import open_dataset

    local = 0 if args.measure and args.node_ranks else _local_ranks(config)
    node_ranks, dataset = args.node_ranks or local, open_dataset(config.data, config.run.seed)
    points = plan(config, args.ranks, args.expert_ranks, args.experts, node_ranks, dataset.counts["train"])
    refuse_other_data(points, out, dataset.fingerprint)
    if args.measure or world_size() > 1:
        from pmoe.engine.runtime.world import join

        # First, as DeepSpeed chooses its device when it is imported.
        world = join(points[0].config.parallel)
        from pmoe.studies.scaling.measure import measure_pending

        measure_pending(points, out, world, args.steps)
        return

    with folders.claim(out, SCALING):
        argv = [*args.argv, "--node-ranks", str(node_ranks), "--measure"]
        for ranks in args.ranks:
            if not pending(points, out, ranks):
                continue
            if ranks > min(node_ranks, local):
                job = _write_job(out, ranks, node_ranks, config, argv)
                if config.data.shards.has_credentials:
                    print(f"{job} leaves out the credentials of data.shards; add them to its last line")
                print(f"for {ranks} ranks: sbatch {shlex.quote(str(job))}, then run this command again")
            elif status := start_ranks(ranks, argv):
                sys.exit(status)
        if rows := table(points, out):
            _write_results(args, out, rows, points, node_ranks)


def _local_ranks(config: "Config") -> int:
    import torch

    from pmoe.engine.runtime.devices import pick_device

    if pick_device(config.parallel.device).type == "cuda":
        return torch.cuda.device_count()
    return max(1, len(os.sched_getaffinity(0)) // (config.parallel.threads or 1))


CORES_A_GPU = 8
"""As `pmoe sbatch` asks for. With Slurm's default of one, the loader would bind every point."""


def _write_job(out: Path, ranks: int, node_ranks: int, config: "Config", argv: Sequence[str]) -> Path:
    each = min(ranks, node_ranks)
    gpus = f"#SBATCH --gpus-per-node={each}\n" if config.parallel.device != "cpu" else ""
    cores = config.parallel.threads or (CORES_A_GPU if gpus else 1)
    path = out / f"{ranks}-ranks.sbatch"
    folders.write(
        path,
        "#!/bin/bash\n"
        "# Any launcher will do in place of srun. The output folder must be shared by the nodes.\n"
        f"#SBATCH --job-name=pmoe-scale\n#SBATCH --time=00:30:00\n#SBATCH --nodes={math.ceil(ranks / each)}\n"
        f"#SBATCH --ntasks={ranks}\n#SBATCH --ntasks-per-node={each}\n{gpus}"
        f"#SBATCH --cpus-per-task={cores}\n"
        "# Some versions of srun do not inherit it.\nexport SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK\n"
        f"cd {shlex.quote(str(Path.cwd()))} || exit\n"
        f"srun pmoe {shlex.join(map(without_credentials, argv))}\n",
    )
    return path


def _write_results(
    args: argparse.Namespace, out: Path, rows: list["Row"], points: list["ScalingPoint"], node_ranks: int
) -> None:
    from pmoe.engine.parallel.planning.hardware import H100
    from pmoe.studies.scaling import figures, projection
    from pmoe.studies.tables import as_text, write_csv

    hardware = H100._replace(tflops=args.tflops or 0, node_gbit=args.node_gbit, link_gbit=args.link_gbit)
    projected = projection.of_study(points, out, node_ranks, hardware)
    write_csv(out / "scaling.csv", rows)
    write_csv(out / "projection.csv", projected)
    folders.write(out / "scaling.png", figures.measured(rows))
    folders.write(out / "phases.png", figures.by_phase(rows))
    if projected:
        folders.write(out / "projection.png", figures.projected(projected))
    folders.write(out / "scaling.txt", as_text(rows) + "\n")
    print(as_text(rows))
    print(f"\nTables, plots, and a projection (not a measurement) to 1,024 ranks are in {out}")
