"""Tables of pictures' file names."""

from pathlib import Path

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py.data import load
from tests.support.commands import save

NAMES = ["007", "b.1", "c c", "Dé"]
PATHS = [f"set/images/{name}.png" for name in NAMES]


@pytest.fixture(autouse=True)
def pictures(gocunets):
    for number, path in enumerate(PATHS):
        save(path, np.full((2, 2), number, np.uint8))


def table(header, cells, name="{}.png", separator=",", file="set/labels.csv"):
    rows = [f"{name.format(stem)}{separator}{cell}" for stem, cell in zip(NAMES, cells)]
    Path(file).write_text("\n".join([header, *rows][not header :]) + "\n")
    return file


@pytest.mark.parametrize(
    ("header", "name", "separator"),
    [
        ("filename,label", "{}.png", ","),
        ("id;breed", "{}", ";"),
        ("path\tkind", "images/{}.png", "\t"),
        ("My pets\n\nfile,label", "C:\\Users\\me\\images\\{}.PNG", ","),
        ("", "{}.png", ","),
        ("", "{}", ","),
    ],
)
def test_one_label(header, name, separator):
    data = load(table(header, ["golden retriever", "cat", "cat", "labrador retriever"], name, separator))
    assert (data.task, data.classes) == ("classify", ["cat", "golden retriever", "labrador retriever"])
    assert (data.paths, data.y.tolist(), data.x[:, 0, 0, 0].tolist()) == (PATHS, [1, 0, 0, 2], [0, 1, 2, 3])


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("file,cat,dog", ["1,0", "1,1", "0,0", "0,1"]),
        ("file,cat,dog", ["TRUE,FALSE", "TRUE,TRUE", "FALSE,FALSE", "FALSE,TRUE"]),
        ("file,cat,dog", ["1,-1", "1,1", "-1,-1", "-1,1"]),
        ("file,tags", ["cat", "dog cat", "", "dog"]),
        ("file,label", ["cat", "cat; dog", "", "dog"]),
        ("file,label", ["cat", '"cat, dog"', "", "dog"]),
        ("file,label", ["['cat']", "\"['cat', 'dog']\"", "[]", "['dog']"]),
    ],
)
def test_several_labels(header, cells):
    data = load(file := table(header, cells))
    assert (data.task, data.classes) == ("multilabel", ["cat", "dog"])
    assert data.y.tolist() == [[1, 0], [1, 1], [0, 0], [0, 1]]
    assert load(file, classes=["dog", "cat"]).y.tolist() == [[0, 1], [1, 1], [0, 0], [1, 0]]


def test_numbers():
    data = load(table("file;x;y", ["0,5;1", "1,5;2", "2,5;3", "3,5;4"], separator=";"))
    assert (data.task, data.classes, data.y.tolist()) == ("regress", None, [[0.5, 1], [1.5, 2], [2.5, 3], [3.5, 4]])
    assert load("set/labels.csv", label="x").y.tolist() == [[0.5], [1.5], [2.5], [3.5]]
    with pytest.warns(UserWarning, match="Left out.*'Notes'"):
        turned = load(table("file,y,x,Notes", ["1,0.5,blurred", "2,1.5,"]), preprocess=data.preprocess, task="regress")
    assert turned.y.tolist() == [[0.5, 1], [1.5, 2]]


def test_what_could_be_read_two_ways_is_asked_about():
    with pytest.raises(gn.DataError, match=r"one class or several.*--task multilabel"):
        load(file := table("file,label", ["red car", "red bus", "blue car", "blue bus"]))
    assert load(file, task="multilabel").classes == ["blue", "bus", "car", "red"]
    assert len(load(file, task="classify").classes) == 4
    with pytest.raises(gn.DataError, match="'Cat', which may be a slip for 'cat'"):
        load(table("file,label", ["cat;dog", "Cat", "dog", "cat"]))
    with pytest.raises(gn.DataError, match=r"'kind'.*'age'.*--label"):
        load(table("file,kind,age", ["a,1", "b,2", "a,3", "b,4"]))
    Path(file).write_text("file,label\n007.png,a\n007.png,b\n")
    with pytest.raises(gn.DataError, match="Lines 2 and 3"):
        load(file)


def test_parts_come_from_a_column_or_from_tables_of_their_own():
    file = table("file,label,is_valid", ["a,0", "b,0", "b,1", "a,0"])
    assert load(file, part="val").paths == PATHS[2:3] and load("set").y.tolist() == [0, 1, 0]
    Path(file).unlink()
    table("file,label", "abc", file="set/train.csv")
    Path("set/val.csv").write_text("id,label\n7,c\n")  # a spreadsheet has dropped its zeros
    assert (load("set", part="val").paths, load("set", part="val").y.tolist()) == (PATHS[:1], [2])


def test_names_with_no_file_are_listed():
    file = table("id,label", "abab", "{}")
    Path(PATHS[2]).unlink()
    with pytest.raises(gn.DataError, match="line 4: no 'c c', with any picture's ending, is in 'set/images'"):
        load(file)
    Path("set/images").rename("elsewhere")
    with pytest.raises(gn.DataError, match=r"No file.*'007\.png'.*--images"):
        load(file := table("file,label", "ab"))
    assert load(file, images="elsewhere").paths == ["elsewhere/007.png", "elsewhere/b.1.png"]


def test_a_table_of_features_stays_one():
    with pytest.warns(UserWarning, match="Left out"):
        data = load(table("file," + ",".join(f"f{n}" for n in range(20)) + ",label", ["0.5," * 20 + x for x in "abab"]))
    assert data.x.shape == (4, 20) and data.paths is None


def write_parts(**counts):
    for part, count in counts.items():
        for number in range(count):
            save(f"set/{part}/{number}.png", np.zeros((2, 2), np.uint8))


@pytest.mark.parametrize(
    "rows",
    [
        ["0.png,a,train", "1.png,b,train", "1.png,a,test", "0.png,b,test"],
        ["train/0.png,a,train", "train/1.png,b,train", "test/1.png,a,test", "test/0.png,b,test"],
    ],
)
def test_parts_that_number_their_files_alike_keep_their_own(rows):
    write_parts(train=2, test=2)
    Path(file := "set/labels.csv").write_text("\n".join(["file,label,split", *rows]))
    assert load(file).paths == ["set/train/0.png", "set/train/1.png"]
    assert load(file, part="test").paths == ["set/test/1.png", "set/test/0.png"]


def test_a_namesake_in_another_folder_does_not_stand_in():
    write_parts(train=2, test=3)
    Path("set/train.csv").write_text("file,label\n0.png,a\n1.png,b\n2.png,a\n")
    with pytest.raises(gn.DataError, match=r"line 4: no '2\.png' is in 'set/train'"):
        load("set/train.csv")
    write_parts(**{"images/cat": 2, "images/dog": 1})
    Path("set/labels.csv").write_text("file,label\ncat/0.png,cat\ndog/0.png,dog\ndog/1.png,dog\n")
    with pytest.raises(gn.DataError, match=r"line 4: no 'dog/1\.png'"):
        load("set/labels.csv")


def test_each_part_may_hold_its_table():
    Path("set/images").rename("elsewhere")
    write_parts(train=2, valid=1)
    Path("set/train/_classes.csv").write_text("filename, cat, dog\n0.png, 1, 1\n1.png, 0, 1\n")
    Path("set/valid/_classes.csv").write_text("filename, cat, dog\n0.png, 1, 0\n")
    data = load("set", part="val")
    assert (data.classes, data.paths, data.y.tolist()) == (["cat", "dog"], ["set/valid/0.png"], [[1, 0]])


def test_a_class_number_among_other_numbers_is_the_label():
    with pytest.warns(UserWarning, match="Left out.*'Width'"):
        data = load(table("Path,Width,Height,ClassId", ["27,26,1", "31,30,0", "28,29,0", "40,44,1"]))
    assert (data.task, data.y.tolist()) == ("classify", [1, 0, 0, 1])


def test_pictures_may_be_spread_over_folders():
    Path("set/images_part_2").mkdir()
    moved = [str(Path(path).rename(path.replace("images", "images_part_2"))) for path in PATHS[2:]]
    assert load(table("image_id,label", "abab", "{}")).paths == PATHS[:2] + moved


def test_whole_numbers_in_one_cell_are_several_labels_however_few_the_rows():
    data = load(table("Id,Target", ["16 0", "7 1 2", "5"]))
    assert (data.task, data.classes) == ("multilabel", ["0", "1", "2", "5", "7", "16"])
    assert data.y.tolist() == [[1, 0, 0, 0, 0, 1], [0, 1, 1, 0, 1, 0], [0, 0, 0, 1, 0, 0]]
    for header, cells in ("file,at", ["0.5 1", "2 3"]), ("file,at", ["120 80", "31 64"]), ("file,tags", ['"1,2"', "3"]):
        with pytest.raises(gn.DataError, match=r"labels or measurements.*--task multilabel"):
            load(table(header, cells))


def test_a_name_may_have_another_ending_than_its_only_file():
    for ending in ".jpg", ".dcm":
        file = table("file,label", "abab", "{}" + ending)
        assert load(file).paths == PATHS
    Path(PATHS[0]).rename(mask := save("set/images/masks/007.png", np.zeros((2, 2), np.uint8)))
    with pytest.raises(gn.DataError, match=r"line 2: no '007\.dcm'"):
        load(file)
    mask.rename(PATHS[0])
    copies = [str(save(f"set/jpg/{name}.jpg", np.zeros((2, 2), np.uint8))) for name in NAMES]
    assert load(table("file,label", "abab", "{}.jpg")).paths == copies


def test_a_row_of_units_is_passed_over_or_named():
    assert load(table("file,mass\n,kg", [0.5, 1.5])).y.tolist() == [[0.5], [1.5]]
    with pytest.raises(gn.DataError, match=r"line 2: no ''.*units"):
        load(table("file,mass,note\n,kg,free text", ["0.5,wet", "1.5,dry"]))
    for units in "cm,°C,", "[m/s],%,[-]", "1/s,,n/a":
        Path("a.csv").write_text(f"speed,heat,kind\n{units}\n1.5,2,cat\n3,4,dog\n")
        data = load("a.csv")
        assert data.x.tolist() == [[1.5, 2], [3, 4]] and data.classes == ["cat", "dog"]
    Path("a.csv").write_text("speed,heat,kind\nfast,hot,cat\n1.5,2,cat\n3,4,dog\n")
    with pytest.raises(gn.DataError, match=r"line 2 .*'fast'.*units"):
        load("a.csv")


@pytest.mark.parametrize("folders", [("images_001", "images_002"), ("site_a", "site_b")])
def test_a_table_wins_over_folders_that_are_no_classes(folders):
    for number, path in enumerate(PATHS):
        Path(f"zip/set/{folders[number // 2]}").mkdir(parents=True, exist_ok=True)
        Path(path).rename(f"zip/{path.replace('images', folders[number // 2])}")
    table("file,label", "abab", file="zip/set/data.csv")
    assert (load("zip").classes, load("zip").y.tolist()) == (["a", "b"], [0, 1, 0, 1])


def test_a_table_in_a_folder_of_labels_finds_the_pictures_beside_that():
    Path("set/annotations").mkdir()
    file = table("file,label", "abab", file="set/annotations/all.csv")
    assert load("set").paths == load(file).paths == PATHS
    table("#Image CLASS SPECIES\n#ID: 1:37 Class ids", ["1 0", "0 0"], "{}", " ", file := "set/annotations/list.txt")
    assert load(file, label=2).y.tolist() == [1, 0]


def test_a_competitions_test_table_has_the_other_columns_only():
    table("Id,Eyes,Score", ["0,63.5", "1,42.5", "1,28", "0,15"], "{}", file="set/train.csv")
    table("Id,Eyes", "01", "{}", file="set/test.csv")
    with pytest.raises(gn.DataError, match=r"'Eyes'.*'Score'.*--label"):
        load("set/train.csv")
    assert load("set", label="Score").y.tolist() == [[63.5], [42.5], [28], [15]]
    with pytest.raises(gn.DataError, match="no test part"):
        load("set", label="Score", part="test")
    table("Id,Eyes,label", ["0,a", "1,b"], "other_{}", file="set/train.csv")
    with pytest.raises(gn.DataError, match=r"train\.csv' has no column that names pictures"):
        load("set")


def test_pictures_in_the_tables_own_folder_have_no_rivals_outside():
    table("file,label", "abab")
    Path("set").rename("my_labels")
    for name in NAMES:
        save(f"old_images/{name}.png", np.zeros((2, 2), np.uint8))
    assert load("my_labels").paths == [path.replace("set", "my_labels") for path in PATHS]
