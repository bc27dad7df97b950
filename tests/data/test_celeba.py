import io
import zipfile

import numpy as np
import pytest

from pmoe.data.shards.prepare import prepare
from pmoe.errors import UserError
from tests.data.samples import ATTRIBUTES, by_webdataset, dataset, encoded, noise, whole, write_files

COUNT = 12
MARKS = noise(COUNT, len(ATTRIBUTES)) % 2
PARTS = [0] * 8 + [1] * 2 + [2] * 2
NAMES = [f"{n + 1:06d}.jpg" for n in range(COUNT)]
JPEGS = {name: encoded(np.full((218, 178, 3), 20 * n, np.uint8), "JPEG") for n, name in enumerate(NAMES)}
PAGE = "<!DOCTYPE html><html><head><title>Google Drive - Quota exceeded</title></head></html>"

ROWS = [
    name + "".join(f" {2 * int(mark) - 1:2d}" for mark in row) for name, row in zip(NAMES, MARKS, strict=True)
]
ATTR = "".join(f"{line}\r\n" for line in [COUNT, " ".join(ATTRIBUTES) + " ", *ROWS])
PART = "".join(f"{name} {part}\r\n" for name, part in zip(NAMES, PARTS, strict=True))
ATTR_CSV = "".join(",".join(line.split()) + "\n" for line in [" ".join(["image_id", *ATTRIBUTES]), *ROWS])
PART_CSV = "image_id,partition\n" + PART.replace(" ", ",")


def under(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


def zipped(files):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def flat(attr=ATTR, part=PART, jpegs=JPEGS):
    return {"list_attr_celeba.txt": attr, "list_eval_partition.txt": part, **under("img_align_celeba", jpegs)}


def kaggle(attr=ATTR_CSV, part=PART_CSV):
    lists = {"list_attr_celeba.csv": attr, "list_eval_partition.csv": part}
    return {**lists, **under("img_align_celeba/img_align_celeba", JPEGS)}


def table(change, mark=","):
    """The CSV, with each row's cells changed. The header is row 0."""
    lines = [change(number, line.split(",")) for number, line in enumerate(ATTR_CSV.split())]
    return "".join(mark.join(cells) + "\r\n" for cells in lines)


OFFICIAL = {"Anno/list_attr_celeba.txt": ATTR, "Eval/list_eval_partition.txt": PART}
OFFICIAL_ZIP = {**OFFICIAL, "Img/img_align_celeba.zip": zipped(under("img_align_celeba", JPEGS))}
VARIANTS = {
    "official with the zip": OFFICIAL_ZIP,
    "official beside the uncropped": {
        **OFFICIAL,
        **under("Img/img_align_celeba", JPEGS),
        **under("Img/img_celeba", dict.fromkeys(NAMES, JPEGS[NAMES[0]])),
    },
    "torchvision": under("celeba", flat()),
    "kaggle": kaggle(),
    "kaggle's archive": {"archive.zip": zipped(kaggle())},
    "a zip in a zip": {"archive.zip": zipped(OFFICIAL_ZIP)},
    "zeros": flat(ATTR.replace("-1", "0")),
    "partition header": flat(part="id,partition\n" + PART.replace(" ", ",")),
    "LF and no final newline": flat(ATTR.replace("\r", "").strip(), PART.replace("\r", "").strip()),
    "a spreadsheet's": kaggle("\ufeff" + ATTR_CSV.replace(",", ";") + ";;;\n\n", '\ufeff"id";"p"\n' + PART),
    "pandas's": kaggle(
        "".join(
            f"{n - 1 if n else ''},{line}\n" for n, line in enumerate(ATTR_CSV.replace("1,", "1.0,").split())
        )
    ),
    "a title and a rule": kaggle("My copy\n" + ATTR_CSV.replace("Young\n", "Young\n-,-,-,-,-,-,-\n")),
    "no name for the first column": kaggle(ATTR_CSV.removeprefix("image_id")),
    "lower case": flat(ATTR.lower()),
    "upper case": kaggle(ATTR_CSV.upper(), PART_CSV.upper()),
    "spaces in the names": kaggle(ATTR_CSV.replace("_", " ")),
    "columns reversed": kaggle(
        table(lambda _, cells: cells[::-1]),
        "".join(",".join(line.split(",")[::-1]) + "\n" for line in PART_CSV.split()),
    ),
    "rows reversed": flat("\n".join([" ".join(ATTRIBUTES), *ROWS[::-1]])),
    "an empty first column": kaggle(table(lambda _, cells: ["", *cells])),
    "tabs in UTF-16": kaggle(table(lambda _, cells: cells, "\t").encode("utf-16"), PART_CSV.encode("utf-16")),
    "a title in Windows-1252": kaggle(("Célébrités, copie de février\n\n" + ATTR_CSV).encode("cp1252")),
    "Excel's separator line": kaggle("sep=;\n" + ATTR_CSV.replace(",", ";")),
    "decimal commas": kaggle(
        table(lambda n, cells: [cells[0], *(f"{c},0" if n else c for c in cells[1:])], ";")
    ),
    "true and false": kaggle(
        table(lambda _, cells: [{"1": "TRUE", "-1": "FALSE"}.get(cell, cell) for cell in cells])
    ),
    "exponents": kaggle(ATTR_CSV.replace("1,", "1.00E+00,"), PART_CSV.replace(",2", ",2E+00")),
    "all quoted": kaggle(table(lambda _, cells: [f'"{cell}"' for cell in cells], ", ")),
    "old Mac line ends": flat(ATTR.replace("\n", ""), PART.replace("\n", "")),
    "each line in one cell": kaggle("".join(f'"{line}",,\n' for line in ATTR.splitlines())),
    "cut at every space": kaggle(ATTR.replace(" ", ";")),
    "paths for names": kaggle(ATTR_CSV.replace("\n0", "\nimg_align_celeba/0")),
    "splits by name": flat(part=PART.replace(" 0", " train").replace(" 1", " valid").replace(" 2", " Test")),
    "more columns in the partition": kaggle(
        part="note,image_id,checked,partition\n"
        + "".join(f"ok,{name},1,{part}\n" for name, part in zip(NAMES, PARTS, strict=True))
    ),
    "the text beside its CSV": flat() | {"list_attr_celeba.csv": ATTR_CSV},
}


def prepared(tmp_path, files, count=COUNT):
    source = write_files(tmp_path / "in", files) / ("archive.zip" if "archive.zip" in files else "")
    manifest = prepare("celeba", out := tmp_path / "out", source, say=(notes := []).append)
    assert manifest.attributes == ATTRIBUTES
    for part, split in enumerate(["train", "validation", "test"]):
        numbers = [int(key) - 1 for key in by_webdataset(out, split)]
        assert sorted(numbers) == [n for n in range(count) if PARTS[n] == part]
        for column, name in enumerate(ATTRIBUTES):
            batch = whole(dataset(out, task=name), split)
            assert batch.labels.tolist() == MARKS[numbers, column].tolist()
        assert batch.images.shape[1:] == (3, 64, 64)
        assert batch.images[:, 0, 9, 9].tolist() == [20 * n for n in numbers]
    assert manifest.classes == ["not Smiling", "Smiling"] and notes[-1].startswith("Classes:")
    return notes[:-1]


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_layout_gives_the_same_labels_and_splits(tmp_path, variant):
    assert prepared(tmp_path, VARIANTS[variant]) == []


def test_columns_and_lines_that_are_no_attributes_are_reported(tmp_path):
    def more(number, cells):
        extra = (
            ['"seen, twice"', str(number * 70), str(PARTS[number - 1])]
            if number
            else ["Note", "identity", "split"]
        )
        return [cells[0], extra[0], *cells[1:4], *extra[1:], *cells[4:]]

    total, columns = prepared(tmp_path, kaggle(table(more) + "Total,,3,4\n"))
    assert "such as line 14" in total and columns.endswith("not attributes: Note, identity, split.")


def test_a_list_cut_short_is_reported_with_its_counts(tmp_path):
    stale, partial = prepared(tmp_path, flat(ATTR[: ATTR.index(NAMES[11])]), 11)
    assert "says 12 rows and has 11" in stale
    assert "12 images, 11 rows of attributes and 12 of the partition; the 11 in all three" in partial


def test_the_first_images_alone_are_reported_and_get_a_test_split(tmp_path):
    source = write_files(tmp_path / "in", flat(jpegs={name: JPEGS[name] for name in NAMES[:8]}))
    prepare("celeba", tmp_path / "out", source, say=(notes := []).append)
    assert "8 images, 12 rows of attributes" in notes[0] and "no test split" in notes[1]
    samples = by_webdataset(tmp_path / "out", "train") | by_webdataset(tmp_path / "out", "test")
    assert [[samples[key]["json"][name] for name in ATTRIBUTES] for key in sorted(samples)] == MARKS[
        :8
    ].tolist()


FAULTS = {
    r"\.txt and .*\.csv differ": flat() | {"list_attr_celeba.csv": ATTR_CSV.replace(",-1", ",1")},
    r"two columns named smiling": kaggle(ATTR_CSV.replace("Young", "smiling")),
    r"both 0 and -1": flat(ATTR.replace("-1", "0", 1)),
    r"line 3: 000001\.jpg has 7 values for 6": flat(ATTR.replace(ROWS[0], ROWS[0] + " 1")),
    r"line 2: 000001\.jpg has the value ''": kaggle(table(lambda n, c: [c[0], "", *c[2:]] if n == 1 else c)),
    r"needs a line of 1 to 4096 attribute names": flat("\n".join(ROWS)),
    r"list_attr_celeba\.txt is an HTML page": flat(PAGE),
    r"img_align_celeba\.zip is an HTML page": {**OFFICIAL, "Img/img_align_celeba.zip": PAGE},
    r"img_align_celeba\.zip is not .* whole": {**OFFICIAL, "img_align_celeba.zip": zipped(JPEGS)[:-99]},
    r"has no list_eval_partition\.txt": {k: v for k, v in flat().items() if "partition" not in k},
    r"has no img_align_celeba folder": OFFICIAL,
    r"000003\.jpg has no row in .*list_attr": flat(ATTR.replace(ROWS[2], "")),
    r"000003\.jpg has no row in .*list_eval": flat(part=PART.replace("000003.jpg 0", "")),
    r"line 3: 000001\.jpg has 5 values for 6": flat(ATTR.replace(ROWS[0], ROWS[0][:-3])),
    r"line 14: 000012\.jpg has 5 values for 6": flat(ATTR[:-5]),
    r"line 5: 000003\.jpg has the value '2'": flat(ATTR.replace(ROWS[2], ROWS[2][:-2] + " 2")),
    r"line 3: '000003\.jpg 3' should be": flat(part=PART.replace("000003.jpg 0", "000003.jpg 3")),
    r"line 13: 000001\.jpg is already in another": flat(part=PART + "000001.jpg 2"),
    r"000003\.jpg is not a readable image": flat(jpegs={**JPEGS, NAMES[2]: JPEGS[NAMES[2]][:700]}),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_names_its_file(tmp_path, message):
    with pytest.raises(UserError, match=message):
        prepare("celeba", tmp_path / "out", write_files(tmp_path / "in", FAULTS[message]))
    assert not (tmp_path / "out").exists()
