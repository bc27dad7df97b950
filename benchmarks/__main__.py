import argparse
import importlib
import json
from pathlib import Path

from pmoe.engine.config.sections import ParallelConfig
from pmoe.engine.runtime.world import join
from pmoe.models.ops.bf16 import multiply_bf16_in_fp32

SUITES = (
    "cluster",
    "traffic",
    "layer",
    "shapes",
    "wrn",
    "dense",
    "vit",
    "heads",
    "data",
    "growth",
    "save",
    "predict",
)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Time pmoe beside its peers.")
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the rows here too")
    parser.add_argument("--threads", type=int, default=1, help="CPU threads a rank, for both sides")
    parser.add_argument(
        "--mbit", type=int, nargs="+", help="for cluster: the links' rates; 0 is the loopback"
    )
    parser.add_argument(
        "--photos", type=Path, metavar="DIR", help="for data and predict: JPEGs in place of synthetic ones"
    )
    args = parser.parse_args()
    if args.photos and args.suite not in ("data", "predict"):
        parser.error("--photos is for the data and predict suites")
    if args.mbit and args.suite != "cluster":
        parser.error("--mbit is for the cluster suite")
    # This also applies pmoe's allocator and matmul settings, so the peers get them too.
    world = join(ParallelConfig(threads=args.threads))
    if args.suite in ("cluster", "traffic"):
        multiply_bf16_in_fp32()
    rows, options = (
        [],
        {name: value for name, value in (("mbits", args.mbit), ("photos", args.photos)) if value},
    )
    for row in importlib.import_module(f"benchmarks.{args.suite}").run(world.device, **options):
        rows.append(row)
        if world.rank == 0:
            figures = [
                f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v}" for k, v in row.items() if k != "case"
            ]
            speedup = f"{row['peer_ms'] / row['ours_ms']:.2f}x"
            print(f"{row['case']}: {speedup}  {'  '.join(figures)}", flush=True)
    if args.json and world.rank == 0:
        args.json.write_text(json.dumps(rows, indent=2) + "\n")


if __name__ == "__main__":
    main()
