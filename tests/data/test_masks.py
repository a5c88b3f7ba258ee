"""Pictures beside masks."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import gocunets_py as gn
from gocunets_py.data import load
from tests.support.commands import save

pytestmark = pytest.mark.usefixtures("gocunets")  # for its folder

LABELS = np.random.default_rng(0).integers(0, 3, (4, 6, 8)).astype(np.uint8)
COLOURS = np.uint8([(0, 0, 0), (0, 128, 0), (128, 0, 0)])


def write(picture="set/images/{}.png", mask="set/masks/{}.png", masks=LABELS, **options):
    """Each picture shows its mask, so that a wrong pair is plain."""
    for number, cells in enumerate(masks):
        save(picture.format(number), LABELS[number] * 100)
        Path(mask.format(number)).parent.mkdir(parents=True, exist_ok=True)
        (cells if isinstance(cells, Image.Image) else Image.fromarray(cells)).save(mask.format(number), **options)


def with_palette(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette(np.uint8(colours).tobytes())
    return image


@pytest.mark.parametrize(
    ("picture", "mask"),
    [
        ("images/{}.png", "masks/{}.png"),
        ("Image/{}.BMP", "LABEL/{}.PNG"),
        ("JPEGImages/a{}.tif", "SegmentationClass/a{}.png"),
        ("imgs/car{}.png", "masks/car{}_mask.gif"),
        ("images/image_{}.png", "ground_truth/Mask-{}.png"),
        ("images/{}_training.png", "1st_manual/{}_manual1.png"),
        ("images/{}.bmp", "annotations/{}.bmp.png"),
        ("train/images/{}.png", "train/masks/{}.png"),
        ("images/training/{}.png", "annotations/training/{}.png"),
        ("train_images/{}.png", "train_masks/{}.png"),
        ("train/f{}.png", "trainannot/f{}_L.png"),
        ("unzipped/images/town{}/a.png", "unzipped/gt/town{}/a.png"),
        ("{}.png", "{}_mask.png"),
        ("benign/scan ({}).png", "benign/scan ({})_mask.png"),
    ],
)
def test_the_usual_layouts(picture, mask):
    write(f"set/{picture}", f"set/{mask}")
    data = load("set")
    assert (data.task, data.classes, data.ignore_index) == ("segment", ["0", "1", "2"], None)
    assert data.paths == [f"set/{picture.format(number)}" for number in range(4)]
    assert data.y.tolist() == LABELS.tolist() == (data.x[:, 0] // 100).tolist()


@pytest.mark.parametrize(
    "layout", ["set/{part}/{role}/{{}}.png", "set/{role}/{part}/{{}}.png", "set/{part}_{role}/{{}}.png"]
)
def test_parts_take_their_classes_from_the_training_part(layout):
    for part, masks in ("train", LABELS * 100), ("val", LABELS[:2] // 2 * 200):
        write(*(layout.format(part=part, role=role) for role in ("images", "masks")), masks)
    data = load("set", part="val")
    assert data.classes == ["0", "100", "200"] and data.y.tolist() == (LABELS[:2] // 2 * 2).tolist()


@pytest.mark.parametrize(
    ("masks", "classes", "expected"),
    [
        (LABELS // 2 * 255, ["0", "255"], LABELS // 2),
        (LABELS == 2, ["0", "255"], LABELS // 2),
        (np.uint8([0, 255])[LABELS // 2][..., None].repeat(3, -1), ["0", "255"], LABELS // 2),
        (np.uint8([(0, 0, 0, 0), (0, 0, 0, 255)])[LABELS // 2], ["0", "255"], LABELS // 2),
        (np.uint8([0, 128, 255])[LABELS], ["0", "128", "255"], LABELS),
        (np.uint8([0, 1, 255])[LABELS], ["0", "1"], np.uint8([0, 1, 255])[LABELS]),
        (LABELS.astype(np.uint16) * 1000, ["0", "1000", "2000"], LABELS),
        (COLOURS[LABELS], ["#000000", "#008000", "#800000"], LABELS),
        ([with_palette(x, COLOURS[::-1]) for x in LABELS], ["0", "1", "2"], LABELS),
        (
            [with_palette((x + n) % 3, np.roll(COLOURS, n, 0)) for n, x in enumerate(LABELS)],
            ["#000000", "#008000", "#800000"],
            LABELS,
        ),
    ],
)
def test_kinds_of_mask(masks, classes, expected):
    write(masks=masks)
    data = load("set")
    assert data.classes == classes and data.y.tolist() == expected.tolist()
    assert data.ignore_index == (255 if 255 in expected else None)
    assert load("set", classes=classes, preprocess=data.preprocess).y.tolist() == expected.tolist()


def test_jpeg_masks_are_black_and_white_or_refused():
    cells = np.zeros((20, 28), np.uint8)
    cells[3:14, 5:19] = 1
    save("set/images/a.png", cells)
    save("set/masks/a.jpg", cells * 255, quality=90)
    with pytest.warns(UserWarning, match="blurred edges"):
        assert load("set").y[0].tolist() == cells.tolist()
    save("set/masks/a.jpg", cells * 100)
    with pytest.raises(gn.DataError, match=r"JPEG has blurred(.|\n)*a\.jpg"):
        load("set")


def test_masks_are_framed_with_their_pictures_and_never_blurred():
    write(masks=LABELS * 100)
    doubled = LABELS.repeat(2, 1).repeat(2, 2)
    assert load("set", preprocess=gn.Preprocess((12, 16), interpolation="bicubic")).y.tolist() == doubled.tolist()
    assert load("set", preprocess=gn.Preprocess(12, resize="crop")).y.tolist() == doubled[:, :, 2:-2].tolist()
    for ignored in None, 255:
        padded = np.pad(doubled, [(0, 0), (2, 2), (0, 0)], constant_values=ignored or 0)
        assert load("set", preprocess=gn.Preprocess(16), ignore_index=ignored).y.tolist() == padded.tolist()


def test_what_is_missing_or_of_another_size_is_listed():
    write()
    Path("set/masks/1.png").unlink()
    save("set/masks/2.png", LABELS[2, :5])
    with pytest.raises(gn.DataError) as raised:
        load("set")
    assert "'set/images/1.png': no mask such as '1.png' or '1_mask.png' is in 'set/masks'" in str(raised.value)
    assert "'set/images/2.png': it is 8x6, but its mask 'set/masks/2.png' is 8x5" in str(raised.value)


def test_folders_are_named_where_they_are_odd_or_several():
    write("set/a/{}.png", "set/b/{}.png")
    assert load("set", images="a", masks="set/b").y.tolist() == LABELS.tolist()
    write("voc/images/{}.png", "voc/SegmentationClass/{}.png")
    write("voc/images/{}.png", "voc/SegmentationObject/{}.png", LABELS // 2)
    with pytest.raises(gn.DataError, match=r"Several folders.*--masks"):
        load("voc")
    assert load("voc", masks="SegmentationClass").y.tolist() == LABELS.tolist()


def test_faces_with_and_without_masks_are_classes():
    write("set/with_mask/{}.png", "set/without_mask/{}.png")
    assert load("set").classes == ["with_mask", "without_mask"]


def test_a_mask_of_another_subfolder_does_not_stand_in():
    for name in "images/a/0", "images/a/1", "images/b/0", "masks/a/0", "masks/b/0", "masks/b/1":
        save(f"set/{name}.png", LABELS[0])
    with pytest.raises(gn.DataError, match=r"images/a/1\.png': no mask"):
        load("set")


def test_masks_beside_a_folder_of_any_name_are_not_taken_for_a_class():
    write("set/data/{}.png", "set/labels/{}.png")
    with pytest.raises(gn.DataError, match=r"'data' beside 'labels'.*--images.*--task classify"):
        load("set")
    assert load("set", images="data").y.tolist() == LABELS.tolist()
    assert load("set", task="classify").classes == ["data", "labels"]
