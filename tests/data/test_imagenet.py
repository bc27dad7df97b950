"""ImageNet with a flat validation folder, and Hugging Face's Parquet files."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.io import savemat

from pmoe.data.shards.prepare import prepare
from pmoe.data.sources.labelled import TableOptions
from pmoe.errors import UserError
from tests.data.samples import (
    by_webdataset,
    dataset,
    encoded,
    files_by_split,
    noise,
    photos,
    whole,
    write_files,
    write_tar,
)

SYNSETS = ["n01440764", "n01443537", "n02119789"]
TRUTH = {f"ILSVRC2012_val_{number:08d}": SYNSETS[at] for number, at in enumerate([2, 0, 1, 0], 1)}
DEVKIT_IDS = {"n02119789": 1, "n01440764": 2, "n01443537": 3}


def meta():
    rows = [(number, synset, "words") for synset, number in DEVKIT_IDS.items()]
    savemat(
        file := io.BytesIO(),
        {"synsets": np.array(rows, [(n, "O") for n in ("ILSVRC2012_ID", "WNID", "words")])},
    )
    return file.getvalue()


def lines(form, end="\n"):
    return "".join(
        form.format(name=name, synset=synset, id=DEVKIT_IDS[synset], place=SYNSETS.index(synset)) + end
        for name, synset in TRUTH.items()
    )


KAGGLE = "ImageId,PredictionString\n" + lines("{name},{synset} 1 2 3 4 {synset} 5 6 7 8 ")
DEVKIT = {
    "kit/data/ILSVRC2012_validation_ground_truth.txt": lines("{id}").encode(),
    "kit/data/meta.mat": meta(),
}


def imagenet(folder, more, root="", val="val"):
    flat = [f"{val}/{name}.JPEG" for name in TRUTH] + ["test/ILSVRC2012_test_00000001.JPEG"]
    files = photos([f"train/{synset}" for synset in SYNSETS], 2)
    files |= {name: encoded(noise(8, 12, 3, seed=seed), "JPEG") for seed, name in enumerate(flat)}
    return write_files(folder, {f"{root}{name}": data for name, data in files.items()} | more)


def classes_of_test(out):
    return {
        name.split("/")[-1].removesuffix(".JPEG"): own for name, own in files_by_split(out)["test"].items()
    }


@pytest.mark.parametrize("kind", ["imagenet", "folder"])
@pytest.mark.parametrize("layout", ["Kaggle", "devkit", "packed devkit"])
def test_the_label_files_that_come_with_imagenet_are_found(tmp_path, kind, layout):
    source = tmp_path / "in"
    if layout == "Kaggle":
        more = {"LOC_val_solution.csv": KAGGLE, "ILSVRC/Annotations/CLS-LOC/val/1.xml": ""}
        imagenet(source, more, "ILSVRC/Data/CLS-LOC/")
    elif layout == "devkit":
        imagenet(source, DEVKIT)
    else:
        write_tar(imagenet(source, {}) / "ILSVRC2012_devkit_t12.tar.gz", DEVKIT, "w:gz")
    manifest = prepare(kind, tmp_path / "out", source, say=(said := []).append)
    assert manifest.classes == SYNSETS and classes_of_test(tmp_path / "out") == TRUTH
    assert (manifest.layout.whole, manifest.layout.height) == (
        (True, 224) if kind == "imagenet" else (False, 64)
    )
    assert "left out 1 test images" in said[0]


@pytest.mark.parametrize(
    "text",
    [
        KAGGLE,
        "\ufeffValidation\r\n\r\n" + lines('"{name}.jpeg";"{synset}"', "\r\n").upper(),
        lines("val/{name}.JPEG {place}"),
        lines("{name}.JPEG\t{synset}\t0\t32\t44\t62"),
        lines("{synset}"),
    ],
)
def test_a_label_file_may_be_given(tmp_path, text):
    write_files(tmp_path, {"val.txt": text})
    source = imagenet(tmp_path / "in", {}, val="val/images")
    prepare("folder", tmp_path / "out", source, labels=TableOptions([tmp_path / "val.txt"]), say=len)
    assert classes_of_test(tmp_path / "out") == TRUTH


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "have no labels; give Kaggle's LOC_val_solution.csv"),
        (lines("{id}"), "meta.mat is not beside it"),
        (lines("{name}.JPEG {id}"), "numbers the classes from 1 to 3"),
        (KAGGLE.replace("00000002", "00000009"), "no synset for .*00000002"),
        (KAGGLE + "ILSVRC2012_val_00000001,n01440764\n", "more than one synset"),
    ],
)
def test_labels_that_could_be_wrong_are_refused(tmp_path, text, message):
    labels = TableOptions([write_files(tmp_path, {"v.txt": text}) / "v.txt"] if text else ())
    with pytest.raises(UserError, match=message):
        prepare("imagenet", tmp_path / "out", imagenet(tmp_path / "in", {}), labels=labels, say=len)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", ["imagenet", "folder"])
def test_no_stray_image_or_second_table_leads_to_another_reading(tmp_path, kind):
    boxes = "ImageId,PredictionString\n0,n01440764 1 2 3 4\n"
    more = {
        "LOC_val_solution.csv": KAGGLE,
        "LOC_train_solution.csv": boxes,
        "preview.png": photos("a")["a/0.png"],
    }
    source = imagenet(tmp_path / "in", more)
    labels = TableOptions(sorted(source.glob("*.csv")))
    with pytest.raises(UserError, match=r"preview\.png has no label.*--exclude \./preview\.png"):
        prepare(kind, tmp_path / "out", source, labels=labels, say=len)
    assert (
        prepare(kind, tmp_path / "out", source, labels=labels, exclude=["./preview.png"], say=len).classes
        == SYNSETS
    )
    assert classes_of_test(tmp_path / "out") == TRUTH


@pytest.mark.parametrize(
    ("options", "side", "stored"),
    [
        ({}, 224, 256),
        ({"short_side": 280}, 224, 280),
        ({"short_side": 160}, 160, 160),
        ({"size": 140}, 140, 160),
    ],
)
def test_imagenets_size_and_short_side_have_defaults_of_their_own(tmp_path, options, side, stored):
    source = write_files(tmp_path / "in", photos([f"train/{synset}" for synset in SYNSETS], 1, 300))
    assert prepare("imagenet", tmp_path / "out", source, **options, say=len).layout.height == side
    assert {s["jpg"].shape[0] for s in by_webdataset(tmp_path / "out", "train").values()} == {stored}


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("val.csv", "0.png,dog\n1.png,cat"),
        ("val/labels.csv", "0.png,dog\n1.png,cat"),
        ("labels.csv", "val/0.png,dog\nval/1.png,cat"),
    ],
)
def test_any_flat_validation_folder_takes_its_labels_from_a_table(tmp_path, name, rows):
    source = write_files(tmp_path / "in", photos(["train/cat", "train/dog", "val"], 2) | {name: rows})
    prepare("folder", tmp_path / "out", source, labels=TableOptions([source / name]), say=len)
    found = files_by_split(tmp_path / "out")
    assert len(found["train"]) == 4 and found["test"] == {"val/0.png": "dog", "val/1.png": "cat"}


NAMES = ["zebra", "ant", "moth"]


def parquet(pixels, labels, image="image", names=NAMES, group=None, **more):
    """As `datasets` writes it."""
    cells = [{"bytes": encoded(each), "path": None} for each in pixels]
    table = pa.table({image: cells, "label": labels, **more})
    if names:
        features = {image: {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pq.write_table(table, file := io.BytesIO(), row_group_size=group)
    return file.getvalue()


def by_pixels(pixels, labels):
    return {np.asarray(each).tobytes(): int(label) for each, label in zip(pixels, labels, strict=True)}


@pytest.mark.parametrize(("workers", "group"), [(1, 7), (2, None)])
def test_parquet_gives_its_images_classes_and_splits(tmp_path, workers, group):
    pixels, labels = noise(160, 6, 5, 3), np.arange(160) % 3
    files = {
        "data/train-00000-of-00002-abc.parquet": parquet(pixels[:140], labels[:140], "img", group=group),
        "data/train-00001-of-00002-def.parquet": parquet(pixels[140:150], labels[140:150], "img"),
        "data/validation-00000-of-00001.parquet": parquet(pixels[150:], labels[150:], "img"),
        "data/test-00000-of-00001.parquet": parquet(pixels[:3], [-1] * 3, "img"),
        "README.md": "",
    }
    source = write_files(tmp_path / "in", files)
    prepare("parquet", tmp_path / "out", source, workers=workers, say=(said := []).append)
    data = dataset(tmp_path / "out")
    assert data.info.classes == NAMES and "left out 3 test images" in "".join(said)
    for split, part in (("train", slice(150)), ("test", slice(150, None))):
        batch = whole(data, split)
        assert by_pixels(batch.images.permute(0, 2, 3, 1), batch.labels) == by_pixels(
            pixels[part], labels[part]
        )


def test_a_parquet_file_may_have_names_for_labels_and_several_columns_of_them(tmp_path):
    pixels = noise(12, 4, 4, 3)
    file = parquet(pixels, ["b", "a"] * 6, names=None, size=[10, 9, 10] * 4)
    source = write_files(tmp_path, {"all.parquet": file}) / "all.parquet"
    assert prepare("parquet", tmp_path / "a", source, say=len).classes == ["a", "b"]
    chosen = TableOptions(label_columns=["Size"])
    assert prepare("parquet", tmp_path / "b", source, labels=chosen, say=len).classes == ["9", "10"]


ONE = parquet(noise(4, 4, 4, 3), [0, 1, 2, 0])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train.parquet": ONE[:-20]}, "not a whole Parquet file"),
        ({"160px/train.parquet": ONE, "320px/train.parquet": ONE}, "could each be the train split"),
        ({"train.parquet": ONE, "extra.parquet": ONE}, "named for none"),
        ({"train-0-of-1.parquet": ONE, "train-0-of-2.parquet": ONE}, "two versions"),
        (
            {
                "train.parquet": parquet(noise(2, 4, 4, 3), ["a", "b"], names=None),
                "test.parquet": parquet(noise(2, 4, 4, 3), [0, 1], names=None),
            },
            "names in some files",
        ),
        ({"test.parquet": ONE}, "no file named for the train split"),
        (
            {"train.parquet": ONE, "test.parquet": parquet(noise(1, 4, 4, 3), [0], names=NAMES[::-1])},
            "classes of",
        ),
        ({"train.parquet": parquet(noise(2, 4, 4, 3), [0, 3])}, "row 1: 3 in label is not one class"),
        ({"train.parquet": parquet(noise(2, 4, 4, 3), [[0], [1]], names=None)}, "is not one class"),
        ({"train.parquet": parquet(noise(2, 4, 4, 3), [0, 1], mask=[b"", b""])}, "--file-column"),
    ],
)
def test_parquet_that_could_be_misread_is_refused(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        prepare("parquet", tmp_path / "out", write_files(tmp_path / "in", files), say=len)
