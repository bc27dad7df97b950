import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pydantic import ValidationError

from pmoe.data.loading import selection
from pmoe.errors import UserError
from tests.data.samples import ATTRIBUTES, dataset, joined, noise, steps, whole, write_shards

MARKS = noise(2000, len(ATTRIBUTES), seed=1) % 2
_, BLACK, BLOND, GLASSES, SMILING, _ = MARKS.T


@pytest.fixture(scope="module")
def faces(tmp_path_factory):
    images = write_shards(folder := tmp_path_factory.mktemp("faces"), [700, 1000, 300], attributes=MARKS)
    numbers = {image.tobytes(): number for number, image in enumerate(images)}
    return folder, lambda batch: [numbers[image.tobytes()] for image in batch.images.numpy()]


def test_two_attributes_make_four_classes(faces):
    data = dataset(faces[0], task="smiling+Eyeglasses")
    assert data.info.classes[1:3] == ["not Smiling, Eyeglasses", "Smiling, not Eyeglasses"]
    batch = joined(steps(data, 100, 20))
    assert sorted(numbers := faces[1](batch)) == list(range(2000))
    assert batch.labels.tolist() == (2 * SMILING + GLASSES)[numbers].tolist()


@pytest.mark.parametrize("hold_bytes", [0, selection.HOLD_BYTES])
def test_spurious_hair_colour(faces, monkeypatch, hold_bytes):
    monkeypatch.setattr(selection, "HOLD_BYTES", hold_bytes)
    data = dataset(faces[0], task="spurious", samples=400)
    train, test = joined(steps(data, 40, 10)), whole(data, "test")
    assert train.groups.bincount().tolist() == [10, 190, 190, 10]
    assert len(set(test.groups.bincount().tolist())) == 1 and len(test.ids) > 800
    for batch in (train, test):
        numbers = faces[1](batch)
        assert len(set(numbers)) == len(numbers)
        assert batch.labels.tolist() == SMILING[numbers].tolist()
        assert (BLACK != BLOND)[numbers].all()
        named = [
            f"{'' if SMILING[n] else 'not '}Smiling, {'Black' if BLACK[n] else 'Blond'}_Hair" for n in numbers
        ]
        assert [data.info.groups[group] for group in batch.groups] == named


def test_subsets_are_balanced_seeded_and_nested_and_the_test_set_is_fixed(faces):
    def subset(seed, samples, split="train"):
        batch = whole(dataset(faces[0], seed, task="Smiling", samples=samples, test_samples=50), split)
        assert batch.labels.bincount().tolist() == [len(batch.ids) // 2] * 2
        return set(faces[1](batch))

    assert len(subset(0, 100)) == 100
    assert subset(0, 100) == subset(0, 100) != subset(1, 100)
    assert subset(0, 100) < subset(0, 300)
    assert subset(0, 100, "test") == subset(1, 300, "test")
    assert sorted(whole(dataset(samples=25)).labels.bincount().tolist()) == [2] * 5 + [3] * 5


def test_validation_is_apart_from_any_subset(faces):
    data = dataset(faces[0], validation=200, samples=1800)
    assert sorted(faces[1](whole(data)) + faces[1](whole(data, "validation"))) == list(range(2000))
    assert faces[1](whole(data, "validation")) == faces[1](
        whole(dataset(faces[0], 7, validation=200), "validation")
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"task": "Smilng"}, "did you mean Smiling"),
        ({"task": "Smiling+smiling"}, "each once"),
        ({"samples": 2010}, "data.samples=2010 is too many; use at most 2000"),
        ({"validation": 2000}, "leave no training images"),
        ({"task": "collage"}, "needs digits"),
        ({"task": "vehicles"}, "needs CIFAR-10"),
        ({"task": "patterns", "samples": 10**8}, "past the limit"),
    ],
)
def test_an_impossible_task_names_the_remedy(faces, keys, message):
    with pytest.raises(UserError, match=message):
        dataset(faces[0], **keys)


def test_keys_that_clash_are_refused():
    with pytest.raises(ValidationError, match=r"data\.task=collage does not go with data\.pad_to=32"):
        dataset(task="collage", pad_to=32)


def cells_of(batch, side):
    """Every image's cells, and which of them its key patch is."""
    cells = batch.images.unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 1, 4, 5)
    top, left, bottom, right = batch.key_patch.T
    assert (bottom - top == side).all() and (right - left == side).all()
    is_key = F.one_hot(top // side * cells.shape[1] + left // side, cells.shape[1] ** 2).bool()
    assert is_key.any(0).all()
    return cells.flatten(1, 2), is_key


@pytest.mark.parametrize(("split", "count"), [("train", 300), ("test", 1000)])
def test_a_collage_has_one_key_digit_among_others_from_its_own_split(split, count):
    data = dataset(task="collage", samples=300)
    batch, source = whole(data, split), whole(dataset(), split)
    assert batch.images.shape == (count, 1, 112, 112) and (data.info.mean, data.info.std) == ([0], [1])
    digit = {
        image.numpy().tobytes(): int(label) for image, label in zip(source.images, source.labels, strict=True)
    }
    cells, is_key = cells_of(batch, 28)
    digits = torch.tensor([[digit[cell.tobytes()] for cell in image] for image in cells.numpy()])
    assert torch.equal(digits[is_key], batch.labels) and batch.labels.sum() == count // 2
    assert digits[~is_key].unique().tolist() == list(range(2, 10))
    assert torch.equal(whole(dataset(seed=1, task="collage", samples=300), split).images, batch.images) == (
        split == "test"
    )


def test_vehicles_are_bright_among_dimmed_animals(tmp_path):
    halved = write_shards(tmp_path, [100], (3, 32, 32)).reshape(100, 3, 16, 2, 16, 2).mean((3, 5))
    batch = whole(dataset(tmp_path, task="vehicles", intensity=0.25))
    cells, is_key = cells_of(batch, 16)
    for chosen, brightness, classes in [(is_key, 1, None), (~is_key, 0.25, [2, 3, 4, 5, 6, 7])]:
        errors = np.abs(cells[chosen].numpy()[:, None] - brightness * halved).max((2, 3, 4))
        assert errors.min(1).max() <= 0.5
        found = errors.argmin(1)
        if classes:
            assert sorted(set(found % 10)) == classes
        else:
            assert (found % 10).tolist() == [[0, 1, 8, 9][label] for label in batch.labels]
            assert len(set(found)) == 40


@pytest.mark.parametrize(("class_overlap", "bound"), [(0.0, 0.3), (0.8, 0.6), (-0.5, 0.0)])
def test_patterns_meet_the_theorys_conditions(class_overlap, bound):
    keys = {"class_overlap": class_overlap, "distractor_overlap": bound, "pattern_clusters": 5, "grid": 3}
    data = dataset(task="patterns", samples=100, test_samples=100, **keys)
    train, test = whole(data), whole(data, "test")
    assert not torch.equal(train.images, test.images)
    cells, is_key = cells_of(batch := joined([train, test]), 8)
    patterns = cells.flatten(2)
    torch.testing.assert_close(patterns.norm(dim=-1), torch.ones(200, 9))
    (o2,), (o1,) = (patterns[is_key][batch.labels == label].unique(dim=0) for label in (0, 1))
    assert float(o1 @ o2) == pytest.approx(class_overlap, abs=1e-6)
    others = patterns[~is_key]
    assert bound / 3 <= (others @ torch.stack([o1, o2]).T).abs().max() <= bound + 1e-6
    assert len((others @ others.T > 0.98).unique(dim=0)) == 5
