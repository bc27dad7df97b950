import random

import numpy as np
import pytest
import torch
from scipy import stats
from timm.data.random_erasing import RandomErasing
from torchvision.transforms import RandomResizedCrop, autoaugment, v2

from pmoe.data import randaugment
from pmoe.data.augment import Augment, normalise, random_crop, random_flip, resized_crop
from pmoe.data.config import DataConfig
from pmoe.data.info import DataInfo
from pmoe.errors import UserError
from pmoe.noise import image_seeds
from tests.data.samples import dataset, noise, steps

INFO = DataInfo(
    channels=3, height=16, width=16, classes=list("abcd"), mean=[0.4, 0.5, 0.6], std=[0.2, 0.3, 0.4]
)
IMAGES, LABELS = torch.from_numpy(noise(64, 3, 16, 16)), torch.arange(64) % 4
ALL = [
    {"crop": 2, "flip": True},
    {"resized_crop": 0.08, "flip": True, "randaugment": 2, "mixup": 0.4, "cutmix": 1, "erase": 0.5},
]


def keys(count, step=0):
    return image_seeds(0, step, torch.arange(count))


def test_normalising_matches_torchvision():
    torch.testing.assert_close(
        normalise(IMAGES, INFO), v2.functional.normalize(IMAGES / 255, INFO.mean, INFO.std)
    )


@pytest.mark.parametrize("options", ALL)
def test_a_rows_augmentation_does_not_depend_on_the_other_rows(options):
    augment, before = Augment(DataConfig(**options), INFO), IMAGES.clone()
    together = augment(IMAGES, LABELS, keys(64))
    apart = [augment(*part) for part in zip(IMAGES.split(2), LABELS.split(2), keys(64).split(2), strict=True)]
    for expected, parts in zip(together, zip(*apart, strict=True), strict=True):
        torch.testing.assert_close(torch.cat(parts), expected)
    assert not torch.equal(augment(IMAGES, LABELS, keys(64, step=1))[0], together[0])
    assert torch.equal(IMAGES, before)


@pytest.mark.parametrize("options", ALL)
def test_compiled_augmentation_is_one_graph_with_the_same_pixels(options):
    augment = Augment(DataConfig(**options), INFO)
    compiled = torch.compile(augment, fullgraph=True, dynamic=False, backend="aot_eager")
    torch.testing.assert_close(compiled(IMAGES, LABELS, keys(64)), augment(IMAGES, LABELS, keys(64)))


def test_all_but_randaugment_run_without_reading_the_device():
    for options in (ALL[0], {**ALL[1], "randaugment": 0}):
        images, _ = Augment(DataConfig(**options), INFO)(*(x.to("meta") for x in (IMAGES, LABELS, keys(64))))
        assert images.shape == IMAGES.shape


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("options", ALL)
def test_a_gpu_augments_as_the_cpu_does(options):
    augment = Augment(DataConfig(**options), INFO)
    images, targets = augment(IMAGES.cuda(), LABELS.cuda(), keys(64).cuda())
    expected = augment(IMAGES, LABELS, keys(64))
    torch.testing.assert_close(targets.cpu(), expected[1])
    # A pixel that is rounded the other way can move far under equalising or solarising.
    assert ((images.cpu() - expected[0]).abs() > 0.05).float().mean() < 0.01
    assert steps(dataset(), 8, 1)[0].images.is_pinned()


def test_crops_and_flips_are_uniform():
    images = IMAGES[:1].expand(2500, -1, -1, -1)
    padded = torch.nn.functional.pad(IMAGES[0], (2, 2, 2, 2))
    crops = random_crop(images, 2, keys(2500))
    counts = [
        int((crops == padded[:, y : y + 16, x : x + 16]).all((1, 2, 3)).sum()) for y, x in np.ndindex(5, 5)
    ]
    assert sum(counts) == 2500 and stats.chisquare(counts).pvalue > 0.01
    flips = random_flip(images, keys(2500))
    counts = [int((flips == image).all((1, 2, 3)).sum()) for image in (IMAGES[0], IMAGES[0].flip(-1))]
    assert sum(counts) == 2500 and stats.chisquare(counts).pvalue > 0.01


def test_resized_crops_have_torchvisions_boxes():
    ramp = (torch.arange(400) + 0.5) / 400
    where = torch.stack(torch.meshgrid(ramp, ramp, indexing="ij"))[None].expand(1000, -1, -1, -1)
    # The inner pixels' filters stay inside the box, and so give their own places.
    crops = resized_crop(where, 0.08, (4, 4), keys(1000))
    sides = 4 * (crops[..., 2, 2] - crops[..., 1, 1])
    ours = torch.cat([crops[..., 1, 1] - sides * 3 / 8, sides], 1)
    torch.manual_seed(0)
    theirs = (
        torch.tensor([RandomResizedCrop.get_params(where[0], (0.08, 1), (3 / 4, 4 / 3)) for _ in range(1000)])
        / 400
    )
    for column in range(4):
        assert stats.ks_2samp(ours[:, column], theirs[:, column]).pvalue > 0.01


def test_a_resized_crop_cuts_the_stored_image_while_evaluation_scales_it():
    data = dataset(resize=20, resized_crop=0.5)
    (batch,) = steps(data, 4, 1)
    assert batch.images.shape[2:] == (28, 28)
    assert Augment(data.config, data.info)(batch.images, batch.labels, keys(4))[0].shape[2:] == (20, 20)
    assert next(data.eval_batches("test", 4, 0, 1)).images.shape[2:] == (20, 20)


@pytest.mark.parametrize("magnitude", [9, 30])
def test_randaugments_operations_are_torchvisions(magnitude):
    theirs = autoaugment.RandAugment()
    space = theirs._augmentation_space(31, (16, 16))
    for operation, (name, (levels, signed)) in zip(randaugment.OPERATIONS, space.items(), strict=True):
        for sign in (1, -1):
            level = float(levels[magnitude]) * (sign if signed else 1) if levels.ndim else 0.0
            expected = autoaugment._apply_op(IMAGES[0], name, level, theirs.interpolation, None)
            torch.testing.assert_close(
                operation(IMAGES, sign * magnitude / 30)[0], expected, atol=1, rtol=0, msg=name
            )


def test_mixup_blends_pairs_and_their_targets_alike_by_a_beta_draw():
    images, labels = IMAGES[:2, :, :2, :2].repeat(1000, 1, 1, 1), torch.tensor([0, 1]).repeat(1000)
    mixed, targets = Augment(DataConfig(mixup=0.4), INFO)(images, labels, keys(2000))
    torch.testing.assert_close(targets.sum(1), torch.ones(2000))
    torch.testing.assert_close(
        mixed, torch.einsum("bk,kchw->bchw", targets[:, :2], normalise(images[:2], INFO))
    )
    assert stats.kstest(targets[torch.arange(2000), labels], stats.beta(0.4, 0.4).cdf).pvalue > 0.01


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("side", [5, 40])
def test_a_resized_crop_is_antialiased_as_torchvisions_is(mode, side):
    # No other box than the whole image has all of its area.
    crops = resized_crop(IMAGES.float(), 1, (side, side), keys(64), mode)
    expected = torch.nn.functional.interpolate(IMAGES.float(), side, mode=mode, antialias=True)
    torch.testing.assert_close(crops, expected, rtol=0, atol=0.01)


def test_randaugment_on_large_images_equals_its_operations_one_by_one():
    images = torch.from_numpy(noise(2, 130, 130, 3) // 2).permute(0, 3, 1, 2)
    augment = randaugment.RandAugment(1, 12, (130, 130), "cpu")
    for draw in randaugment.DRAWS:
        assert torch.equal(augment._by_rows(images, torch.full((2, 1), draw)), augment._apply(draw, images))


def two_colours(count, side=24):
    """Normalised, each row is its own label throughout."""
    labels = torch.tensor([0, 1]).repeat(count // 2)
    info = INFO.model_copy(update={"mean": [0] * 3, "std": [1] * 3})
    return (255 * labels).byte().view(-1, 1, 1, 1).expand(-1, 3, side, side), labels, info


def test_cutmix_pastes_torchvisions_boxes_and_gives_their_share_to_the_target():
    images, labels, info = two_colours(2000)
    mixed, targets = Augment(DataConfig(cutmix=1), info)(images, labels, keys(2000))
    torch.testing.assert_close(targets[:, 1], mixed.mean((1, 2, 3)))
    pasted = mixed[::2, 0].round().bool()
    assert torch.equal(pasted, pasted.any(1, keepdim=True) & pasted.any(2, keepdim=True))
    torch.manual_seed(0)
    cutmix = v2.CutMix(alpha=1.0, num_classes=2)
    theirs = torch.stack([cutmix(images[:2].float(), labels[:2])[0][0, 0] for _ in range(1000)]).bool()
    assert stats.ks_2samp(pasted.sum((1, 2)), theirs.sum((1, 2))).pvalue > 0.01


def test_with_mixup_and_cutmix_half_of_the_rows_take_each():
    images, labels, info = two_colours(2000)
    mixed, targets = Augment(DataConfig(cutmix=1, mixup=5), info)(images, labels, keys(2000))
    torch.testing.assert_close(targets[:, 1], mixed.mean((1, 2, 3)))
    blended = int(((mixed - mixed.round()).abs() > 1e-3).all((1, 2, 3)).sum())
    assert stats.binomtest(blended, 2000).pvalue > 0.01


def test_random_erasing_has_timms_boxes_and_noise():
    images, labels, info = two_colours(2000)
    erased, targets = Augment(DataConfig(erase=0.25), info)(images * 0, labels, keys(2000))
    random.seed(0)
    theirs = RandomErasing(0.25, mode="pixel", device="cpu")(torch.zeros(images.shape))
    assert torch.equal(targets, labels)
    ours, theirs = (each[each.any((1, 2, 3)), 0] != 0 for each in (erased, theirs))
    assert stats.binomtest(len(ours), 2000, 0.25).pvalue > 0.01
    for measure in (
        lambda box: box.sum((1, 2)),
        lambda box: box.any(1).sum(1),
        lambda box: box.any(2).byte().argmax(1),
    ):
        assert stats.ks_2samp(measure(ours), measure(theirs)).pvalue > 0.01
    assert stats.kstest(erased[erased != 0][:5000], "norm").pvalue > 0.01


def test_a_recipe_may_set_the_mean_and_std():
    info = dataset(mean=0.5, std=[0.25]).info
    assert (info.mean, info.std) == ([0.5], [0.25])
    with pytest.raises(UserError, match=r"data\.mean has 3 values for 1 channels"):
        dataset(mean=[0.1, 0.2, 0.3])
