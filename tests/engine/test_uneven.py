"""A batch that the ranks do not divide gives the step that one plain PyTorch process takes."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pmoe.engine.config.layout import batch_rows, micro_batch, own_rows
from tests.engine.test_parity import (
    ALL_LOSSES,
    HEAD,
    NETWORKS,
    ROUTERS,
    assert_plain_steps,
    config_of,
    trajectory,
)
from tests.ranks import run_ranks

KINDS = {
    "wrn": f"{NETWORKS['wrn']} model.width=3 moe.experts=6",
    "top-k conv experts": f"{NETWORKS['wrn']} model.width=3 moe.experts=6 moe.router=top_k",
    "per-image head": f"{HEAD} moe.experts=6 moe.router=top_k moe.form=shazeer {ALL_LOSSES}",
    "expert choice": f"tiny-vit moe.experts=6 model.drop_path=0.3 {ALL_LOSSES}",
    "bias": f"tiny-vit moe.experts=6 moe.router=top_k moe.bias_rate=0.01 {ALL_LOSSES}",
    "dropless": f"{ROUTERS['dropless']} moe.experts=6",
    "mixture": "tiny-vit moe.experts=6 moe.router=mixture",
    "soft": "tiny-vit moe.experts=6 moe.router=soft moe.losses.importance=0.1",
}


def drawn(seed):
    """A number of ranks for this seed, and for each kind a recipe whose groups they do not divide."""
    draw, lines = random.Random(seed), {}
    ranks = draw.choice([2, 3, 3, 4, 5, 6]) if seed > 1 else (3, 2)[seed]
    for kind, line in KINDS.items():
        group = 1 if kind in ("dropless", "soft") else draw.choice([1, 2, 3])
        mixup, accumulate = draw.random() < 0.4, draw.choice([1, 1, 2])
        together = group * 2 if mixup and group % 2 else group
        groups = draw.choice([count for count in range(1, 2 * ranks + 2) if count % ranks])
        keys = {
            "moe.group": group,
            "data.mixup": 0.2 * mixup,
            "train.accumulate": accumulate,
            "train.batch_size": groups * together * accumulate,
            "parallel.expert_ranks": draw.choice([n for n in (1, 2, 3, 6) if ranks % n == 0]),
            "parallel.zero": draw.randrange(3),
        }
        lines[kind] = " ".join([line, *(f"{k}={v}" for k, v in keys.items() if (k, v) != ("moe.group", 1))])
    return ranks, lines


def two_steps_of_each(world, lines):
    paths = {kind: trajectory(world, config_of(line), steps=2) for kind, line in lines.items()}
    return paths if world.rank == 0 else None


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 7))])
def test_drawn_batches_groups_and_ranks_take_the_plain_step_and_log_one_ranks_figures(seed):
    ranks, lines = drawn(seed)
    paths = run_ranks(ranks, two_steps_of_each, lines)[0]
    alone = run_ranks(1, two_steps_of_each, lines)[0]
    for kind, line in lines.items():
        print(ranks, line)
        assert_plain_steps(config_of(line), paths[kind], tolerance=2e-5)
        # The gradients' norms have been checked above, where a ReLU's input may round to either side of 0.
        ours, theirs = (
            {k: v for k, v in own[kind][1][0].items() if "grad_norm" not in k} for own in (paths, alone)
        )
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-5)


@given(st.integers(1, 40), st.integers(1, 3), st.integers(1, 3), st.integers(1, 30))
def test_each_image_counts_once_in_whole_groups_and_all_ranks_compute_as_many(
    ranks, accumulate, group, groups
):
    micro = group * groups
    config = config_of(
        f"tiny-vit train.accumulate={accumulate} moe.group={group}", f"train.batch_size={micro * accumulate}"
    )
    own, each = [own_rows(config, rank, ranks) for rank in range(ranks)], micro_batch(config, ranks)
    assert [row for rows in own for row in rows] == list(range(micro))
    assert max(map(len, own)) == each <= min(map(len, own)) + group
    for rank, mine in enumerate(own):
        rows = batch_rows(config, rank, ranks)
        assert len(rows) == each * accumulate and len(mine) % group == 0
        for number in range(accumulate):
            part = [row - number * micro for row in rows[number * each : (number + 1) * each]]
            assert part[: len(mine)] == list(mine) and set(part) <= set(range(micro))
