"""Pictures reach a network whole: all their levels, their edges and their drawings, whatever they are called."""

import base64
from pathlib import Path

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import gocunets_py as gn
from gocunets_py import layers as L
from gocunets_py.data import image_files, load, storage
from gocunets_py.data.meanwhile import meanwhile
from gocunets_py.support import quota
from tests.support.commands import save, write_noise

LEVELS = np.arange(4096, dtype=np.uint16).reshape(64, 64)
# 16 by 16 pixels of (200, 40, 40), encoded by libheif.
HEIC = base64.b64decode(
    "AAAAHGZ0eXBoZWljAAAAAG1pZjFoZWljbWlhZgAAAXxtZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAAAAAAAAAAACJpbG9jAAAA"
    "AERAAAEAAQAAAAABoAABAAAAAAAAADcAAAAjaWluZgAAAAAAAQAAABVpbmZlAgAAAAABAABodmMxAAAAAA5waXRtAAAAAAABAAAA/GlwcnAAAADc"
    "aXBjbwAAAHVodmNDAQNwAAAAkAAAAAAAHvAA/P34+AAADwNgAAEAGEABDAH//wNwAAADAJAAAAMAAAMAHroCQGEAAQApQgEBA3AAAAMAkAAAAwAA"
    "AwAeoCCBBZbqrprm4CGgwIAAAAyAAAADAIRiAAEABkQBwXPBiQAAABNjb2xybmNseAABAA0ABoAAAAAUaXNwZQAAAAAAAABAAAAAQAAAAChjbGFw"
    "AAAAEAAAAAEAAAAQAAAAAf///9AAAAAC////0AAAAAIAAAAQcGl4aQAAAAADCAgIAAAAGGlwbWEAAAAAAAAAAQABBYECAwWEAAAAP21kYXQAAAAz"
    "KAGvBjIWhzSJIPC/p0///71v9l+yTazWyeuEfoBjx+S3kJGe9F97GFLlPHQg9JxTuc2A"
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos/a").mkdir(parents=True)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_16_bits_keep_all_their_levels(name):
    save(f"photos/a/{name}", LEVELS)
    assert_array_equal(load("photos").x[0, 0], LEVELS, strict=True)


@pytest.mark.parametrize("byteorder", "<>")
def test_16_bits_of_colour_keep_all_their_levels(byteorder):
    colour = np.dstack([LEVELS, LEVELS.T, 65535 - LEVELS])
    tifffile.imwrite("photos/a/a.tif", colour, byteorder=byteorder)
    assert_array_equal(load("photos").x[0], np.moveaxis(colour, 2, 0))


@pytest.mark.parametrize("options", [{}, {"byteorder": ">", "compression": "zlib"}], ids=str)
@pytest.mark.parametrize(
    ("dtype", "layout"),
    [("float32", "contig"), ("float64", "separate"), ("float16", "contig"), ("uint16", "separate"), ("float16", None)],
)
def test_colour_as_floats_or_in_planes_and_half_floats_keep_their_values(dtype, layout, options):
    planes = np.stack([LEVELS, LEVELS.T, 4095 - LEVELS])[: 3 if layout else 1, :40] // 4
    planes = (planes / (1 if dtype == "uint16" else 1024)).astype(dtype)
    stored = {"contig": np.moveaxis(planes, 0, 2), "separate": planes, None: planes[0]}[layout]
    options = options | {"planarconfig": layout, "photometric": "rgb" if layout else "minisblack"}
    tifffile.imwrite("photos/a/a.tif", stored, **options)
    assert_array_equal(load("photos").x[0], planes)
    shallow = load("photos", preprocess=gn.Preprocess(depth=8)).x[0]
    assert_allclose(shallow, planes.astype(float) * (1 / 257 if dtype == "uint16" else 255), atol=0.5001)
    tifffile.imwrite("photos/a/a.tif", stored, extratags=[(274, "H", 1, 6)], **options)
    assert_array_equal(load("photos").x[0], np.rot90(planes, -1, (1, 2)))
    tifffile.imwrite("photos/a/a.tif", np.stack([stored] * 2), **options)
    with pytest.raises(gn.DataError, match=r"a\.tif.*2 pages"):
        load("photos")


@pytest.mark.parametrize("values", [LEVELS * 1e-6, LEVELS / 16.06, LEVELS - 2000.0], ids=["faint", "to 255", "signed"])
def test_a_float_tiff_keeps_its_values(values):
    save("photos/a/a.tif", values.astype(np.float32))
    assert_array_equal(load("photos").x[0, 0], values.astype(np.float32), strict=True)


@pytest.mark.parametrize(("dtype", "unit"), [(np.uint16, 1), (np.float32, 1e-5), (np.float32, 500)])
def test_faint_and_harsh_pictures_train(dtype, unit):
    random = np.random.default_rng(0)
    for number in range(40):
        save(
            f"photos/{'ab'[number % 2]}/{number}.tif",
            (unit * random.poisson(30 + 60 * (number % 2), (4, 4))).astype(dtype),
        )
    net = gn.Network.chain((1, 4, 4), [L.Flatten(), L.Dense(2)], handler=gn.Handler("reference"))
    gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.Adam(0.03)).fit(load("photos"), epochs=20, progress=False)
    assert net.predict("photos", output="labels").tolist() == [0] * 20 + [1] * 20


def test_one_deep_colour_picture_among_many_is_noticed(monkeypatch):
    monkeypatch.setattr(image_files, "MEASURED", 2)
    write_noise("photos", range(8), "a")
    tifffile.imwrite("photos/a/0001b.tif", np.broadcast_to(np.uint16([1, 2, 3]), (8, 8, 3)))
    x = load("photos").x
    assert (x.shape, x[2, :, 0, 0].tolist()) == ((9, 3, 8, 8), [1, 2, 3])
    assert_array_equal(x[0, 0], 257 * np.asarray(Image.open("photos/a/0000.png"), np.uint16))


@pytest.mark.parametrize("shade", [255, 0, 128])
def test_a_drawing_on_a_transparent_ground_shows(shade):
    drawn = np.eye(8, dtype=bool)
    save("photos/a/a.png", np.dstack([np.full((8, 8, 3), shade), 255 * drawn]).astype(np.uint8))
    x = load("photos").x[0, 0].astype(int)
    assert {*x[drawn]} == {shade} and np.abs(x[~drawn] - shade).min() > 100


def test_marks_near_the_edge_of_a_wide_picture_survive():
    for name, columns in ("a", np.s_[:30]), ("b", np.s_[-30:]):
        pixels = np.zeros((100, 300), np.uint8)
        pixels[:, columns] = 255
        save(f"photos/{name}/a.png", pixels)
    left, right = load("photos", preprocess=gn.Preprocess(30)).x[:, 0]
    assert left[15, :2].tolist() == right[15, -2:].tolist() == [255, 255]
    assert not left[:10].any() and not left[:, 5:].any()
    assert load("photos", preprocess=gn.Preprocess(30, resize="stretch")).x[0, 0, :, 0].tolist() == [255] * 30
    assert not load("photos", preprocess=gn.Preprocess(30, resize="crop")).x.any()


def test_pictures_are_known_by_content_and_the_rest_is_counted(tmp_path):
    names = {"img_001": "PNG", "a.jpg?w=600": "PNG", "a.jpg_large": "PNG", "a.jp2": "JPEG2000", "a.tga": "TGA"}
    for name, kind in names.items():
        save(f"photos/a/{name}", np.full((4, 4), len(name), np.uint8), format=kind)
    (tmp_path / "photos/a/notes").write_text("Taken in May.")
    with pytest.warns(UserWarning, match=r"Left out 1 file\(s\) that are not pictures: 'photos/a/notes'"):
        data = load("photos")
    assert data.paths == [f"photos/a/{name}" for name in sorted(names)]
    assert data.x[:, 0, 0, 0].tolist() == list(map(len, sorted(names)))


def test_heic_and_avif_are_read(tmp_path):
    (tmp_path / "photos/a/IMG_0001.HEIC").write_bytes(HEIC)
    save("photos/a/b.avif", np.broadcast_to(np.uint8([40, 40, 200]), (16, 16, 3)))
    assert_allclose(load("photos").x[:, :, 8, 8], [[200, 40, 40], [40, 40, 200]], atol=4)


@pytest.mark.parametrize(
    ("shape", "options", "cause"),
    [
        ((5, 8, 8), {}, "5 pages"),
        ((8, 8, 6), {"planarconfig": "contig"}, "bands"),
        ((4, 8, 8), {"planarconfig": "separate"}, "band"),
        ((8, 8, 4), {"photometric": "rgb"}, "band"),
    ],
)
def test_a_tiff_is_never_cut_to_its_first_page_or_bands(shape, options, cause):
    values = np.random.default_rng(0).integers(1, 250, shape, np.uint8)
    tifffile.imwrite("photos/a/stack.tif", values, **{"photometric": "minisblack"} | options)
    with pytest.raises(gn.DataError, match=f"stack.tif.*{cause}"):
        load("photos")


@pytest.mark.filterwarnings("error")
def test_what_systems_leave_in_folders_is_no_class_and_no_sample():
    write_noise("photos", range(2))
    for litter in "@eaDir", "$RECYCLE.BIN", "a/@eaDir/0000.png", "#recycle":
        save(f"photos/{litter}/thumb.png", LEVELS)
    data = load("photos")
    assert (data.classes, len(data)) == (["a", "b"], 2)


@pytest.mark.parametrize("names", [("images", "masks"), ("JPEGImages", "SegmentationClass"), ("img", "gt")])
def test_pictures_beside_masks_are_not_two_classes(tmp_path, names):
    write_noise("set", range(4), names)
    with pytest.raises(gn.DataError):
        load("set")
    assert load("set", task="classify").classes == sorted(names)


def test_folders_that_could_be_parts_are_not_taken_for_classes():
    for fold in "fold1", "fold2":
        write_noise(f"set/{fold}", range(2))
    with pytest.raises(gn.DataError, match=r"classes, or parts.*--task classify"):
        load("set")


@pytest.mark.parametrize("names", [("train", "test1"), ("Training_Input", "Test_Input"), ("images_001", "images_002")])
def test_folders_that_share_the_pictures_out_are_not_taken_for_classes(names):
    write_noise("set", range(4), names)
    with pytest.raises(gn.DataError, match=r"classes, or parts.*--task classify"):
        load("set")


def test_classes_may_begin_the_files_names():
    for name in "cat.0", "cat.1", "hot_dog_7", "hot_dog (2)":
        save(f"set/{name}.png", LEVELS)
    with pytest.raises(gn.DataError, match=r"begin with 'cat', 'hot_dog'.*--task classify"):
        load("set")
    data = load("set/", task="classify")
    assert (data.classes, data.y.tolist()) == (["cat", "hot_dog"], [0, 0, 1, 1])


def test_readers_keep_within_the_cgroups_limits(tmp_path, monkeypatch):
    group = "sys/fs/cgroup/job"
    limits = {"cpu.max": "100000 100000", "memory.max": 20 << 20, "memory.current": 0, "memory.stat": ""}
    for name, text in {"proc/self/cgroup": "0::/job", **{f"{group}/{x}": y for x, y in limits.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    monkeypatch.setattr(quota, "ROOT", tmp_path)
    monkeypatch.setattr(image_files, "_Worker", lambda *_: pytest.fail("One core needs no worker."))
    write_noise("photos", range(40))
    assert len(load("photos")) == 40
    small, large = (storage.collect([bytes(1 << 20)] * count, np.uint8) for count in (5, 6))
    assert not isinstance(small, np.memmap) and isinstance(large, np.memmap)
    np.savez_compressed("a.npz", x=np.zeros((21, 1024, 1024), np.uint8), y=np.arange(21) % 2)
    with pytest.raises(gn.DataError, match="memory left to this process, 20,971,520 bytes"):
        load("a.npz")


@pytest.mark.parametrize("unreadable", [(3, 130), (0, 209), (199, 200)], ids=str)
def test_workers_fill_a_large_sets_file_and_unreadable_pictures_leave_no_gap(unreadable, monkeypatch):
    write_noise("photos", range(210), "a")
    monkeypatch.setattr(storage, "PIECE_BYTES", 20 * 64)
    for number in unreadable:
        Path(f"photos/a/{number:04}.png").write_text("not a picture")
    monkeypatch.setattr(image_files, "usable_cores", lambda: 2)
    monkeypatch.setattr(image_files, "most_in_memory", lambda: 0)
    with pytest.warns(UserWarning, match="Skipped 2"):
        data = load("photos")
    kept = [number for number in range(210) if number not in unreadable]
    expected = [np.random.default_rng(number).integers(0, 256, (1, 8, 8), np.uint8) for number in kept]
    assert np.array_equal(data.x, expected) and not data.x.flags.owndata


@pytest.mark.parametrize("options", [{}, {"byteorder": ">"}, {"byteorder": ">", "compression": "zlib"}], ids=str)
@pytest.mark.parametrize("values", [LEVELS / 7, (LEVELS % 256 - 128.0).astype(np.int8)], ids=["float64", "int8"])
def test_doubles_and_signed_bytes_keep_their_values(values, options):
    tifffile.imwrite("photos/a/a.tif", values, **options)
    assert_array_equal(load("photos").x[0, 0], values.astype(np.float32), strict=True)


@pytest.mark.parametrize("options", [{"imagej": True, "truncate": True}, {"truncate": True}, {"volumetric": True}])
def test_a_stack_behind_one_header_is_not_cut_to_its_first_page(options):
    tifffile.imwrite("photos/a/a.tif", np.stack([LEVELS] * 5), photometric="minisblack", **options)
    with pytest.raises(gn.DataError, match=r"a\.tif.*5 pages"):
        load("photos")


@pytest.mark.parametrize("trained", [False, True], ids=["sized", "trained on 8 bits"])
def test_faint_pictures_train_a_network_that_has_a_preprocess(trained):
    random = np.random.default_rng(0)
    counts = random.poisson(np.repeat([30, 90], 20)[:, None, None], (40, 4, 4))
    for number, picture in enumerate(counts):
        save(f"photos/{'ab'[number // 20]}/{number:02}.tif", picture.astype(np.uint16))
    net = gn.Network.chain((1, 4, 4), [L.Flatten(), L.Dense(2)], handler=gn.Handler("reference"))
    trainer = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.Adam(0.03))
    net.preprocess = gn.Preprocess(4, mean=0.5, std=0.25) if trained else gn.Preprocess(4)
    if trained:
        trainer.fit((counts[:2, None].astype(np.uint8), [0, 1]), epochs=1, progress=False)
    trainer.fit(data := load("photos"), epochs=20, progress=False)
    assert trainer.evaluate(data)["loss"] < 0.1
    np.save("counts.npy", counts)  # int64, which does not tell its depth
    assert_allclose(net.predict("counts.npy"), net.predict("photos"), atol=1e-5)


def test_faint_pictures_in_plain_arrays_get_their_contrast_too():
    x = np.uint16([20, 40]).repeat(16).reshape(2, 1, 4, 4)
    net = gn.Network.chain((1, 4, 4), [L.Flatten(), L.Dense(2)], handler=gn.Handler("reference"))
    gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.Adam(0.03)).fit((x, [0, 1]), epochs=1, progress=False)
    assert_allclose([net.preprocess.mean, net.preprocess.std], [[30 / 65535], [10 / 65535]])


@pytest.mark.parametrize("cores", [1, 2])
def test_waiting_work_is_done_once_before_any_picture_is_waited_for(cores, monkeypatch):
    write_noise("photos", range(40))
    monkeypatch.setattr(image_files, "usable_cores", lambda: cores)
    events = []
    with meanwhile(lambda: events.append("work")):
        for _ in range(2):
            events.append(len(load("photos")))
    with meanwhile(lambda: events.append("at the end")):
        events.append("no pictures")
    assert events == ["work", 40, 40, "no pictures", "at the end"]


def test_an_error_of_waiting_work_is_not_blamed_on_the_scratch_file(monkeypatch):
    write_noise("photos", range(40))
    monkeypatch.setattr(image_files, "usable_cores", lambda: 2)
    monkeypatch.setattr(image_files, "most_in_memory", lambda: 0)
    with pytest.raises(FileNotFoundError, match="absent"), meanwhile(Path("absent").read_text):
        load("photos")


def test_a_worker_that_cannot_write_names_the_folder(monkeypatch):
    write_noise("photos", range(40))
    monkeypatch.setattr(image_files, "usable_cores", lambda: 2)
    monkeypatch.setattr(image_files, "most_in_memory", lambda: 0)
    with open("photos/a/0000.png", "rb") as read_only, pytest.raises(gn.DataError, match="Set TMPDIR"):
        monkeypatch.setattr(image_files, "scratch_file", lambda: read_only)
        load("photos")
