"""Data sets in npz and npy files, and data too large to hold in memory."""

import errno
import io
import random
import subprocess
import sys
import tempfile
import warnings
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gocunets_py as gn
from gocunets_py.data import Dataset, load, storage
from gocunets_py.data.storage import require_finite

IMAGES = np.arange(4 * 5 * 6, dtype=np.uint8).reshape(4, 5, 6)
LABELS = np.array([2, 0, 1, 0])


@pytest.fixture(params=["savez", "savez_compressed", "save"])
def store(request, tmp_path):
    def write(**arrays):
        if request.param != "save":
            getattr(np, request.param)(tmp_path / "data.npz", **arrays)
            return tmp_path / "data.npz"
        for name, array in arrays.items():
            np.save(tmp_path / f"{name}.npy", array)
        return tmp_path

    return write


def is_mapped(array):
    return isinstance(array, np.memmap) or (isinstance(array.base, np.ndarray) and is_mapped(array.base))


@pytest.mark.parametrize(
    "names", ["x_train y_train x_test y_test", "X Y X_test Y_test", "train_images train_labels test_images test_labels"]
)
def test_the_usual_names_are_read(store, names):
    path = store(**dict(zip(names.split(), [IMAGES, LABELS[:, None], IMAGES[2:], LABELS[2:]])), notes=np.array([{}]))
    train, test = load(path), load(path, part="test")
    assert_array_equal(train.x, IMAGES[:, None], strict=True)
    assert_array_equal(train.y, LABELS, strict=True)
    assert (test.y.tolist(), test.classes) == ([1, 0], ["0", "1", "2"])
    x = gn.Input((1, 5, 6))
    assert_array_equal(gn.Network(x, x, handler=gn.Handler("reference")).predict(path), test.x / np.float32(255))


@pytest.mark.parametrize(
    ("stored", "y", "classes"),
    [
        (LABELS.astype(np.float16), LABELS, "012"),
        (LABELS.astype(np.int8), LABELS, "012"),
        (np.eye(4)[LABELS], LABELS, "0123"),
        (LABELS > 0, [1, 0, 1, 0], "01"),
        (np.array(list("caba")), LABELS, "abc"),
        (np.array(list("caba"), "S"), LABELS, "abc"),
        (IMAGES[..., None] % 2, IMAGES % 2, "01"),
        (LABELS + 0.5, LABELS[:, None] + 0.5, None),
        (LABELS[:, None] * 1.0, LABELS, "012"),
        (IMAGES[:, 0], IMAGES[:, 0], None),
    ],
)
def test_targets_of_each_kind(tmp_path, stored, y, classes):
    np.savez(tmp_path / "a.npz", x=IMAGES, y=stored)
    data = load(tmp_path / "a.npz")
    assert_array_equal(data.y, y)
    assert data.classes == (classes and list(classes)) and (data.y.dtype.kind == "f") == (classes is None)


def test_wide_integers_are_pixels_only_if_they_could_be(store):
    assert_array_equal(load(store(x=IMAGES.astype(int), y=LABELS)).x, IMAGES[:, None], strict=True)
    signed = IMAGES.astype(int) - 1
    assert_array_equal(load(store(x=signed, y=LABELS)).x, signed[:, None].astype(np.float32), strict=True)


def test_a_shape_settles_what_the_file_leaves_open(store):
    assert load(store(x=IMAGES, y=LABELS), shape=(5, 6)).x.shape == (4, 5, 6)
    path = store(x=np.zeros((4, 3, 8, 2)), y=LABELS)
    with pytest.raises(gn.DataError, match=r"ambiguous.*--shape"):
        load(path)
    assert [load(path, shape=shape).x.shape[1] for shape in ((3, 8, 2), (2, 3, 8))] == [3, 2]


def test_a_size_applies_to_stored_images_too(store):
    colour = np.stack([IMAGES, IMAGES + 1, IMAGES + 2], -1)[:, :4]
    data = load(store(x=np.tile(colour, (1, 2, 1, 1)), y=LABELS), preprocess=gn.Preprocess((4, 6), resize="crop"))
    assert_array_equal(data.x, np.moveaxis(colour, -1, 1)[:, :, [2, 3, 0, 1]])
    floats = load(store(x=IMAGES / 2, y=LABELS), preprocess=gn.Preprocess((7, 6))).x
    assert_array_equal(floats[:, 0], np.pad(IMAGES / 2, [(0, 0), (1, 1), (0, 0)]))


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": IMAGES}, "no train labels, such as y or y_train"),
        ({"x": IMAGES, "x_train": IMAGES, "y": LABELS}, "more than one data set"),
        ({"x": IMAGES, "y": LABELS[:3]}, "3 labels, but there are 4 samples"),
        ({"x": IMAGES, "y": [2, -1, 1, 0]}, "--ignore-index=-1"),
        ({"x": IMAGES, "y": LABELS.astype(object)}, "pickled"),
        ({"x": np.where(IMAGES == 70, np.nan, 0), "y": LABELS}, "Sample 2 .* holds nan"),
        ({"x": IMAGES, "y": [[0.5], [np.inf], [0], [0]]}, "Sample 1 .* holds inf"),
    ],
)
def test_unusable_contents_are_refused(store, arrays, cause):
    with pytest.raises(gn.DataError, match=cause):
        load(store(**arrays))


def test_a_test_label_that_training_lacks_is_refused(store):
    with pytest.raises(gn.DataError, match=r"Sample 1 .*y_test.* label 3, but there are only 3 classes"):
        load(store(x=IMAGES, y=LABELS, x_test=IMAGES[:2], y_test=[0, 3]), part="test")


def test_unknown_names_are_listed(tmp_path):
    np.savez(tmp_path / "a.npz", IMAGES, LABELS)
    with pytest.raises(gn.DataError, match=r"must hold x and y.*'arr_0', 'arr_1'"):
        load(tmp_path / "a.npz")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_npz_is_never_misread(tmp_path, save):
    stream, chance, path = io.BytesIO(), random.Random(0), tmp_path / "a.npz"
    save(stream, x=IMAGES, y=LABELS)
    for number in range(400):
        data = bytearray(stream.getvalue())
        for _ in range(chance.randint(1, 3)):
            data[chance.randrange(len(data))] = chance.choice([0, 255, chance.randrange(256)])
        path.write_bytes(data if number % 7 else data[: chance.randrange(len(data))])
        try:
            with warnings.catch_warnings(action="ignore"):
                found = load(path)
        except gn.DataError as error:
            assert "a.npz" in str(error)
        else:
            np.testing.assert_equal(found[:], (IMAGES[:, None], LABELS))


def test_a_header_is_held_against_the_processs_memory_limit(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        with archive.open("y.npy", "w") as member:
            np.save(member, LABELS)
        with archive.open("x.npy", "w") as member:
            np.lib.format.write_array_header_1_0(member, {"descr": "u1", "fortran_order": False, "shape": (4, 2**30)})
    code = "import gocunets_py as gn, resource as r; r.setrlimit(r.RLIMIT_AS, (3 << 30,) * 2); gn.data.load(input())"
    result = subprocess.run([sys.executable, "-c", code], input=str(tmp_path / "a.npz"), capture_output=True, text=True)
    assert "4,294,967,296 bytes, but the limit is the memory left to this process, 3,221,225,472" in result.stderr


class TestLargeData:
    @pytest.fixture(autouse=True)
    def small_limits(self, monkeypatch):
        monkeypatch.setattr(storage, "MAX_IN_MEMORY", 50)
        monkeypatch.setattr(storage, "PIECE_BYTES", 40)

    @pytest.mark.parametrize("stored", [IMAGES, np.asfortranarray(IMAGES), IMAGES.astype(">u2")])
    def test_it_is_mapped_and_stays_so_when_split(self, store, stored):
        data = load(store(x=stored, y=LABELS))
        assert_array_equal(data.x, IMAGES[:, None])
        rest, held_out = data.split(0.5)
        assert is_mapped(data.x) and is_mapped(rest.x)
        for part in (rest, held_out):
            rows = part.x[:, 0, 0, 0] // 30
            np.testing.assert_equal(part[:], (IMAGES[rows, None], LABELS[rows]))

    def test_a_plain_npy_may_be_larger_than_memory(self, tmp_path, monkeypatch):
        np.save(tmp_path / "x.npy", IMAGES)
        np.save(tmp_path / "y.npy", LABELS)
        monkeypatch.setattr("gocunets_py.data.array_files.available_memory", lambda: 100)
        assert_array_equal(load(tmp_path).x[:, 0], IMAGES)

    @pytest.mark.parametrize("mode", ["c", "r+"])
    def test_changes_to_a_users_map_survive(self, tmp_path, mode):
        np.save(tmp_path / "x.npy", np.zeros((4, 30)))
        x = np.load(tmp_path / "x.npy", mmap_mode=mode)
        x += 1
        require_finite(Dataset(x, LABELS).x, "x")
        assert x.min() == 1

    def test_a_full_disk_is_explained(self, tmp_path, monkeypatch):
        def full(**_):
            raise OSError(errno.ENOSPC, "No space left on device")

        np.savez_compressed(tmp_path / "a.npz", x=IMAGES, y=LABELS)
        monkeypatch.setattr(tempfile, "TemporaryFile", full)
        with pytest.raises(gn.DataError, match=r"No space left.*TMPDIR"):
            load(tmp_path / "a.npz")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_resident_memory_stays_flat(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=np.broadcast_to(np.float32(1), (3000, 100, 100)), y=np.arange(3000) % 2)
    code = """
import re, gocunets_py as gn
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
gn.data.storage.MAX_IN_MEMORY, before = 1 << 20, peak()
gn.data.load(input()).split(0.1)
print(peak() - before)
"""
    kibibytes = subprocess.check_output([sys.executable, "-c", code], input=str(tmp_path / "a.npz"), text=True)
    assert int(kibibytes) < 50_000  # the array has 117,000


@pytest.mark.parametrize("dtype", ["uint8", "float32", ">f4"])
@pytest.mark.parametrize("order", "CF")
def test_a_large_plain_npz_needs_no_copy_but_is_still_checked(tmp_path, monkeypatch, dtype, order):
    monkeypatch.setattr("gocunets_py.data.storage.MAX_IN_MEMORY", 1000)
    x, path = (np.arange(6 * 50 * 50).reshape(6, 1, 50, 50) % 251).astype(dtype, order=order), tmp_path / "a.npz"
    np.savez(path, y=np.arange(6) % 2, x=x)
    if dtype == "uint8":
        monkeypatch.delattr("tempfile.TemporaryFile")
    np.testing.assert_array_equal(gn.data.load(path).x, x)
    damaged = bytearray(path.read_bytes())
    damaged[-1000] ^= 1
    path.write_bytes(damaged)
    with pytest.raises(gn.DataError, match="corrupt"):
        gn.data.load(path)
