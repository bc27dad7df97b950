"""`pmoe data prepare folder --labels`, on tables as people, spreadsheets and Kaggle write them."""

import csv
import io
import json

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pmoe.data.shards.prepare import prepare
from pmoe.data.shards.verify import verify
from pmoe.data.sources import labelled
from pmoe.data.sources.files import list_files
from pmoe.data.sources.labelled import TableOptions
from pmoe.errors import UserError
from tests.data.samples import by_webdataset, dataset, photos, whole, write_files

PETS = {"001.jpg": "cat", "002.jpg": "sea lion", "003.jpg": "cat", "010.png": "=dog"}
BODY = "001.jpg,cat\n002.jpg,sea lion\n003.jpg,cat\n010.png,=dog\n"
CLEAN = f"file,label\n{BODY}"
MARKS = {"001.jpg": {"fur", "tail"}, "002.jpg": set(), "003.jpg": {"tail"}, "010.png": {"fur", "wet"}}
COLUMNS = "file,fur,tail,wet\n001.jpg,1,1,0\n002.jpg,0,0,0\n003.jpg,0,1,0\n010.png,1,0,1\n"


def workbook(*sheets):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
            for cell in sheet[sheet.max_row]:
                cell.data_type = "s" if isinstance(cell.value, str) else cell.data_type
    book.save(file := io.BytesIO())
    return file.getvalue()


def read(folder, table, files=PETS, name="labels.csv", **options):
    write_files(folder, {f"photos/{file}": b"" for file in files} | {name: table})
    return labelled.read(list_files(folder / "photos", folder), TableOptions([folder / name], **options))


def classes_of(source, split="train"):
    return {str(sample.image.name): source.classes[sample.label] for sample in source.splits[split]}


def attributes_of(source):
    return {
        str(sample.image.name): {
            name for bit, name in enumerate(source.attributes) if sample.attributes >> bit & 1
        }
        for sample in source.splits["train"]
    }


ONE_CLASS = {
    "clean": CLEAN,
    "no header": BODY,
    "semicolons, with Excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "UTF-16 tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "spaces": BODY.replace(",", " "),
    "padded": CLEAN.replace(",", " , "),
    "title and empty rows": f"My pets, 2026,\n,,\n\n{CLEAN},,\nfile,label\n",
    "each line in one cell": "".join(f'"{line}"\n' for line in CLEAN.splitlines()),
    "label first": "Class,Image\ncat,001.jpg\nsea lion,002.jpg\ncat,003.jpg\n=dog,010.png",
    "ids that lost their zeros": "id,label\n1,cat\n2,sea lion\n3.0,cat\n10,=dog",
    "pandas' row numbers, which pass for ids": ",id,label\n0,10,=dog\n1,3,cat\n2,1,cat\n3,2,sea lion",
    "R's row names": 'file,label\n"1",001.jpg,cat\n"2",002.jpg,sea lion\n"3",003.jpg,cat\n"4",010.png,=dog',
    "other machines' paths": CLEAN.replace("\n0", "\nC:\\Users\\me\\0").replace(".jpg", ".JPG"),
    "addresses": CLEAN.replace("\n0", "\nhttps://example.com/a%20b/0").replace(".jpg", ".jpg?size=2"),
    "typed by hand": CLEAN.replace("sea lion", "sea  lion").replace("=dog", "'=dog") + "001.jpg,Cat",
    "a number and a name": "f,class_id,class_name\n001.jpg,0,cat\n002.jpg,1,sea lion\n"
    "003.jpg,0,cat\n010.png,2,=dog",
    "remarks": "file,label,notes,PatientID\n001.jpg,cat,,7\n002.jpg,sea lion,blurry,7\n"
    "003.jpg,cat,,8\n010.png,=dog,,9",
    "pandas' header": f"0,1\n{BODY}",
    "one-hot": "id,cat,sea lion,=dog\n001,1,0,0\n002,0,1,0\n003,1,0,0\n010,0,0,1",
    "xlsx": workbook(
        [["Read me"]],
        [[], [None, "Pets"], [None, "id", "label"], *([None, int(f[:3]), c] for f, c in PETS.items())],
    ),
}
ATTRIBUTES = {
    "clean": COLUMNS,
    "a row of units": COLUMNS.replace("wet\n", "wet\n-,0/1,0/1,0/1\n"),
    "NumPy's lists": "f,y\n001,['fur' 'tail']\n002,[]\n003,['tail']\n010,['wet' 'fur']",
    "tuples": "f\ty\n001\t('fur', 'tail')\n002\t()\n003\t('tail',)\n010\t(wet, fur)",
    "1 and -1": COLUMNS.replace(",0", ",-1"),
    "truth values": COLUMNS.replace(",0", ",FALSE").replace(",1", ",TRUE"),
    "a German spreadsheet": COLUMNS.replace(",0", ";FALSCH")
    .replace(",1", ";1#0")
    .replace(",", ";")
    .replace("#", ","),
    "crosses": COLUMNS.replace(",0", ",").replace(",1", ",x"),
    "CelebA's form": "4\n" + COLUMNS.replace("file,", "").replace(",0", " -1").replace(",", "  "),
    "with ids": "file,fur,tail,wet,PatientID\n001.jpg,1,1,0,a\n002.jpg,0,0,0,a\n"
    "003.jpg,0,1,0,b\n010.png,1,0,1,c",
    "tags": "file,tags\n001.jpg,fur tail\n002.jpg,\n003.jpg,tail\n010.png,wet fur",
    "bars": "file,tags\n001.jpg,fur|tail\n002.jpg,\n003.jpg,tail\n010.png,wet|fur",
    "semicolons in most cells": "file,tags\n001.jpg,fur;tail\n002.jpg,;\n003.jpg,tail;\n010.png,wet;fur",
    "pandas' lists": """file,tags\n001.jpg,"['fur', 'tail']"\n002.jpg,[]\n"""
    """003.jpg,['tail']\n010.png,"['wet', 'fur']"\n""",
    "xlsx": workbook(
        [
            ["file", "fur", "tail", "wet"],
            *([f, *(a in own for a in ("fur", "tail", "wet"))] for f, own in MARKS.items()),
        ]
    ),
}


@pytest.mark.parametrize("form", ONE_CLASS)
def test_each_form_gives_the_same_classes(tmp_path, form):
    source = read(tmp_path, ONE_CLASS[form])
    assert classes_of(source) == PETS
    assert not any("left out" in note for note in source.notes) or "row numbers" in form


@pytest.mark.parametrize("form", ATTRIBUTES)
def test_each_form_gives_the_same_attributes(tmp_path, form):
    source = read(tmp_path, ATTRIBUTES[form])
    assert (attributes_of(source), source.classes) == (MARKS, [])


@given(
    st.lists(
        st.sampled_from(["a", "A", "=1+1", "é ü", 'say "hi"', "x, y", "None", "-3", "7"]),
        min_size=2,
        max_size=6,
    ).filter(lambda names: len(set(names)) > 1),
    st.sampled_from(",;\t"),
    st.booleans(),
    st.booleans(),
)
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, names, mark, header, swap):
    labels = {f"my photo {number}.jpg": name for number, name in enumerate(names)}
    rows = [("image", "label")] * header + list(labels.items())
    csv.writer(table := io.StringIO(), delimiter=mark).writerows(row[::-1] if swap else row for row in rows)
    assert classes_of(read(tmp_path_factory.mktemp("table"), table.getvalue(), labels)) == labels


def test_rows_and_files_that_lack_the_other_are_named(tmp_path):
    source = read(tmp_path, "000.jpg,emu\n001.jpg,cat\n002.jpg,dog\n003.jpg,#N/A\n004.jpg,emu")
    assert classes_of(source) == {"001.jpg": "cat", "002.jpg": "dog"}
    notes = "\n".join(source.notes)
    assert "have no file, and are left out: 000.jpg (line 1), 004.jpg (line 5)" in notes
    assert "have no row, and are left out: 010.png" in notes
    assert "have no label, and are left out: 003.jpg" in notes


def test_a_missing_file_never_takes_another_of_its_name(tmp_path):
    table = "cat/1.jpg,cat\ndog/1.jpg,dog\ndog/2.jpg,dog\ntest/3.jpg,cat\ncat/4.jpg,cat"
    source = read(tmp_path, table, ["cat/1.jpg", "dog/2.jpg", "train/3.jpg", "fox/4.jpg"])
    assert classes_of(source) == {"cat/1.jpg": "cat", "dog/2.jpg": "dog"}


def test_splits_come_from_a_column_the_folders_or_the_tables_names(tmp_path):
    files = ["train/1.jpg", "train/2.jpg", "test/1.jpg"]
    train, test = {"train/1.jpg": "0", "train/2.jpg": "1"}, {"test/1.jpg": "1"}
    tables = {"train.csv": "id,y\n1,0\n2,1", "test.csv": "id,y\n1,1"}
    write_files(tmp_path, tables)
    for source in (
        read(tmp_path, "id,y,set\n1,0,Train\n2,1,Train\n1,1,Test", files),
        read(tmp_path, "train/1.jpg,0\ntrain/2.jpg,1\ntest/1.jpg,1", files),
        labelled.read(
            list_files(tmp_path / "photos", tmp_path), TableOptions([tmp_path / name for name in tables])
        ),
    ):
        assert (classes_of(source), classes_of(source, "test")) == (train, test)
    assert classes_of(read(tmp_path, tables["train.csv"], files, "train.csv")) == train


@pytest.mark.parametrize(
    ("table", "files", "expected"),
    [
        ("f,y\na,16 0\nb,3\nc,7 1 2", "abc", {"a": {"16", "0"}, "b": {"3"}, "c": {"7", "1", "2"}}),
        ("f;y\na;[1, 0, 0]\nb;[0, 1, 1]", "ab", {"a": {"0"}, "b": {"1", "2"}}),
        ("photo,0,1\na1,1,1\nb1,0,1\nc1,NA,NA", ["a1", "b1", "c1"], {"a1": {"0", "1"}, "b1": {"1"}}),
        ("f,defect\na,x\nb,", "ab", {"a": "defect", "b": "not defect"}),
        ("index,label\n0,2\n1,0\n2,1", "012", {"0": "2", "1": "0", "2": "1"}),
        ("0,1\n1.jpg,a\n2.jpg,b", "012", {"1": "a", "2": "b"}),
        ("a Boeing 707\nb Boeing 737\nc A310", "abc", {"a": "Boeing 707", "b": "Boeing 737", "c": "A310"}),
        ("a Boeing 707\nb Boeing 737", "ab", {"a": "Boeing 707", "b": "Boeing 737"}),
        ("a cat train\nb dog train\nc cat test", "abc", {"a": "cat", "b": "dog"}),
        ("f,sick,is_train\na,0,1\nb,1,1\nc,1,0", "abc", {"a": "0", "b": "1"}),
    ],
)
def test_tables_that_could_pass_for_something_else(tmp_path, table, files, expected):
    source = read(tmp_path, table, [f"{name}.jpg" for name in files])
    found = (classes_of if source.classes else attributes_of)(source)
    assert found == {f"{name}.jpg": labels for name, labels in expected.items()}


def test_a_missing_training_image_is_not_taken_from_the_test_folder(tmp_path):
    source = read(
        tmp_path,
        "id,y\n1,a\n2,b\n3,b",
        ["train/1.jpg", "train/2.jpg", "test/1.jpg", "test/3.jpg"],
        "train.csv",
    )
    assert list(source.splits) == ["train"] and classes_of(source) == {"train/1.jpg": "a", "train/2.jpg": "b"}


TAGS = "file,label\n001.jpg,fur tail\n002.jpg,fur\n003.jpg,tail\n010.png,fur wet"


@pytest.mark.parametrize(
    ("table", "message", "remedy", "first"),
    [
        (TAGS, "--label-kind single, or --label-kind multi", {"kind": "single"}, "fur tail"),
        (CLEAN.replace("sea lion", "sea lion; young"), "could be one", {"kind": "single"}, "cat"),
        (
            "f,y\n001,haze primary\n002,clear primary\n003,haze water\n010,clear water road",
            "could be one",
            {"kind": "multi"},
            {"haze", "primary"},
        ),
        (
            "f,place_id,source\n001,7,web\n002,7,own\n003,9,own",
            "--label-column place_id, or",
            {"label_columns": ["place_id"]},
            "7",
        ),
        (TAGS, "could be one class or several", {"kind": "multi"}, {"fur", "tail"}),
        (
            f"{CLEAN}001.jpg,sea lion",
            "line 6: 001.jpg has another label",
            {"kind": "multi"},
            {"cat", "sea lion"},
        ),
        (
            "f,pet,colour\n001,cat,red\n002,dog,red",
            "--label-column pet, or",
            {"label_columns": ["PET"]},
            "cat",
        ),
        (
            "a,b,y\n1,2,cat\n2,1,dog",
            "--file-column a or --file-column b",
            {"file_column": "b", "label_columns": ["3"]},
            "dog",
        ),
        (
            COLUMNS.replace("1,0,1", "1,2,1"),
            "line 5: tail is '2'",
            {"label_columns": ["fur", "wet"]},
            {"fur"},
        ),
    ],
)
def test_a_table_with_two_readings_is_refused_with_an_option_that_works(
    tmp_path, table, message, remedy, first
):
    with pytest.raises(UserError, match=message):
        read(tmp_path, table)
    source = read(tmp_path, table, **remedy)
    assert (classes_of if isinstance(first, str) else attributes_of)(source)["001.jpg"] == first


@pytest.mark.parametrize(
    ("table", "files", "message"),
    [
        (COLUMNS.replace("1,0,1", "1,,1"), PETS, "line 5: tail is empty"),
        (COLUMNS.replace("1,0,1", "1,-1,1"), PETS, "both 0 and -1 for tail"),
        (CLEAN.replace("sea lion", "lion, sea"), PETS, "line 3: it has 3 cells, and the header 2"),
        (CLEAN, ["a/001.jpg", "b/001.jpg"], "could be a/001.jpg or b/001.jpg"),
        (CLEAN, ["other.jpg"], "has no column of the images' names"),
        ("f,y,split\n001,a,train\n002,b,tset", PETS, "line 3: its split is 'tset'"),
        (b"\xd0\xcf\x11\xe0 an old workbook", PETS, "save it as CSV"),
    ],
)
def test_a_faulty_table_is_refused_with_its_line(tmp_path, table, files, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, table, files)


@pytest.mark.parametrize("count", [3, 80])
def test_any_number_of_attributes_reaches_the_batches(tmp_path, count, capsys):
    files, names = photos(["all"], 12), [f"a{number}" for number in range(count)]
    marks = dict(zip(files, np.random.default_rng(0).integers(0, 2, (12, count)).tolist(), strict=True))
    lines = [["file", *names], *([name, *own] for name, own in marks.items())]
    write_files(tmp_path / "in", files | {"t.csv": "\n".join(",".join(map(str, line)) for line in lines)})
    out, labels = tmp_path / "out", TableOptions([tmp_path / "in/t.csv"])
    prepare("folder", out, tmp_path / "in", labels=labels, size=8, test=3)
    assert "Attributes:\n  a0: " in capsys.readouterr().out
    assert verify(str(out)).attributes == names
    data = dataset(out)
    assert data.info.multi_label and data.info.classes == names
    for split in ("train", "test"):
        stored = [marks[sample["json"]["file"]] for sample in by_webdataset(out, split).values()]
        assert whole(data, split).labels.tolist() == stored
    assert whole(dataset(out, task=names[-1]), "test").labels.tolist() == [own[-1] for own in stored]
    assert json.loads((out / "manifest.json").read_text())["classes"] == []
