"""The image decoder, and folders of images."""

import io
import os
import random
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, PngImagePlugin

import gocunets_py as gn
from gocunets_py.data import decoder, image_files, load

PICTURE = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
CROP = gn.Preprocess(resize="crop")


def save(path, image=PICTURE, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
    return path


def fill(root, *names):
    """Each image's shade is its place among the names."""
    for shade, name in enumerate(names):
        save(root / name, np.full((2, 2), shade % 256, np.uint8), format="PNG")
    return root


def shades(data):
    return data.x[:, 0, 0, 0].tolist()


def identity(shape, preprocess=None, handler=None):
    x = gn.Input(shape)
    net = gn.Network(x, x, handler=handler or gn.Handler("reference"))
    net.preprocess = preprocess
    return net


def seen(path, shape, preprocess=None):
    """What a network gets from the file, as 8-bit pixels with the channels last."""
    return np.rint(255 * identity(shape, preprocess).predict(path)[0]).transpose(1, 2, 0)


def png_header(width, height):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)) + chunk(b"IDAT")
    )


class TestDecoder:
    @pytest.mark.parametrize("name", ["a.png", "a.BMP", "a.Tiff", "a.ppm", "a.gif", "a.webp"])
    def test_every_lossless_format_gives_its_pixels(self, tmp_path, name):
        assert_array_equal(seen(save(tmp_path / name, lossless=True), (3, 4, 6)), PICTURE)

    def test_content_decides_the_format(self, tmp_path):
        assert_array_equal(seen(save(tmp_path / "a.JPG", format="PNG"), (3, 4, 6)), PICTURE)
        assert_array_equal(seen(save(tmp_path / "b.png", format="TGA"), (3, 4, 6)), PICTURE)
        with pytest.raises(gn.DataError, match="no picture of a format that is read"):
            seen(save(tmp_path / "c.png", format="EPS"), (3, 4, 6))

    @pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp", "a.jpg"])
    @pytest.mark.parametrize("orientation", range(1, 9))
    def test_exif_orientation_is_applied_once(self, tmp_path, name, orientation):
        upright = np.kron(np.uint8([[0, 50, 100], [150, 200, 250]]), np.ones((8, 8), np.uint8))
        # EXIF says which sides of the scene the stored first row and first column lie along.
        turned = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
        stored = (turned + [each.T for each in turned])[orientation - 1]
        exif = Image.Exif()
        exif[0x0112] = orientation
        path = save(
            tmp_path / "c" / name,
            np.ascontiguousarray(stored),
            exif=exif,
            lossless=True,
            **{"quality": 100} if name == "a.jpg" else {},
        )
        assert_allclose(seen(path, (1, 16, 24))[..., 0], upright, atol=1)
        assert load(tmp_path).x.shape[2:] == (16, 24)

    @pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp", "a.jpg"])
    def test_an_orientation_in_xmp_alone_counts(self, tmp_path, name):
        xmp, chunks = b'<rdf:Description tiff:Orientation="6"/>', PngImagePlugin.PngInfo()
        chunks.add_itxt("XML:com.adobe.xmp", xmp.decode())
        save(tmp_path / "c" / name, np.full((8, 24), 200, np.uint8), xmp=xmp, pnginfo=chunks, tiffinfo={700: xmp})
        assert (x := load(tmp_path).x).shape[2:] == (24, 8) and x.min() > 190

    def test_an_orientation_after_the_pixels_keeps_the_proportions(self, tmp_path):
        exif = Image.Exif()
        exif[0x0112] = 6
        body, path = b"eXIf" + exif.tobytes()[6:], save(tmp_path / "a.png", np.full((8, 24), 200, np.uint8))
        chunk, data = struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body)), path.read_bytes()
        path.write_bytes(data[:-12] + chunk + data[-12:])  # before IEND
        assert_array_equal(seen(path, (1, 24, 24))[..., 0], [[0] * 8 + [200] * 8 + [0] * 8] * 24)

    def test_broken_exif_is_no_orientation(self, tmp_path):
        assert_array_equal(seen(save(tmp_path / "a.png", exif=b"Exif\0\0nonsense"), (3, 4, 6)), PICTURE)

    @pytest.mark.parametrize(
        ("name", "dtype"), [("a.png", "<u2"), ("a.tif", "<u2"), ("a.tif", ">u2"), ("a.pgm", "<u2")]
    )
    def test_16_bits_are_scaled_and_not_clipped(self, tmp_path, name, dtype):
        path = save(tmp_path / "c" / name, np.array([[0, 257, 32896, 65535]], dtype))
        assert load(tmp_path).x.ravel().tolist() == [0, 257, 32896, 65535]
        assert seen(path, (3, 1, 4))[0].tolist() == [[shade] * 3 for shade in (0, 1, 128, 255)]

    def test_floats_must_be_finite(self, tmp_path):
        assert seen(save(tmp_path / "a.tif", np.float32([[0, 0.2, 1]])), (1, 1, 3)).ravel().tolist() == [0, 51, 255]
        with pytest.raises(gn.DataError, match="NaN"):
            seen(save(tmp_path / "a.tif", np.float32([[0, np.nan]])), (1, 1, 2))

    def test_transparency_shows_white(self, tmp_path):
        palette = Image.fromarray(np.uint8([[0, 1]]))
        palette.putpalette([9, 9, 9, 200, 0, 0])
        for image, options, second in [
            (np.uint8([[[9, 9, 9, 0], [255, 0, 0, 51]]]), {}, [255, 204, 204]),
            (np.uint8([[[9, 0], [0, 51]]]), {}, [204] * 3),
            (palette, {"transparency": 0}, [200, 0, 0]),
            (np.uint8([[[1, 2, 3], [4, 5, 6]]]), {"transparency": (1, 2, 3)}, [4, 5, 6]),
            (np.uint8([[7, 8]]), {"transparency": 7}, [8] * 3),
            (np.uint16([[7, 514]]), {"transparency": 7}, [2] * 3),
        ]:
            assert seen(save(tmp_path / "a.png", image, **options), (3, 1, 2))[0].tolist() == [[255] * 3, second]

    @pytest.mark.parametrize("name", ["a.jpg", "a.tif"])
    def test_cmyk(self, tmp_path, name):
        path = save(tmp_path / name, Image.new("CMYK", (8, 8), (0, 255, 255, 0)))
        assert_allclose(seen(path, (3, 8, 8))[0, 0], [255, 0, 0], atol=2)

    def test_one_bit_and_colour_become_grey(self, tmp_path):
        assert seen(save(tmp_path / "a.pbm", np.array([[True, False]])), (1, 1, 2)).ravel().tolist() == [255, 0]
        primaries = save(tmp_path / "a.png", np.eye(3, dtype=np.uint8)[None] * 255)
        assert seen(primaries, (1, 1, 3)).ravel().tolist() == [76, 150, 29]

    def test_a_crop_keeps_the_middle(self, tmp_path):
        wide = np.arange(4 * 8, dtype=np.uint8).reshape(4, 8)
        assert_array_equal(seen(save(tmp_path / "a.png", wide), (1, 4, 4), CROP)[..., 0], wide[:, 2:6])
        assert_array_equal(seen(tmp_path / "a.png", (1, 2, 8), CROP)[..., 0], wide[1:3])
        assert_array_equal(seen(tmp_path / "a.png", (1, 2, 2), gn.Preprocess(crop=0.5))[..., 0], wide[1:3, 3:5])

    @pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
    def test_resizing_is_a_resize_and_then_a_crop(self, tmp_path, interpolation):
        image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (75, 100, 3), np.uint8))
        expected = np.asarray(image.resize((46, 35), Image.Resampling[interpolation.upper()]))[2:34, 7:39]
        found = seen(
            save(tmp_path / "a.png", image), (3, 32, 32), gn.Preprocess(32, crop=0.9, interpolation=interpolation)
        )
        assert_allclose(found, expected, atol=1)

    def test_a_large_jpeg_decoded_small_looks_the_same(self, tmp_path):
        path = save(tmp_path / "a.jpg", Image.fromarray(PICTURE).resize((1203, 802), Image.Resampling.BICUBIC))
        with Image.open(path) as image:
            expected = np.asarray(image.resize((48, 32), Image.Resampling.BILINEAR))[:, 8:40]
        assert np.abs(seen(path, (3, 32, 32), CROP) - expected).mean() < 1.5

    @pytest.mark.parametrize("side", [10_001, 60_000])
    def test_a_huge_image_is_refused_by_its_header(self, tmp_path, side):
        (tmp_path / "a.png").write_bytes(png_header(side, side))
        with pytest.raises(gn.DataError, match=r"a\.png.*limit of 100 megapixels"):
            seen(tmp_path / "a.png", (1, 2, 2))

    @pytest.mark.parametrize("kind", sorted({*decoder.FORMATS} - {"PSD", "ICO"}))
    def test_a_damaged_image_is_read_or_reported(self, tmp_path, kind):
        stream, chance, paths = io.BytesIO(), random.Random(0), []
        Image.fromarray(PICTURE).save(stream, kind)
        for number in range(60):
            data = bytearray(stream.getvalue())
            data[chance.randrange(len(data))] = chance.randrange(256)
            paths.append(str(tmp_path / f"{number}.png"))
            (tmp_path / f"{number}.png").write_bytes(data if number % 4 else data[: len(data) // 2])
        pixels, faults, *_ = decoder.decode_all(paths, decoder.Target(3, 2, 2, 1.0, "bilinear"))
        assert len(pixels) == 12 * faults.count(None) and all(faults[::4])

    def test_pillow_is_imported_on_first_use(self):
        code = "import sys, gocunets_py; assert not {'PIL', 'tqdm'} & set(sys.modules)"
        subprocess.run([sys.executable, "-c", code], check=True)


class TestClassFolders:
    @pytest.mark.parametrize("root", ["photos", ".cache/photos"])
    def test_hidden_entries_are_ignored_but_not_a_hidden_parent(self, tmp_path, root):
        names = "cat/a.png", "dog/b.png", "cat/._a.png", ".DS_Store", ".ipynb_checkpoints/c.png", "__MACOSX/cat/a.png"
        data = load(fill(tmp_path / root, *names, "dog/Thumbs.db", "dog/.old/b.png", "README.txt"))
        assert (data.classes, data.y.tolist(), shades(data)) == (["cat", "dog"], [0, 1], [0, 1])

    def test_order_is_by_class_and_name_and_inner_folders_count(self, tmp_path):
        fill(tmp_path, "b/z.PNG", "b/inner/a.png", "a/2.png", "a/1.JPEG")
        (tmp_path / "b" / "loop").symlink_to(tmp_path / "b")
        os.mkfifo(tmp_path / "a" / "pipe.png")
        assert shades(load(tmp_path)) == [3, 2, 0, 1]

    def test_parts_share_the_training_classes_channels_and_size(self, tmp_path):
        fill(tmp_path, "Valid/dog/a.png", "test/cat/a.png", "notes/a.png")
        for name in ("cat", "dog"):
            save(tmp_path / "Train" / name / "a.png")
        with pytest.warns(UserWarning, match="Left out .*notes"):
            train, validation, test = (load(tmp_path, part=part) for part in ("train", "val", "test"))
        assert train.classes == validation.classes == test.classes == ["cat", "dog"]
        assert (validation.y.tolist(), test.y.tolist()) == ([1], [0])
        assert validation.x.shape == (1, 3, 4, 6) and train.preprocess == gn.Preprocess((4, 6))
        assert load(tmp_path / "test", classes=["dog", "bird", "cat"]).y.tolist() == [2]

    def test_an_unknown_validation_class_is_named(self, tmp_path):
        fill(tmp_path, "train/cat/a.png", "train/dog/a.png", "val/cat/a.png", "val/fox/a.png")
        with pytest.raises(gn.DataError, match=r"'fox/a.png' of '.*val' has the class 'fox'.*'cat', 'dog'"):
            load(tmp_path, part="val")

    def test_accents_match_however_they_are_spelt(self, tmp_path):
        fill(tmp_path, "train/cafe\u0301/a.png", "val/caf\u00e9/a.png")
        assert load(tmp_path, part="val").classes == ["caf\u00e9"]

    def test_a_class_may_be_called_train(self, tmp_path):
        assert load(fill(tmp_path, "bus/a.png", "train/a.png", "train/steam/a.png")).classes == ["bus", "train"]

    def test_an_added_level_and_an_unlabelled_test_folder_are_passed_over(self, tmp_path):
        fill(tmp_path, "pets/train/cat/a.png", "pets/val/cat/a.png", "pets/test/a.png")
        with pytest.warns(UserWarning, match="no test part, so its val part"):
            assert shades(load(tmp_path, part="test")) == [1]

    def test_what_is_left_out_is_mentioned(self, tmp_path):
        fill(tmp_path, "cat/a.png", "stray.png")
        (tmp_path / "dog").mkdir()
        (tmp_path / "dog/notes.txt").write_text("To be taken in May.")
        with (
            pytest.warns(UserWarning, match="stray.png"),
            pytest.warns(UserWarning, match="no images: 'dog'"),
            pytest.warns(UserWarning, match=r"1 file\(s\) that are not pictures: .*notes"),
        ):
            assert load(tmp_path).classes == ["cat"]

    @pytest.mark.parametrize(
        ("names", "cause"),
        [
            (["a.png"], "one folder for each class"),
            (["train/a.png", "test/a.png"], "images with no class"),
            (["val/a/a.png", "valid/a/a.png"], "could be the val part"),
            (["test/a/a.png"], "no train part"),
        ],
    )
    def test_a_wrong_layout_is_explained(self, tmp_path, names, cause):
        with pytest.raises(gn.DataError, match=cause):
            load(fill(tmp_path, *names))

    @pytest.mark.parametrize(
        ("sizes", "options", "shape"),
        [
            ([(100, 90)] * 2, {}, (1, 100, 90)),
            ([(300, 400)] * 2, {}, (1, 64, 64)),
            ([(20, 30), (40, 24), (90, 90)], {}, (1, 24, 24)),
            ([(20, 30), (9, 9)], {"preprocess": gn.Preprocess((8, 10), mean=(0, 0, 0))}, (3, 8, 10)),
            ([(20, 30), (9, 9)], {"shape": (3, 5, 7)}, (3, 5, 7)),
        ],
    )
    def test_the_size_and_channels(self, tmp_path, sizes, options, shape):
        for number, size in enumerate(sizes):
            save(tmp_path / "a" / f"{number}.png", np.full(size, 77, np.uint8))
        x = load(tmp_path, **options).x
        assert (x.shape, x.dtype) == ((len(sizes), *shape), np.uint8) and {77} == {*x.ravel().tolist()} - {0}


class TestManyImages:
    @pytest.fixture
    def folder(self, tmp_path, monkeypatch):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2}, raising=False)
        return fill(tmp_path, *(f"{'ab'[number // 100]}/{number:03}\udcff.png" for number in range(200)))

    def test_workers_keep_the_order_and_skip_up_to_one_in_a_hundred(self, folder):
        (folder / "a/007\udcff.png").write_bytes(b"")
        (folder / "b/150\udcff.png").unlink()
        (folder / "b/150\udcff.png").symlink_to("nowhere")
        with pytest.warns(UserWarning, match=r"Skipped 2 .*\n.*007.*no picture.*\n.*150.*No such file"):
            data = load(folder)
        assert shades(data) == [number for number in range(200) if number not in (7, 150)]
        assert data.y.tolist() == [0] * 99 + [1] * 99
        with pytest.raises(gn.DataError, match="007"):
            identity((1, 2, 2)).predict(folder)
        (folder / "b/photo.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
        with pytest.raises(gn.DataError, match=r"More than 1%.*201.*\n.*007.*\n.*150.*\n.*photo.HEIC"):
            load(folder)

    def test_a_worker_that_dies_is_reported(self, folder, monkeypatch):
        decode = image_files._Worker.decode
        monkeypatch.setattr(
            image_files._Worker, "decode", lambda self, *job: self._process.kill() or decode(self, *job)
        )
        with pytest.raises(gn.DataError, match=r"died with status -9, between '.*000"):
            load(folder)


def test_prediction_sees_what_training_saw(tmp_path, handler):
    generator = np.random.default_rng(0)
    paths = [
        save(tmp_path / f"{'ab'[n // 2]}/{n}.jpg", generator.integers(0, 256, (40 + n, 70, 3), np.uint8))
        for n in range(4)
    ]
    data = load(tmp_path, preprocess=gn.Preprocess(8, crop=0.8, interpolation="bicubic", mean=0.5, std=(1, 2, 4)))
    identity((3, 8, 8), data.preprocess).save(tmp_path / "model")
    net = gn.Network.load(tmp_path / "model", handler=handler)
    expected = (data.x / 255 - 0.5) / np.reshape([1, 2, 4], (3, 1, 1))
    for given in (data, tmp_path, paths, [str(tmp_path / "a"), *paths[2:]]):
        assert_allclose(net.predict(given), expected, atol=1e-6)
    assert_allclose(net.predict(paths[::-1]), expected[::-1], atol=1e-6)


@pytest.mark.parametrize(
    "train, test",
    [("training_set", "test_set"), ("seg_train/seg_train", "seg_test/seg_test"), ("train/train", "Testing")],
)
def test_parts_are_not_taken_for_classes_however_an_archive_names_them(tmp_path, train, test):
    for name in (f"{train}/cat", f"{train}/dog", f"{test}/dog", "extra/cat"):
        (tmp_path / name).mkdir(parents=True)
        Image.new("L", (2, 2)).save(tmp_path / name / "a.png")
    with pytest.warns(UserWarning, match="Left out .*extra"):
        parts = [gn.data.load(tmp_path, part=part) for part in ("train", "test")]
    assert [(part.classes, part.y.tolist()) for part in parts] == [(["cat", "dog"], [0, 1]), (["cat", "dog"], [1])]


def test_classes_may_be_named_like_parts(tmp_path):
    for name in ("test tube", "train station"):
        (tmp_path / name).mkdir()
        Image.new("L", (2, 2)).save(tmp_path / name / "a.png")
    assert gn.data.load(tmp_path).classes == ["test tube", "train station"]
