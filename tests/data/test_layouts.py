"""Which folders are the classes, and which the splits."""

import shlex
import tempfile
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pmoe.data.shards import inputs
from pmoe.data.shards.prepare import prepare
from pmoe.data.sources import folder
from pmoe.data.sources.labelled import TableOptions
from pmoe.errors import UserError
from tests.data.samples import files_by_split, photos, write_files


def read(source, level=None, exclude=()):
    """For each split, each file's class."""
    found = inputs.read("folder", source, source, level, exclude, TableOptions())
    return {
        split: {str(sample.image.name): found.classes[sample.label] for sample in samples}
        for split, samples in found.splits.items()
    }


def classes(tmp_path, folders, **options):
    found = read(write_files(tmp_path, photos(folders.split())), **options)
    return {split: sorted(set(own.values())) for split, own in found.items()}


NAMES = ["cat", "Dog", "1", "10", "crème", "train", "bullet_train", "test_tube", "images", "a b", "set"]
SPLIT_FOLDERS = [
    ("train", "val", "test"),
    ("Training", "Validation", "Testing"),
    ("training_set", "validation_set", "test_set"),
    ("seg_train/seg_train", "seg_val/seg_val", "seg_test/seg_test"),
    ("TrainData", "ValidData", "TestData"),
    ("train2017/images", "val2017/images", "test2017/images"),
    ("trainset", "devset", "testset"),
]


@given(
    st.lists(st.sampled_from(NAMES), min_size=3, max_size=5, unique=True),
    st.sampled_from([None, *SPLIT_FOLDERS]),
    st.sampled_from(["", "archive/", "my data/v2/", "train/"]),
    st.sampled_from(["", "/images"]),
    st.booleans(),
)
def test_a_layout_gives_the_user_s_classes_and_splits_or_is_refused(names, splits, wrapper, inner, inside):
    expected = {}
    for split, own in zip(("train", "validation", "test"), splits or [""], strict=False):
        places = {name: f"{name}/{own}" if inside and "/" not in own else f"{own}/{name}" for name in names}
        expected[split] = {
            f"{wrapper}{place.strip('/')}{inner}/{n}.png": name
            for name, place in places.items()
            for n in range(2)
        }
    with tempfile.TemporaryDirectory() as source:
        write_files(Path(source), {file: b"" for own in expected.values() for file in own})
        try:
            assert read(Path(source)) == expected
        except UserError:
            # Only classes that are themselves named like splits can leave a doubt.
            assert "test_tube" in names or {"train", "bullet_train"} <= set(names)


@pytest.mark.parametrize(
    "folders",
    [
        "training_set/cat training_set/dog test_set/cat test_set/dog",
        "seg_train/seg_train/cat seg_train/seg_train/dog seg_test/seg_test/cat seg_test/seg_test/dog",
        "cat/train cat/test dog/train dog/test",
        "train/cat/images train/dog/images val/cat val/dog",
    ],
)
def test_split_folders_are_no_classes(tmp_path, folders):
    assert classes(tmp_path, folders) == {"train": ["cat", "dog"], "test": ["cat", "dog"]}


def test_classes_may_be_named_like_splits(tmp_path):
    names = ["bullet_train", "cat", "test_tube"]
    assert classes(tmp_path / "1", " ".join(names)) == {"train": names}
    assert classes(tmp_path / "2", "bus train") == {"train": ["bus", "train"]}


def excluded(caught):
    return shlex.split(str(caught.value).partition("--exclude")[2])


def test_a_folder_with_no_labels_is_refused_with_the_option_that_leaves_it_out(tmp_path):
    folders = "seg_train/seg_train/sea seg_train/seg_train/forest seg_test/seg_test/sea seg_pred/seg_pred"
    with pytest.raises(UserError, match=r"seg_pred/0\.png has no label") as caught:
        classes(tmp_path, folders)
    assert classes(tmp_path, folders, exclude=excluded(caught)) == {
        "train": ["forest", "sea"],
        "test": ["sea"],
    }


def test_the_option_that_is_named_leaves_out_nothing_else(tmp_path):
    write_files(tmp_path, {"0.png": b"", "misc [2019]/1.png": b""})
    with pytest.raises(UserError, match="has no label") as caught:
        classes(tmp_path, "train/cat train/other test/cat other")
    kept = read(tmp_path, exclude=excluded(caught))
    assert {*kept["train"], *kept["test"]} == photos(["train/cat", "train/other", "test/cat"]).keys()


def test_tiny_imagenet_s_label_file_is_named(tmp_path):
    folders = "t/train/n01/images t/train/n02/images t/val/images t/test/images"
    write_files(tmp_path, {"t/val/val_annotations.txt": "0.png\tn01", "t/train/n01/n01_boxes.txt": ""})
    with pytest.raises(
        UserError, match=r"labels may be in \S*val_annotations\.txt: give that as --labels"
    ) as caught:
        classes(tmp_path, folders)
    assert "rename" not in str(caught.value)
    assert classes(tmp_path, folders, exclude=excluded(caught)) == {"train": ["n01", "n02"]}


def test_nested_classes_are_refused_with_each_reading(tmp_path):
    folders = "a/abbey a/alley s/stadium/football s/stadium/baseball"
    with pytest.raises(UserError, match=r"level 1 for 2 classes \(a, s\).* 2 for 3 .* all for 4 classes"):
        classes(tmp_path, folders)
    assert classes(tmp_path, folders, level=1) == {"train": ["a", "s"]}
    assert classes(tmp_path, folders, level=2) == {"train": ["abbey", "alley", "stadium"]}
    assert classes(tmp_path, folders, level=folder.ALL_LEVELS) == {"train": sorted(folders.split())}


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("monday/cat monday/dog tuesday/cat tuesday/dog", "--class-level 2 for 2 classes"),
        ("val/cat val/dog test/cat test/dog", "--class-level"),
        ("training_set test_set", "has no label"),
        ("train2017 val2017 test2017 unlabeled2017", "has no label"),
        ("train_images test_images sample_images", "has no label"),
        ("train/cat train/dog train_extra/cat test/cat", "--exclude train_extra"),
        ("train/cat train/dog test/Cat", "no folder of a class that has training images"),
    ],
)
def test_other_layouts_with_two_readings_are_refused(tmp_path, folders, message):
    with pytest.raises(UserError, match=message):
        classes(tmp_path, folders)


@pytest.mark.parametrize("spell", ["./{}".format, "/{}".format, lambda name: name.replace("/", "\\")])
def test_a_zip_s_names_may_be_spelt_in_other_ways_and_the_classes_are_printed(tmp_path, spell):
    with zipfile.ZipFile(tmp_path / "in.zip", "w") as archive:
        archive.writestr("./", "")
        for name, content in photos(["train/cat", "train/dog", "test/dog"]).items():
            archive.writestr(spell(name), content)
    prepare("folder", tmp_path / "out", tmp_path / "in.zip", size=8, say=(said := []).append)
    assert files_by_split(tmp_path / "out")["test"] == {f"test/dog/{n}.png": "dog" for n in range(3)}
    assert said == ["Classes:\n  cat: 3 train, 0 test\n  dog: 3 train, 3 test"]
