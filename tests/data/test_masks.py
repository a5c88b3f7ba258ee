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
        ("01/t00{}.tif", "01_GT/SEG/man_seg00{}.tif"),
        ("x/{}.png", "x_labels/{}.png"),
        ("x{}/a.png", "x{}_masks/a.png"),
        ("patient{}/images/a.png", "patient{}/masks/b.png"),
        ("train/scan_{}/img/a.png", "train/scan_{}/gt/a.png"),
        ("p{}/a.png", "p{}/masks/a.png"),
        ("leftImg8bit/train/ulm/ulm_{}_leftImg8bit.png", "gtFine/train/ulm/ulm_{}_gtFine_labelIds.png"),
        ("ISIC2018_Training_Input/ISIC_0{}.png", "ISIC2018_Training_GroundTruth/ISIC_0{}_segmentation.png"),
        ("image_2/um_{}.png", "gt_image_2/um_road_00{}.png"),
        ("images/{}a.png", "masks/m{}am.png"),
        ("img_00{}.png", "mask_00{}.png"),
        ("{}_training.png", "{}_manual1.png"),
        ("{}_leftImg8bit.png", "{}_gtFine_labelIds.png"),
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
    for part in "training", "test":
        write(f"drive/{part}/images/{{}}_{part}.png", f"drive/{part}/1st_manual/{{}}_manual1.png")
        write(f"drive/{part}/images/{{}}_{part}.png", f"drive/{part}/mask/{{}}_{part}_mask.png", LABELS // 2)
        write(f"odd/{part}/ct/{{}}.png", f"odd/{part}/lungs/{{}}.png")
    with pytest.raises(gn.DataError, match=r"Several folders.*--masks"):
        load("drive")
    assert load("drive", masks="1st_manual", part="test").y.tolist() == LABELS.tolist()
    assert load("odd", images="ct", masks="lungs", part="test").paths[0] == "odd/test/ct/0.png"


def test_pascal_voc_takes_its_parts_from_its_lists():
    write("voc/JPEGImages/{}.png", "voc/SegmentationClass/{}.png")
    write("voc/JPEGImages/{}.png", "voc/SegmentationObject/{}.png", LABELS // 2)
    save("voc/JPEGImages/for_detection.png", LABELS[0])
    Path("voc/ImageSets/Segmentation").mkdir(parents=True)
    for part, names in ("train", "0\r\n1\r\n3\r\n"), ("val", "2"):
        Path(f"voc/ImageSets/Segmentation/{part}.txt").write_text(names)
    assert [load("voc", part=part).y.tolist() for part in ("train", "val")] == [
        LABELS[rows].tolist() for rows in ([0, 1, 3], [2])
    ]


def test_masks_of_several_kinds_are_chosen_by_a_part_of_their_names():
    write(mask="set/masks/{}_gtFine_labelIds.png")
    for kind in "color", "instanceIds":
        write(mask=f"set/masks/{{}}_gtFine_{kind}.png", masks=LABELS // 2)
    assert load("set").y.tolist() == LABELS.tolist()
    for number, cells in enumerate(LABELS):  # only their content says that these are masks
        save(f"eyes/{number}L.png", np.arange(48, dtype=np.uint8).reshape(6, 8))
        save(f"eyes/{number}L_1stHO.png", cells)
        save(f"eyes/{number}L_2ndHO.png", cells // 2)
    with pytest.raises(gn.DataError, match=r"0L_2ndHO(.|\n)*--masks"):
        load("eyes")
    assert load("eyes", masks="1stHO").y.tolist() == LABELS.tolist()


@pytest.mark.parametrize(
    ("picture", "mask"),
    [
        ("set/{0}/images/{0}.png", "set/{0}/masks/{0}{1}a0b1c2d3e4f5a6b7.png"),
        ("set/{0}/images/a.png", "set/{0}/masks/cell_{1}.png"),
        ("set/benign/scan ({0}).png", "set/benign/scan ({0})_mask_{1}.png"),
    ],
)
def test_a_mask_for_each_object_is_joined(picture, mask):
    for number, cells in enumerate(LABELS):
        save(picture.format(number), cells)
        for value in (1, 2)[: 1 + number % 2]:
            save(mask.format(number, value), cells == value)
    with pytest.warns(UserWarning, match="2 picture.* joined"):
        assert load("set").y.tolist() == [(x > 0 if n % 2 else x == 1).tolist() for n, x in enumerate(LABELS)]
    save(mask.format(0, 2), LABELS[0] == 1)
    with pytest.raises(gn.DataError, match="they overlap"), pytest.warns(UserWarning, match="joined"):
        load("set")


@pytest.mark.parametrize("names", [("liver", "tumour"), ("1", "2")])
def test_a_mask_for_each_class_is_not_joined(names):
    for value, name in enumerate(names, 1):
        write("set/{}/images/a.png", f"set/{{}}/masks/{name}.png", value == LABELS)
    with pytest.raises(gn.DataError, match=rf"0/masks/{names[1]}\.png' may be classes"):
        load("set")


def test_numbered_objects_are_not_taken_for_classes():
    write(masks=[np.arange(48, dtype=np.uint16).reshape(6, 8) % count for count in (3, 9, 5, 6)])
    with pytest.raises(gn.DataError, match=r"number their objects.*--task segment"):
        load("set")
    assert len(load("set", task="segment").classes) == 9


@pytest.mark.parametrize(("picture", "mask"), [("images/{}.png", "masks/{}.png"), ("{}.png", "{}_mask.png")])
def test_masks_in_class_folders_are_no_samples(picture, mask):
    for name in "ill", "well":
        write(f"set/{name}/{picture}", f"set/{name}/{mask}")
    assert load("set").y.shape == (8, 6, 8)
    with pytest.warns(UserWarning, match="Left out 8 mask"):
        assert load("set", task="classify").y.tolist() == [0] * 4 + [1] * 4


def test_a_namesake_with_other_files_is_asked_about():
    write("set/face/{}.png", "set/face_mask/x1{}.png")
    with pytest.raises(gn.DataError, match=r"'set/face' lies beside 'set/face_mask'.*--task classify"):
        load("set")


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


def test_parts_may_share_one_folder_of_masks(recwarn):
    write("set/images/train/a{}.png", "set/masks/a{}.png")
    write("set/images/val/b{}.png", "set/masks/b{}.png", LABELS[:2] // 2)
    assert load("set").y.tolist() == LABELS.tolist()
    assert load("set", part="val").y.tolist() == (LABELS[:2] // 2).tolist()
    assert not recwarn
    save("set/images/test/a0.png", LABELS[3])  # a namesake of a training picture
    with pytest.warns(UserWarning, match="no masks: 'set/images/test'"):
        load("set")


def test_a_part_with_no_masks_is_left_out():
    write("set/train/{}_sat.png", "set/train/{}_mask.png")
    save("set/valid/9_sat.png", LABELS[0])
    with pytest.warns(UserWarning, match="no masks: 'set/valid'"):
        assert load("set").y.tolist() == LABELS.tolist()


@pytest.mark.parametrize("names", [("face", "mask"), ("form", "label", "letter", "memo", "photo")])
def test_classes_of_photographs_may_have_such_names(names):
    for number, name in enumerate(names * 2):
        save(
            f"set/{name}/{name}_{number // len(names)}.png",
            np.random.default_rng(0).integers(0, 256, (20, 20, 3), np.uint8),
        )
    assert load("set").classes == list(names)


def test_a_table_beside_masks_gives_the_classes_when_asked():
    write()
    Path("set/labels.csv").write_text("file,kind\n0.png,a\n1.png,b\n")
    assert load("set").task == "segment"
    assert load("set", task="classify").classes == load("set", label="kind").classes == ["a", "b"]
