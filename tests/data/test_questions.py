"""Where one reading of a file is clearly the likeliest, it needs no flag. Otherwise the reader asks."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gocunets_py as gn
from gocunets_py.data import Dataset, load

NOISE = np.random.default_rng(0).normal(size=(120, 4)).round(3)
TWO = np.repeat([0, 1], 60)


@pytest.fixture
def table(tmp_path):
    def write(header, *columns, name="data.csv", last="", separator=","):
        rows = [separator.join(map(str, row)) for row in zip(*columns)]
        (tmp_path / name).write_text("\n".join([header, *rows, last]))
        return tmp_path / name

    return write


@pytest.fixture
def arrays(tmp_path):
    return lambda y: np.savez(tmp_path / "a.npz", x=NOISE[: len(y), :3], y=y) or tmp_path / "a.npz"


def test_a_coordinate_called_y_is_not_taken_for_the_target(table):
    path = table("x,y,z,activity", *NOISE.T[:3], np.arange(120) % 4)
    with pytest.raises(gn.DataError, match="--label"):
        load(path)
    assert_array_equal(load(path, label="activity").x, NOISE[:, :3].astype(np.float32))
    assert load(table("ax,y,az,activity", *NOISE.T[:3], ["run", "sit"] * 60)).classes == ["run", "sit"]
    assert load(table("x,y", *NOISE.T[:2])).task == "regress"


@pytest.mark.parametrize(
    ("name", "numbers"),
    [("patient_id", 7 * np.arange(120)), ("SubjectID", np.arange(120) // 3), ("No.", 1 + np.arange(120))],
)
def test_a_column_that_numbers_the_rows_is_no_feature(table, name, numbers):
    with pytest.warns(UserWarning, match=f"only numbers the rows.*{name}"):
        data = load(table(f"a,{name},b,label", NOISE[:, 0], numbers, NOISE[:, 1], TWO))
    assert_array_equal(data.x, NOISE[:, :2].astype(np.float32))


def test_a_first_column_that_rises_unevenly_is_asked_about(table):
    path = table("case,a,b,label", np.cumsum(1 + np.arange(120) % 5), *NOISE.T[:2], TWO)
    with pytest.raises(gn.DataError, match=r"'case'.*--columns"):
        load(path)
    assert load(path, preprocess=gn.Preprocess(columns=["case", "b"])).x.shape == (120, 2)


@pytest.mark.parametrize("numbers", [0.25 * np.arange(120), 500 - np.arange(120), np.arange(120) ** 2])
def test_any_column_that_gives_sorted_classes_away_is_asked_about(table, numbers):
    with pytest.raises(gn.DataError, match=r"'t'.*--columns"):
        load(table("a,t,b,label", NOISE[:, 0], numbers, NOISE[:, 1], TWO))
    assert load(table("a,t,b,label", NOISE[:, 0], numbers, NOISE[:, 1], np.arange(120) % 2)).x.shape == (120, 3)


@pytest.mark.filterwarnings("ignore:Left out")
@pytest.mark.parametrize("names", ["Unnamed: 0.1,Unnamed: 0", "n,case"])
def test_rows_may_be_numbered_twice(table, names):
    assert load(table(f"{names},a,label", range(120), range(5, 125), NOISE[:, 0], TWO)).x.shape == (120, 1)


def test_a_second_label_is_never_taken_for_a_feature(table):
    with pytest.raises(gn.DataError, match=r"'label1'.*'label2'.*--label"):
        load(table("a,label1,label2", NOISE[:, 0], TWO, TWO[::-1]))


@pytest.mark.parametrize("last", ["Total,3.5,1.25,80.5", "Grand total,,,80.5", "Mean,0.1,0.2,0.3"])
def test_a_row_of_totals_is_no_sample_of_a_regression(table, last):
    with pytest.warns(UserWarning, match="Left out"):
        data = load(table("name,a,b,target", [f"item{n}" for n in range(120)], *NOISE.T[:3], last=last))
    assert_array_equal(data.y, NOISE[:, 2:3])


def test_four_named_columns_are_features_and_no_image(table):
    columns = np.random.default_rng(0).integers(20, 200, (4, 120))
    data = load(table("age,height,weight,pulse,label", *columns, TWO))
    assert_array_equal(data.x, columns.T.astype(np.float32), strict=True)
    assert load(table("".join(f"f{n}," for n in range(16)) + "label", *np.tile(columns, (4, 1)), TWO)).x.ndim == 2


@pytest.mark.filterwarnings("ignore:Taking column 1")
def test_a_table_needs_no_extension(table):
    data = load(table("", [f"{label + 1:.7e}" for label in TWO], *NOISE.T[:3], name="Adiac_TRAIN", separator="  "))
    assert (data.x.shape, [data.classes[label] for label in data.y[[0, -1]]]) == ((120, 3), ["1", "2"])


def test_an_empty_column_is_left_out(table):
    with pytest.warns(UserWarning, match="'remarks'"):
        assert load(table("a,remarks,b,label", NOISE[:, 0], [""] * 120, NOISE[:, 1], TWO)).x.shape == (120, 2)


def test_na_is_a_class_among_others_like_it(table):
    assert load(table("a,label", NOISE[:, 0], ["EU", "NA"] * 60)).classes == ["EU", "NA"]
    with pytest.raises(gn.DataError, match="no label, unless 'NA' is one"):
        load(table("a,label", NOISE[:, 0], ["cat", "dog", "NA"] * 40))


@pytest.mark.parametrize("slip", ["Cat", "cat.", "\uff43\uff41\uff54", "**cat**"])
def test_a_label_that_may_be_a_slip_is_asked_about(table, slip):
    path = table("a,label", NOISE[:, 0], ["cat", "dog", slip, "cat"])
    with pytest.raises(gn.DataError, match=r"Line 4 .* slip for 'cat'.*--task classify"):
        load(path)
    assert len(load(path, task="classify").classes) == 3
    assert load(table("a,label", NOISE[:, 0], "aAbB")).classes == ["A", "B", "a", "b"]


def test_labels_of_minus_one_and_one_are_two_classes(table, arrays):
    for data in load(table("a,label", NOISE[:, 0], 2 * TWO - 1)), load(arrays(2.0 * TWO - 1)):
        assert (data.classes, data.y.tolist()) == (["-1", "1"], TWO.tolist())


def test_ages_are_not_classes(table):
    path = table("a,target", NOISE[:, 0], ages := np.random.default_rng(0).integers(18, 81, 120))
    with pytest.raises(gn.DataError, match=r"from 18 to 80.*--task regress"):
        load(path)
    data = load(path, task="regress")
    assert (data.task, data.classes, data.y[:, 0].tolist()) == ("regress", None, ages.tolist())


@pytest.mark.parametrize("shape", [(120,), (120, 1)])
def test_whole_floats_are_labels_in_a_row_or_a_column(arrays, shape):
    data = load(arrays(TWO.astype(float).reshape(shape)))
    assert (data.task, data.classes, data.y.tolist()) == ("classify", ["0", "1"], TWO.tolist())


def test_rows_of_0_and_1_are_several_labels(arrays):
    data = load(arrays((NOISE > 0).astype(np.uint8)))
    assert (data.task, len(data.classes)) == ("multilabel", 4)
    assert_array_equal(data.y, NOISE > 0)


@pytest.mark.parametrize("seed", range(5))
def test_a_split_trains_every_class_and_keeps_equal_samples_together(seed):
    labels = np.array([*range(60), *[60] * 60])
    rest, held = Dataset(NOISE, labels, map(str, range(61))).split(0.1, seed=seed)
    assert {*rest.y} == {*labels} and len(held) == 12
    rest, held = Dataset(np.repeat(NOISE[:40], 3, 0), TWO).split(0.1, seed=seed)
    assert len(held) == 12 and not {*held.x[:, 0]} & {*rest.x[:, 0]}


def test_truth_values_money_and_percentages_are_numbers(table):
    counts = np.arange(120) * 7 % 120
    money, shares = [f'"${n + 1000:,}.50"' for n in counts], [f"{n}.5%" for n in counts]
    data = load(table("smoker,fee,share,target", TWO == 1, money, shares, shares))
    assert_array_equal(data.x, np.float32(np.column_stack([TWO, counts + 1000.5, (counts + 0.5) / 100])))
    assert (data.task, data.y[1].tolist()) == ("regress", [0.075])
    assert load(table("a;b;label", ["1,5 €"] * 120, TWO * 3, ["$1", "$5"] * 60, separator=";")).x[0, 0] == 1.5
    assert load(table("a,b,label", *NOISE.T[:2], ["$1", "$5"] * 60)).classes == ["$1", "$5"]


@pytest.mark.parametrize(
    ("header", "first", "last"),
    [
        ("city,a,b,price", ["Oslo", "Rome"] * 60, NOISE[:, 2]),
        ("category,a,b,price", ["toy", "book"] * 60, NOISE[:, 2]),
        ("day,a,b,load", [f"2024-01-{1 + n // 6:02}" for n in range(120)], NOISE[:, 2]),
        ("sex,a,b,ill", ["F", "M"] * 60, TWO),
        ("survived,a,b,port", TWO, ["S", "C"] * 60),
        ("class,a,b,survived", [1, 2, 3] * 40, TWO),
        ("Y,Cb,Cr,skin", NOISE[:, 2], TWO),
    ],
)
def test_a_column_that_is_as_likely_the_target_is_asked_about(table, header, first, last):
    with pytest.raises(gn.DataError, match="--label"):
        load(table(header, first, *NOISE.T[:2], last))


def test_words_beside_plain_measurements_need_no_flag(table):
    assert load(table("species,length,width", ["a", "b"] * 60, *NOISE.T[:2])).classes == ["a", "b"]
    assert load(table("price,weight,fruit", *NOISE.T[:2], ["a", "b"] * 60)).classes == ["a", "b"]


@pytest.mark.parametrize(
    ("header", "first"),
    [("species_code,a,species", TWO), ("class_id,a,label", 5 - TWO), ("Sr. No.,a,label", np.arange(120) * 7 % 120)],
)
def test_a_column_that_restates_the_label_or_the_row_is_asked_about(table, header, first):
    with pytest.raises(gn.DataError, match=r"column 1 .*--columns"):
        load(table(header, first, NOISE[:, 0], np.array(["a", "b"])[TWO]))


@pytest.mark.parametrize("header", ["400,410,420,label", "400,410,420,fruit", "0,1,2,3", "0,1,2,0"])
def test_a_header_of_numbers_is_no_sample(table, header):
    data = load(table(header, *NOISE.T[:3], TWO), label="last")
    assert_array_equal(data.x, np.float32(NOISE[:, :3]))
    assert data.classes == ["0", "1"]


def test_r_names_no_column_for_its_rows(table):
    path = table('"a" "b" "label"', [f'"{n + 1}"' for n in range(120)], *NOISE.T[:2], TWO, separator=" ")
    assert_array_equal(load(path).x, np.float32(NOISE[:, :2]))


def test_rows_of_statistics_and_bare_sums_are_no_samples(table):
    names, sums = [f"n{n}" for n in range(120)], ",".join(f"{x:.3f}" for x in NOISE.sum(0)[:3] + 1200)
    with pytest.warns(UserWarning, match="Left out"):
        assert len(load(table("a,b,target", *NOISE.T[:3] + 10, last=sums))) == 120
        assert len(load(table(",a,b,target", names, *NOISE.T[:3], last="Min,0,0,0\nMean,1,1,1\nSD,2,2,2"))) == 120
    assert len(load(table(",a,b,target", names, *NOISE.T[:3], last="Max,1,2,3"))) == 121


@pytest.mark.parametrize(
    ("cell", "others"), [("?", TWO), ("<NA>", ["a", "b"] * 60), ("#DIV/0!", TWO), ("<0.01", NOISE[:, 2])]
)
def test_what_stands_for_a_missing_target_is_no_class(table, cell, others):
    with pytest.raises(gn.DataError, match="Line 2 "):
        load(table("a,b,target", *NOISE.T[:2], [cell] * 3 + list(others)[3:]))


def test_ages_that_start_near_0_are_asked_about(table):
    with pytest.raises(gn.DataError, match="--task regress"):
        load(table("a,b,age", *NOISE.T[:2], 1 + np.arange(120) % 60), label="age")


def test_a_square_number_of_answers_is_no_picture(table):
    answers = np.random.default_rng(0).integers(1, 6, (64, 120))
    assert load(table(",".join(f"q{n}" for n in range(64)) + ",label", *answers, TWO)).x.shape == (120, 64)
