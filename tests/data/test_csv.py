"""CSV files, as people, spreadsheets and pandas write them."""

import random
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import gocunets_py as gn
from gocunets_py.data import load

X = np.float32([[1.5, 2, -3], [4, 0.25, 1234.5], [7, 8, 9]])
PLAIN = "label,a,b,c\ndog,1.5,2,-3\ncat,4,0.25,1234.5\ndog,7,8,9\n"
LINES = PLAIN.splitlines()
EUROPEAN = PLAIN.replace(",", ";").replace(".", ",")


@pytest.fixture
def file(tmp_path):
    def write(text):
        (tmp_path / "data.CSV").write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / "data.CSV"

    return write


def each_line(pattern, lines=LINES):
    return "".join(pattern.format(line, number=number or "") + "\n" for number, line in enumerate(lines))


def identity(shape, preprocess=None):
    x = gn.Input(shape)
    net = gn.Network(x, x, handler=gn.Handler("reference"))
    net.preprocess = preprocess
    return net


LABEL_LAST = [",".join([*line.split(",")[1:], line.split(",")[0]]) for line in LINES]
FORMS = {
    "plain": PLAIN,
    "Excel's Unicode text": PLAIN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no BOM": PLAIN.encode("utf-16-be"),
    "Windows-1252 in the title and header": ("Größen in €\n" + PLAIN.replace(",b,", ",µm,")).encode("cp1252"),
    **{f"separator {mark!r}": PLAIN.replace(",", mark) for mark in (";", "\t", "|", " ", ", ", " , ")},
    "BOM and CRLF": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "CR": PLAIN.replace("\n", "\r"),
    "no last newline": PLAIN.strip(),
    "sep line": "sep=;\n" + EUROPEAN,
    "titles": "My pets\nWeighed by Ann, in May\nYear,2024\n\n" + PLAIN,
    "padded titles": "My pets,,,\n,,,\n" + PLAIN + ",,,\n,,,\n",
    "title and no header": "My pets\n\n" + each_line("{}", LINES[1:]),
    "blank rows": each_line("{}\n  "),
    "comments": "# " + each_line("{}\n# checked"),
    "blank columns": each_line(",{},,"),
    "quotes": each_line('"{}"').replace(",", '","'),
    "decimal commas": EUROPEAN,
    "quoted decimal commas": PLAIN.replace("1.5", '"1,5"').replace("0.25", '"0,25"').replace("1234.5", '"1234,5"'),
    "thousands with points": EUROPEAN.replace("1234", "1.234"),
    "thousands with spaces": EUROPEAN.replace("1234", "1\u202f234"),
    "thousands with commas": PLAIN.replace("1234.5", '"1,234.5"'),
    "other spellings": PLAIN.replace("-3", "\u22123").replace("0.25", ".25").replace("1234.5", "+1.2345E+03"),
    "label in capitals": PLAIN.replace("label", " LABEL "),
    "label last": each_line("{}", LABEL_LAST),
    "label last by another name": each_line("{}", LABEL_LAST).replace("label", "species"),
    "no header": each_line("{}", LINES[1:]),
    "no header, label last": each_line("{}", LABEL_LAST[1:]),
    "pandas's index": each_line("{number},{}"),
    "id column": "ID" + each_line("{number},{}"),
    "pandas's names": PLAIN.replace("a,b,c", "0,1,2"),
    "joined files": each_line("{}", [*LINES[:2], LINES[0], *LINES[2:]]),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_data(file, form):
    data = load(file(FORMS[form]))
    assert_array_equal(data.x, X, strict=True)
    assert (data.classes, data.y.tolist()) == (["cat", "dog"], [1, 0, 1])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no rows of numbers"),
        ("label,a,b\n", "no rows of numbers"),
        ("label,0,1\n", "no rows after it"),
        ("1\n2\n", "one column"),
        ("Title\n\n" + PLAIN + "cat,1,2\n", r"Line 7 .* 3 cell\(s\), but the header has 4"),
        (PLAIN.replace("-3", "-3,5"), r"Line 2 .* 5 cell"),
        ("cat,1,2\n" + each_line("{}", LINES[1:]), r"Line 1 .* 3 cell\(s\), but the other rows have 4"),
        (PLAIN.replace("0.25", "two").replace("\n", "\r\n"), r"line 3 .* column 3 \('b'\) is 'two'"),
        (PLAIN.replace("1.5,2", "x,y"), r"line 2 .* is 'x'"),
        (PLAIN.replace("cat", '"c\nat"').replace("8", ""), r"line 5 .* column 3 \('b'\) is empty"),
        *((PLAIN.replace("8", cell), f"line 4 .* is '{cell}', but must be a finite") for cell in ("NaN", "inf", "1_0")),
        (PLAIN.replace("8", "1e39"), "line 4 .* fits float32"),
        (PLAIN.replace("cat", ""), "Line 3 .* has no label"),
        (PLAIN.replace("cat", "NaN"), "Line 3 .* has no label"),
        (EUROPEAN.replace("8", "8.5"), "line 4 .* '8.5', but elsewhere the decimal mark is ','"),
        ('label,a\n0,"1,234"\n1,5\n', "Line 2 .* decimals or thousands"),
        ("label,a\n0,5\n2,5\n-1,5\n", "from -1 to 2, .*--ignore-index"),
        ("label,a\n0,5\n1.5,5\n1,5\n", "Line 3 .* label 1.5, but"),
        ("label,a\n0,5\n1e9,5\n1,5\n", "to 1000000000, which could be"),
        ("label,a\n0,5\none,5\n1,5\n", "Line 3 .* label 'one', but the others are numbers"),
        ("label,Label,a\n0,1,5\n", "column 1 .* or column 2 .* could be the label"),
        ("a,b,kind,site\n1,2,cat,x\n3,4,dog,y\n5,6,cat,y\n", "'site'.* or .*'kind'.* could be the label"),
        ("a,b,kind,remarks\n1,2,0,seen\n3,4,1,seen\n", "'remarks'.* or .*'kind'.* could be the label"),
        ("0,5,1\n1,5,0\n1,5,1\n", "could be first or last.*--label"),
        ("label,a\ntea,1\ncafé,2\n".encode("cp1252"), "Line 3 .* not UTF-8"),
        ("label;a\n0;1\n1;2\xa0000\n".encode("cp1252"), "line 3 .* not UTF-8"),
        (PLAIN + 'cat,"' + "1" * 200_000, "Line 5 .* quote"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_fault_is_named_with_its_line(file, text, cause):
    with pytest.raises(gn.DataError, match=cause) as caught:
        load(file(text))
    assert "data.CSV" in str(caught.value)


@pytest.mark.parametrize(
    ("label", "y"), [("KIND", [2, 0]), (2, [2, 0]), ("2", [2, 0]), ("first", [1, 0]), ("last", [3, 1])]
)
def test_the_label_column_can_be_named(file, label, y):
    assert load(file("a,kind,label\n1,2,3\n0,0,1\n"), label=label).y.tolist() == y


def test_renamed_columns_are_read_by_position_unless_their_words_show_another_order(file):
    net = identity((2,), gn.Preprocess(columns=("length", "width")))
    for header in "a,b", "length_cm,width_cm":
        assert net.predict(file(f"{header}\n1,2\n3,4\n")).tolist() == [[1, 2], [3, 4]]
    with pytest.raises(gn.DataError, match=r"another order.*'length', 'width'"):
        net.predict(file("width_cm,length_cm\n2,1\n4,3\n"))


def test_a_missing_label_column_lists_the_others(file):
    with pytest.raises(gn.ConfigError, match=r"no column 'kind'.*'label', 'a', 'b', 'c'"):
        load(file(PLAIN), label="kind")


@pytest.mark.parametrize("order", [1, -1])
def test_unnamed_numeric_labels_are_found_at_either_end(file, order):
    rows = [row[::order] for row in ([1, 9, 0], [0, 8, 0], [2, 7, 200], [1, 6, 0])]
    body = "".join(",".join(map(str, row)) + "\n" for row in rows)
    with pytest.warns(UserWarning, match=f"Taking column {2 - order}"):
        assert load(file(body)).y.tolist() == [1, 0, 2, 1]
    assert load(file(",".join(["digit", "px1", "px2"][::order]) + "\n" + body)).y.tolist() == [1, 0, 2, 1]


def test_labels_are_numbers_names_or_measurements(file):
    def read(*labels, **options):
        data = load(file("label;a\n" + "".join(f"{label};5\n" for label in labels)), **options)
        return data.y.tolist(), data.classes

    assert read(2, "0,0", 2) == ([2, 0, 2], ["0", "1", "2"])
    assert read(1, "y", 1, "y") == ([0, 1, 0, 1], ["1", "y"])
    assert read("0,5", "-1,25", 3) == ([[0.5], [-1.25], [3]], None)
    assert read(10, 2, classes=["1", "10", "2"])[0] == [1, 2]
    assert read(1, 0, classes=["cat", "dog"])[0] == [1, 0]
    assert read(0, 1, 300, task="classify") == ([0, 1, 2], ["0", "1", "300"])
    with pytest.raises(gn.DataError, match=r"Line 3 .* label 2, but there are only 2 classes"):
        read(1, 2, classes=["0", "1"])
    with pytest.raises(gn.DataError, match=r"Line 2 .* label 0, but the classes are '1', '2'"):
        read(0, classes=["1", "2"])
    with pytest.raises(gn.DataError, match=r"Line 3 .* class 'fox'"):
        read("cat", "fox", classes=["cat", "dog"])


def test_columns_become_images(file):
    assert_array_equal(
        load(file("px1,px2,px3,px4,label\n0,51,102,255,a\n")).x, np.uint8([[[[0, 51], [102, 255]]]]), strict=True
    )
    path = file("a,11,12,13,14,15,16\n")
    assert load(path).x.shape == (1, 6)
    assert load(path, shape=(3, 1, 2)).x[0, :, 0].tolist() == [[11, 12], [13, 14], [15, 16]]
    interleaved = load(path, shape=(3, 1, 2), preprocess=gn.Preprocess(interleaved=True))
    assert interleaved.x[0, :, 0].tolist() == [[11, 14], [12, 15], [13, 16]]
    assert_array_equal(identity((3, 1, 2), interleaved.preprocess).predict(path), interleaved.x / np.float32(255))
    with pytest.raises(gn.DataError, match=r"\(1, 6\), but samples of \(1, 2, 2\)"):
        load(path, shape=(1, 2, 2))


def test_other_files_are_scaled_as_the_training_file_was(file):
    pixels, numbers = (load(file(f"a,0,1,2,{last}\n"), shape=(1, 2, 2)).preprocess for last in (255, 300))
    assert identity((1, 2, 2), pixels).predict(file("0,0,0,255\n")).max() == 1
    assert identity((1, 2, 2), numbers).predict(file("0,0,0,255\n")).max() == 255
    with pytest.raises(gn.DataError, match=r"holds 7\.5, but the training data were pixels"):
        identity((1, 2, 2), pixels).predict(file("0,0,0,7.5\n"))


def test_other_files_are_read_by_the_training_files_column_names(file, tmp_path):
    identity((3,), load(file(PLAIN)).preprocess).save(tmp_path / "model")
    net = gn.Network.load(tmp_path / "model", handler=gn.Handler("reference"))
    assert net.predict(file("C,weight,a,b\n3,9,1,2\n")).tolist() == [[1, 2, 3]]
    data = load(file("b,kind,c,a\n2,1,3,1\n"), preprocess=net.preprocess)
    assert (data.x.tolist(), data.y.tolist()) == ([[1, 2, 3]], [1])
    assert net.predict(file("p,q,r\n4,5,6\n")).tolist() == net.predict(file("4,5,6\n")).tolist() == [[4, 5, 6]]
    with pytest.raises(gn.DataError, match="lacks columns that the training data had: 'c'"):
        net.predict(file("a,b,d\n1,2,3\n"))


def test_a_column_of_remarks_is_left_out_with_a_warning(file):
    lines = [f"{line},{remark}" for line, remark in zip(LINES, ["Remarks", "", "checked", ""])]
    with pytest.warns(UserWarning, match=r"only text .* column 5 \('Remarks'\)"):
        assert_array_equal(load(file(each_line("{}", lines))).x, X)


def test_file_names_are_not_taken_for_labels(file):
    text = "file,a,species\n" + "".join(f"{n}.jpg,{n},{'ab'[n % 2]}\n" for n in range(12))
    with pytest.warns(UserWarning, match="'file'"):
        assert load(file(text)).classes == ["a", "b"]


def test_prediction_takes_files_with_labels_or_without(file):
    unlabelled = each_line("{}", [line.split(",", 1)[1] for line in LINES])
    for text in (PLAIN, FORMS["no header"], unlabelled, PLAIN.replace("cat", "").replace("dog", "")):
        assert_array_equal(identity((3,)).predict(file(text)), X)


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(
    st.lists(st.lists(st.floats(-1e6, 1e6, width=32), min_size=3, max_size=3), min_size=2, max_size=5),
    st.sampled_from([(",", "."), (";", "."), (";", ","), ("\t", ".")]),
    st.sampled_from(["", "Results\n", "Results; May, 2024\n\n"]),
)
def test_any_numbers_come_back_exactly(tmp_path_factory, rows, style, title):
    separator, mark = style
    lines = [
        ["Label", "a", "b", "c"],
        *([str(n), *(repr(x).replace(".", mark) for x in row)] for n, row in enumerate(rows)),
    ]
    path = tmp_path_factory.getbasetemp() / "numbers.csv"
    path.write_text(title + "".join(separator.join(line) + "\n" for line in lines))
    assert load(path).x.tolist() == rows


def test_damage_gives_data_or_our_error(file):
    chance, net, loaded = random.Random(0), identity((3,)), 0
    bits = [*',;\t |"\n\r#.-e09\0\u00b2\ufeff', "label", "nan", "\n\n", "sep=;\n", ""]
    for _ in range(500):
        text = chance.choice([form for form in FORMS.values() if isinstance(form, str)])
        for _ in range(chance.randint(1, 4)):
            at = chance.randrange(len(text) + 1)
            text = text[:at] + chance.choice(bits) + text[at + chance.choice([0, 0, 1, 5, 40]) :]
        for read in (lambda path: load(path).x, net.predict):
            try:
                with warnings.catch_warnings(action="ignore", category=UserWarning):
                    assert np.isfinite(read(file(text))).all()
                loaded += 1
            except gn.DataError as error:
                assert "data.CSV" in str(error)
    assert loaded > 100


def test_a_row_of_totals_is_no_sample_unless_total_is_a_class(file):
    with pytest.warns(UserWarning, match="Left out line 5 .* 'Total'"):
        data = load(file(PLAIN + "Total,12.5,10.25,1240.5\n"))
    assert_array_equal(data.x, X)
    assert (data.classes, data.y.tolist()) == (["cat", "dog"], [1, 0, 1])
    assert load(file(PLAIN.replace("dog", "total"))).y.tolist() == [1, 0, 1]
