"""Labels in other tools' shards, and files of class names."""

import pytest

from pmoe.data.shards import labels
from pmoe.data.shards.index import index
from pmoe.errors import UserError
from tests.data.samples import dataset, encoded, noise, whole, write_tar

NAMES = ["cat", "crème brûlée", "sea lion"]


def named(tmp_path, content, seen, kind=None):
    """The classes, and that of each label."""
    (file := tmp_path / "names.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    classes, places = labels.resolve(dict.fromkeys(seen, "a sample"), labels.read_names(file), kind)
    return classes, [classes[places[label]] for label in seen]


def lines(pattern, above=""):
    return above + "".join(pattern.format(number, name) + "\n" for number, name in enumerate(NAMES))


@pytest.mark.parametrize("seen", [["0", "1", "2"], NAMES, [name.upper() for name in NAMES]])
@pytest.mark.parametrize(
    "content",
    [
        lines("{1}").strip(),
        *(lines("{1}\r").encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
        lines("{1}").replace("\n", "\r"),
        *map(
            lines,
            ["  {1}\t", "{1}\n", '"{1}"', "{1};;", ",{1}", "{0},{1}", "{1}\t{0}", "{0} {1}", "{0}: {1}"],
        ),
        lines("{1}", "class_name\n"),
        lines("{1}", "My animals\n\n"),
        lines("{1}", "# Animals\n"),
        lines("{1}", "My animals\nLabel\n"),
        lines('{0};"{1}"', "My animals;\nid;name\n"),
        lines("{0},{1}", ",0\n"),
        lines("{0},{1},1{0}", "id,name,count\n"),
        lines("{0}.0,{1},checked", "```csv\nid,name,note\n") + "```",
        lines("7{0};{1};x", "images;Class name;note\n")
        .replace("images;", "x;images;")
        .replace("\n7", "\n;7"),
        "".join(reversed(lines("{0},{1}").splitlines(keepends=True))),
        ", ".join(NAMES),
    ],
)
def test_class_names_as_people_save_them(tmp_path, content, seen):
    assert named(tmp_path, content, seen) == (NAMES, NAMES)


@pytest.mark.parametrize(
    "names",
    [
        ["tench, Tinca tinca", "goldfish, Carassius auratus", "hen"],
        ["20 mph", "30 mph", "50 mph"],
        ["crane", "hen", "crane"],
        ["1 star", "2 medals", "3 cups"],
        ["0 fingers", "1 finger", "2 fingers"],
        ["label", "logo", "name"],
        ['12" record', "tape", "CD"],
    ],
)
def test_names_that_look_like_something_else_are_kept(tmp_path, names):
    assert named(tmp_path, "\n".join(names), "012") == (names, names)


def test_a_class_with_no_images_is_kept_when_the_user_says_that_it_is_one(tmp_path):
    with pytest.raises(UserError, match="keep every line with --labels-are numbers"):
        named(tmp_path, lines("{1}"), "01")
    assert named(tmp_path, lines("{1}"), "01", "numbers") == (NAMES, NAMES[:2])


def test_numbered_classes_are_not_merged(tmp_path):
    assert named(tmp_path, "1\n2\n3\n4\n5\n", "12345") == (list("12345"), list("12345"))
    assert named(tmp_path, "10\n20\n30\n", "012")[1] == ["10", "20", "30"]
    assert named(tmp_path, "1,cat\n2,dog\n", "12") == (["cat", "dog"], ["cat", "dog"])


def test_labels_that_could_be_names_or_numbers_are_refused_with_both_readings(tmp_path):
    with pytest.raises(UserError, match=r"named '0', or number 0 .* which is '2'; give --labels-are"):
        named(tmp_path, "2\n0\n1\n", "012")
    assert named(tmp_path, "2\n0\n1\n", "012", "names")[1] == list("012")
    assert named(tmp_path, "2\n0\n1\n", "012", "numbers")[1] == list("201")


@pytest.mark.parametrize(
    ("content", "seen", "message"),
    [
        (lines("{1}", "Animals\n"), "012", "'Animals' could be a title or the first class"),
        (lines("{1}", "Animals\n"), NAMES, "'Animals' could be a title or the first class"),
        (lines("{1}"), "123", "the label '3', which is neither a number from 0 to 2"),
        ("crane\nhen\ncrane", ["hen", "crane"], "nor one name"),
        ("name\nphone\nemail\nfax", "01", "'name' could be a title or the first class"),
        ("0,cat\n0,dog\n", "0", "one number to two names"),
        ('["cat", "dog"]', "01", "looks like JSON"),
        ("", "01", "names 0 classes"),
    ],
)
def test_class_names_that_could_be_misread_are_refused(tmp_path, content, seen, message):
    with pytest.raises(UserError, match=message):
        named(tmp_path, content, seen)


def test_a_label_is_not_compared_with_every_class(tmp_path):
    class Counted(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            comparisons.append(other)
            return str.__eq__(self, other)

    comparisons, names = [], [f"class {number}x" for number in range(2100)]
    assert named(tmp_path, "\n".join(names), list(map(Counted, names)))[0] == names
    assert len(comparisons) < 10 * len(names)


def indexed(tmp_path, fields, **options):
    """`fields` gives a sample's files by its number."""
    urls = {}
    for seed, split in enumerate(("train", "test")):
        files = {"__meta__/about.txt": b""}
        for n in range(3):
            own = {field: encoded(noise(4, 4, seed=3 * seed + n)) for field in fields if "png" in field}
            own |= {
                field: text.format(n, 2 - n).encode() for field, text in fields.items() if field not in own
            }
            files |= {f"{n}.{field}": content for field, content in own.items()}
        urls[split] = [str(write_tar(tmp_path / f"{split}.tar", files))]
    manifest = index(urls, tmp_path / "out", **options)
    return [manifest.classes[label] for label in whole(dataset(tmp_path / "out")).labels]


@pytest.mark.parametrize(
    "fields",
    [
        {"input.png": "", "output.cls": "{}"},
        {"png": "", "cls": "{}", "coarse.cls": "{1}", "mask.png": ""},
        {"png": "", "meta.json": '{{"Label": {}.0}}'},
        {"png": "", "CLS": " +{}\r\n"},
    ],
)
def test_named_fields_are_read(tmp_path, fields):
    assert indexed(tmp_path, fields) == list("012")


def test_keys_with_dots_are_not_taken_for_fields(tmp_path):
    with pytest.raises(UserError, match="a key ends at its first dot"):
        indexed(tmp_path, {"0.png": "", "0.cls": "0", "1.png": "", "1.cls": "1"})


def test_labels_that_are_names_need_no_list(tmp_path):
    assert indexed(tmp_path, {"png": "", "cls": "n0{1}"}) == ["n02", "n01", "n00"]


@pytest.mark.parametrize(
    ("fields", "told", "option"),
    [
        (
            {"png": "", "coarse.cls": "{}", "fine.cls": "{1}"},
            "--label-field coarse.cls",
            {"label_field": "coarse.cls"},
        ),
        ({"png": "", "json": '{{"species": {}}}'}, "JSON key in --label-field", {"label_field": "species"}),
        (
            {"left.png": "", "right.png": "", "cls": "{}"},
            "--image-field left.png",
            {"image_field": "left.png"},
        ),
    ],
)
def test_a_choice_of_fields_is_the_user_s(tmp_path, fields, told, option):
    with pytest.raises(UserError, match=told):
        indexed(tmp_path, fields)
    assert indexed(tmp_path, fields, **option) == list("012")
