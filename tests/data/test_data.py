import gzip
import hashlib
import http.server
import io
import random
import struct
import threading
import tracemalloc
from importlib import resources
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from gocunets_py.data import Dataset, download, fashion, fashion_mnist, inputs, load
from gocunets_py.data.array_files import read_array
from gocunets_py.data.dataset import as_dataset
from gocunets_py.data.loading import open_source
from gocunets_py.data.preprocess import Preprocess
from gocunets_py.data.storage import require_finite
from gocunets_py.errors import ConfigError, DataError

IDX_TYPES = {"uint8": 0x08, "int8": 0x09, "int16": 0x0B, "int32": 0x0C, "float32": 0x0D, "float64": 0x0E}
IMAGES = np.arange(4 * 5 * 6, dtype=np.uint8).reshape(4, 5, 6)
LABELS = np.array([2, 0, 1, 0], np.uint8)
TEST_IMAGES, TEST_LABELS = IMAGES[:2] + 100, np.array([1, 1], np.uint8)


def idx_header(shape, element_type=0x08):
    return struct.pack(f">HBB{len(shape)}I", 0, element_type, len(shape), *shape)


def idx(array):
    return idx_header(array.shape, IDX_TYPES[array.dtype.name]) + array.astype(array.dtype.newbyteorder(">")).tobytes()


def npy(array, version=None):
    stream = io.BytesIO()
    np.lib.format.write_array(stream, array, version)
    return stream.getvalue()


def npy_header(shape):
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": "u1", "fortran_order": False, "shape": shape})
    return stream.getvalue()


def zipped(data):
    return gzip.compress(data, mtime=0)


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def put_part(folder, part="train", images=IMAGES, labels=LABELS, pattern="{part}-{role}-idx{rank}-ubyte"):
    for role, rank, array in (("images", 3, images), ("labels", 1, labels)):
        name = pattern.format(part=part, role=role, rank=rank)
        put(folder / name, zipped(idx(array)) if name.endswith(".gz") else idx(array))


def has_part(path, part):
    return part in open_source(path).parts


def read_inputs(path, shape):
    (lot,) = inputs.read_inputs([path], shape)
    return lot.x


def peak_memory(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


class TestDataset:
    def test_it_holds_its_arrays_unchanged(self):
        data = Dataset(IMAGES, LABELS, ("a", "b", "c"))
        assert data.x is IMAGES and as_dataset(data) is data
        assert (len(data), data.classes) == (4, ["a", "b", "c"])
        np.testing.assert_equal(data[[3, 0]], (IMAGES[[3, 0]], [0, 2]))
        assert repr(data) == "Dataset(x=uint8 (4, 5, 6), y=uint8 (4,), 3 classes)"

    def test_a_pair_becomes_a_data_set(self):
        data = as_dataset(([[1.5], [2.5]], np.ones(2, ml_dtypes.bfloat16)))
        assert repr(data) == "Dataset(x=float64 (2, 1), y=bfloat16 (2,))"

    @pytest.mark.parametrize(
        ("data", "cause"),
        [
            (IMAGES[:2], "pair of arrays, not ndarray"),
            ("ab", "gn.data.load"),
            ((IMAGES, LABELS, LABELS), "tuple of 3 items"),
            ((IMAGES, LABELS[:3]), r"x is \(4, 5, 6\) and y is \(3,\)"),
            ((IMAGES[:0], LABELS[:0]), "no samples"),
            ((IMAGES, 1), "y has no samples"),
            ((IMAGES, list("abcd")), "y must hold real numbers"),
            ((IMAGES * 1j, LABELS), "x must hold real numbers"),
            (([[1], [2, 3]], [0, 1]), "same shape"),
        ],
    )
    def test_other_data_is_refused(self, data, cause):
        with pytest.raises(DataError, match=cause):
            as_dataset(data)

    @pytest.mark.parametrize("classes", [3, "abc"])
    def test_classes_are_a_list(self, classes):
        with pytest.raises(ConfigError, match="list of names"):
            Dataset(IMAGES, LABELS, classes)

    @settings(derandomize=True, deadline=None, database=None)
    @given(st.lists(st.integers(0, 5), min_size=10, max_size=200), st.floats(0.1, 0.9), st.integers(0, 99))
    def test_a_split_is_an_ordered_stratified_partition(self, labels, fraction, seed):
        data = Dataset(np.arange(len(labels)), labels, list("abcdef"))
        rest, held_out = data.split(fraction, seed=seed)
        assert set(rest.y) == set(labels)
        assert sorted([*rest.x, *held_out.x]) == list(data.x)
        for part in (rest, held_out):
            assert list(part.x) == sorted(part.x) and part.classes == data.classes
            assert_array_equal(part.y, data.y[part.x])
        counts, wanted = np.bincount(labels, minlength=6), round(fraction * len(data))
        shares = counts * wanted / len(data)
        assert len(held_out) <= wanted
        if (np.ceil(shares) < counts)[counts > 0].all():  # every class can give its share, and keep a sample
            assert len(held_out) == wanted and np.abs(np.bincount(held_out.y, minlength=6) - shares).max() < 1

    @pytest.mark.parametrize("y", [np.arange(100) % 2, np.ones((100, 3))])
    def test_the_seed_decides_a_split(self, y):
        first, again, other = (list(Dataset(np.arange(100), y).split(0.2, seed=seed)[1].x) for seed in (1, 1, 2))
        assert first == again != other

    @pytest.mark.parametrize(
        ("fraction", "seed", "error"),
        [
            (0, 0, ConfigError),
            (10, 0, ConfigError),
            (np.nan, 0, ConfigError),
            (0.5, -1, ConfigError),
            (0.01, 0, DataError),
        ],
    )
    def test_an_impossible_split_is_refused(self, fraction, seed, error):
        with pytest.raises(error):
            Dataset(IMAGES, LABELS).split(fraction, seed=seed)

    @pytest.mark.parametrize("dtype", [np.float16, np.float64, ml_dtypes.bfloat16])
    @pytest.mark.parametrize("value", [np.nan, -np.inf])
    def test_the_first_non_finite_sample_is_named(self, dtype, value):
        array = np.zeros((3000, 1000), dtype)
        require_finite(array, "x")
        array[[2500, 2501], [999, 0]] = value
        with pytest.raises(DataError, match=f"Sample 2500 .* of x holds {value}"):
            require_finite(array, "x")

    def test_checking_for_non_finite_values_takes_little_memory(self):
        array = np.broadcast_to(np.float32(1), (20_000, 1000))
        assert peak_memory(lambda: require_finite(array, "x")) < 4e6


class TestArrayFiles:
    def test_idx_is_big_endian(self, tmp_path):
        path = put(tmp_path / "file", bytes.fromhex("00000b02 00000001 00000002 0102 fffe"))
        assert read_array(path).tolist() == [[258, -2]]

    @pytest.mark.parametrize("dtype", IDX_TYPES)
    @pytest.mark.parametrize("pack", [bytes, zipped])
    @pytest.mark.parametrize(
        "encode",
        [
            idx,
            npy,
            lambda array: npy(np.asfortranarray(array), (2, 0)),
            lambda array: npy(array.astype(array.dtype.newbyteorder(">")), (3, 0)),
        ],
    )
    def test_content_decides_the_format(self, tmp_path, dtype, pack, encode):
        array = (IMAGES.astype(int) - 60).astype(dtype)
        assert_array_equal(read_array(put(tmp_path / "misnamed.gz", pack(encode(array)))), array, strict=True)

    @pytest.mark.parametrize(
        ("data", "cause"),
        [
            (b"", "is empty"),
            (b"<html>", "neither an IDX nor an npy"),
            (idx(IMAGES)[:9], "truncated inside its header"),
            (idx(IMAGES)[:-1], "120 bytes, but only 119 follow"),
            (idx(IMAGES) + b"\0", "but more follow"),
            (zipped(idx(IMAGES))[:-8] + bytes(8), "gzip data is truncated or corrupt"),
            (idx_header((0, 2**32 - 1)), "no samples"),
            (idx_header((1,) * 9) + b"\0", "9 axes"),
            (idx_header((2**32 - 1,) * 3), "the memory left to this process"),
            (idx_header((10_000, 10_000)), "more than the file can hold"),
            (zipped(idx_header((10_000, 10_000))), "more than the file can hold"),
            (npy_header((2**70, 2)), "the memory left to this process"),
            (npy_header((10_000, 10_000)), "more than the file can hold"),
            (npy_header((-1, -1)) + b"\0", "no samples"),
            (npy(np.array([{}])), "pickled Python objects"),
            (npy(np.array(["text"])), "real numbers"),
        ],
        ids=lambda value: value if isinstance(value, str) else "",
    )
    def test_a_bad_file_is_named_with_its_cause_before_any_allocation(self, tmp_path, data, cause):
        def read():
            with pytest.raises(DataError, match=f"file.bin': .*{cause}"):
                read_array(put(tmp_path / "file.bin", data))

        assert peak_memory(read) < 1e6

    def test_a_whole_file_larger_than_memory_is_refused(self, tmp_path, monkeypatch):
        monkeypatch.setattr("gocunets_py.data.array_files.available_memory", lambda: 100)
        with pytest.raises(DataError, match="120 bytes, but the limit is the memory left to this process, 100"):
            read_array(put(tmp_path / "file", idx(IMAGES)))

    @pytest.mark.filterwarnings("ignore")  # NumPy warns about some damaged headers before it refuses them.
    @pytest.mark.parametrize("pack", [bytes, zipped])
    @pytest.mark.parametrize("encode", [idx, npy])
    def test_truncation_is_refused_and_damage_never_crashes(self, tmp_path, encode, pack):
        data, chance, path = pack(encode(IMAGES)), random.Random(0), tmp_path / "file"
        for length in range(len(data)):
            with pytest.raises(DataError):
                read_array(put(path, data[:length]))
        for _ in range(600):
            damaged = bytearray(data)
            for _ in range(chance.randint(1, 3)):
                damaged[chance.randrange(min(len(data), 80))] = chance.choice([chance.randrange(256), *b"\0\1(',-9"])
            try:
                array = read_array(put(path, damaged))
            except DataError:
                continue
            assert array.nbytes == IMAGES.nbytes
            if pack is zipped:  # Only gzip has a checksum.
                assert_array_equal(array, IMAGES)


class TestLoad:
    @pytest.mark.parametrize("test_name", ["t10k", "test"])
    @pytest.mark.parametrize(
        "patterns",
        [
            ["{part}-{role}-idx{rank}-ubyte"],
            ["{part}-{role}.idx{rank}-ubyte"],
            ["{part}-{role}-IDX{rank}-UBYTE.gz"],
            ["emnist-digits-{part}-{role}-idx{rank}-ubyte.gz"],
            ["{part}-{role}-idx{rank}-ubyte/{part}-{role}-idx{rank}-ubyte"],
            ["{part}-{role}-idx{rank}-ubyte/{part}-{role}-idx{rank}-ubyte", "{part}-{role}.idx{rank}-ubyte"],
            ["raw/{part}-{role}-idx{rank}-ubyte", "raw/{part}-{role}-idx{rank}-ubyte.gz"],
        ],
    )
    def test_the_usual_layouts_are_read(self, tmp_path, patterns, test_name):
        folder = tmp_path / ".cache" / "digits"
        for junk in ("._train-images-idx3-ubyte", ".DS_Store", "README.txt", "__MACOSX/train-images-idx3-ubyte"):
            put(folder / junk, b"junk")
        for pattern in patterns:
            put_part(folder, pattern=pattern)
            put_part(folder, test_name, TEST_IMAGES, TEST_LABELS, pattern)
        train, test = load(folder), load(str(folder), part="test")
        assert_array_equal(train.x, IMAGES[:, None], strict=True)
        assert_array_equal(test.x, TEST_IMAGES[:, None], strict=True)
        assert (train.y.tolist(), test.y.tolist()) == ([2, 0, 1, 0], [1, 1])
        assert train.classes == test.classes == [str(label) for label in range(3)]
        assert has_part(folder, "test")

    def test_channels_are_put_first(self, tmp_path):
        colour = np.arange(4 * 3 * 5 * 6, dtype=np.float32).reshape(4, 3, 5, 6)
        for stored, expected in [(colour, colour), (colour.transpose(0, 2, 3, 1), colour), (IMAGES[:, 0],) * 2]:
            put_part(tmp_path, images=stored)
            assert_array_equal(load(tmp_path).x, expected, strict=True)

    @pytest.mark.parametrize(
        ("images", "labels", "cause"),
        [
            (IMAGES, LABELS[:3], "labels-idx1-ubyte' holds 3 labels, but there are 4 samples"),
            (IMAGES, np.int8([0, 2, -1, 0]), "labels-idx1-ubyte' are 3 .* from -1 to 2"),
            (IMAGES, np.int32([0, 2**31 - 1, 0, 0]), "to 2147483647, which could be"),
            (IMAGES, np.float32([0, 1, 1.5, 0]), "label 1.5"),
            (IMAGES, np.float32([0, 1, np.nan, 0]), "Sample 2 .* holds nan"),
            (LABELS, IMAGES % 2, "Is it a file of labels"),
            (LABELS, LABELS, "must hold images"),
            (np.where(IMAGES == 70, np.inf, 0), LABELS, "Sample 2 .*images-idx3-ubyte' holds inf"),
            (np.zeros((4, 3, 8, 3)), LABELS, "is ambiguous"),
            (np.zeros((4, 8, 8, 8)), LABELS, "is ambiguous"),
        ],
    )
    def test_unusable_contents_are_refused(self, tmp_path, images, labels, cause):
        put_part(tmp_path, images=images, labels=labels)
        with pytest.raises(DataError, match=cause):
            load(tmp_path)

    @pytest.mark.parametrize("other", ["letters-t10k", "test"])
    def test_two_data_sets_in_a_folder_are_refused(self, tmp_path, other):
        for part in ("train", "t10k", other):
            put_part(tmp_path, part)
        with pytest.raises(DataError, match=f"more than one data set: .*{other}-"):
            load(tmp_path)

    def test_a_missing_part_and_half_a_part_differ(self, tmp_path):
        put_part(tmp_path)
        assert has_part(tmp_path, "train") and not has_part(tmp_path, "test")
        with pytest.raises(DataError, match="no test part, only train"):
            load(tmp_path, part="test")
        put(tmp_path / "t10k-images-idx3-ubyte", idx(IMAGES))
        assert has_part(tmp_path, "test")
        with pytest.raises(DataError, match="no test labels, such as t10k-labels-idx1-ubyte"):
            load(tmp_path, part="test")
        with pytest.raises(ConfigError, match="'dev'"):
            load(tmp_path, part="dev")

    def test_a_models_classes_replace_the_folders(self, tmp_path):
        put_part(tmp_path)
        assert load(tmp_path, classes=["z", "y", "x"]).classes == ["z", "y", "x"]
        with pytest.raises(DataError, match=r"Sample 0 .* label 2, but there are only 2 classes"):
            load(tmp_path, classes=["z", "y"])

    @pytest.mark.parametrize(
        ("name", "cause"),
        [("a.pkl", "not a data set.*IDX"), ("b", "does not exist.*fashion-mnist"), ("", "no IDX files")],
    )
    def test_other_paths_are_told_what_is_read(self, tmp_path, name, cause):
        put(tmp_path / "a.pkl", b"1,2\n")
        with pytest.raises(DataError, match=cause):
            load(tmp_path / name)


class TestReadInputs:
    @pytest.mark.parametrize("shape", [(1, 5, 6), (3, 5, 6), (3, 3, 5), (1, 1, 1), (2, 7), (1, 7), (7,), (2, 3, 4, 5)])
    @pytest.mark.parametrize("count", [1, 3])
    def test_the_models_shape_settles_the_layout(self, tmp_path, shape, count):
        inputs = np.random.default_rng(0).integers(256, size=(count, *shape), dtype=np.uint8)
        forms = [inputs, np.moveaxis(inputs, 1, -1)] + ([inputs[:, 0]] if shape[0] == 1 else [])
        for form in forms + [form[0] for form in forms if count == 1]:
            assert_array_equal(read_inputs(put(tmp_path / "x.npy", npy(form)), shape), inputs, strict=True)

    def test_a_folder_gives_its_test_part_else_its_training_part(self, tmp_path):
        put_part(tmp_path)
        assert_array_equal(read_inputs(tmp_path, (1, 5, 6)), IMAGES[:, None])
        unlabelled = put(tmp_path / "t10k-images-idx3-ubyte.gz", zipped(idx(TEST_IMAGES)))
        for path in (tmp_path, str(unlabelled)):
            assert_array_equal(read_inputs(path, (1, 5, 6)), TEST_IMAGES[:, None])

    @pytest.mark.parametrize(
        ("array", "shape", "cause"),
        [
            (IMAGES, (1, 6, 5), r"\(4, 5, 6\), but samples of \(1, 6, 5\) are needed"),
            (IMAGES, (3, 5, 6), "are needed"),
            (np.zeros((2, 3, 3, 3)), (3, 3, 3), "is ambiguous"),
            (np.array([[0, 1], [np.nan, 2]]), (2,), "Sample 1 .* holds nan"),
        ],
    )
    def test_inputs_that_do_not_fit_are_refused(self, tmp_path, array, shape, cause):
        with pytest.raises(DataError, match=cause):
            read_inputs(put(tmp_path / "x.npy", npy(array)), shape)

    def test_a_missing_file_is_named(self, tmp_path):
        with pytest.raises(DataError, match=r"x\.npy': No such file"):
            read_inputs(tmp_path / "x.npy", (2,))


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A local server with a tiny Fashion-MNIST, on a machine with an empty cache and no installed copy."""
    arrays = dict(zip(fashion._FILES, (IMAGES, LABELS, TEST_IMAGES, LABELS[:2])))
    state = SimpleNamespace(requests=[], alter=bytes, stall=False, cache=tmp_path / "cache" / "fashion-mnist")
    finished = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path)
            if state.stall:
                finished.wait(10)
                return
            self.send_response(200)
            self.end_headers()
            self.wfile.write(state.alter(zipped(idx(arrays[self.path[1:].removesuffix(".gz")]))))

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        files = {name: (len(idx(array)), hashlib.sha256(idx(array)).hexdigest()) for name, array in arrays.items()}
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(fashion, "_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(fashion, "_FILES", files)
        monkeypatch.setattr(fashion, "_DEBIAN_FOLDER", tmp_path / "debian")
        monkeypatch.setattr(fashion, "cache_folder", lambda: tmp_path / "cache")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        finished.set()
        server.shutdown()


class TestFashionMnist:
    def test_the_sample_is_small_balanced_and_credited(self):
        train, test = fashion_mnist(sample=True)
        assert (train.x.shape, test.x.shape, train.x.dtype) == ((6000, 1, 28, 28), (1000, 1, 28, 28), np.uint8)
        assert (np.bincount(train.y).tolist(), np.bincount(test.y).tolist()) == ([600] * 10, [100] * 10)
        assert [test.classes[label] for label in test.y[:3]] == ["Ankle boot", "Pullover", "Trouser"]
        assert_array_equal(load("fashion-mnist-sample", part="test").x, test.x)
        package = resources.files("gocunets_py.data")
        assert len((package / "fashion_mnist_sample.npz").read_bytes()) <= 3_500_000
        assert "2017 Zalando SE" in (package / "fashion_mnist_sample.txt").read_text()

    def test_the_samples_labels_belong_to_its_images(self):
        train, test = fashion_mnist(sample=True)
        means = np.stack([train.x[train.y == label].mean(axis=0) for label in range(10)])
        nearest = np.stack([np.square(test.x - mean).sum(axis=(1, 2, 3)) for mean in means]).argmin(axis=0)
        assert (nearest == test.y).mean() > 0.6

    def test_it_downloads_once_and_again_only_what_is_damaged(self, mirror, capsys):
        assert has_part("fashion-mnist", "test") and not mirror.requests
        train, test = fashion_mnist()
        assert_array_equal(train.x, IMAGES[:, None])
        assert (len(test), test.classes[9], len(mirror.requests)) == (2, "Ankle boot", 4)
        output = capsys.readouterr()
        assert not output.out and "Downloading train-images" in output.err
        put(mirror.cache / "train-labels-idx1-ubyte", idx(LABELS + 1))
        assert_array_equal(load("fashion-mnist").y, LABELS)
        assert mirror.requests[4:] == ["/train-labels-idx1-ubyte.gz"]

    def test_an_installed_copy_needs_no_download(self, mirror):
        put_part(fashion._DEBIAN_FOLDER, images=IMAGES + 1, pattern="{part}-{role}-idx{rank}-ubyte.gz")
        assert_array_equal(load("fashion-mnist").x, IMAGES[:, None] + 1)
        assert not mirror.requests

    @pytest.mark.parametrize(
        ("alter", "cause"),
        [
            (lambda data: zipped(idx(IMAGES + 1)), "expected SHA-256"),
            (lambda data: data[:-20], "Cannot download"),
            (lambda data: b"<html>Sign in</html>", "Cannot download"),
        ],
    )
    def test_a_bad_download_is_not_kept(self, mirror, alter, cause):
        mirror.alter = alter
        with pytest.raises(DataError, match=cause):
            fashion_mnist()
        assert not mirror.cache.exists()

    def test_a_silent_server_times_out_with_advice(self, mirror, monkeypatch):
        mirror.stall = True
        monkeypatch.setattr(download, "_TIMEOUT_SECONDS", 0.1)
        with pytest.raises(DataError, match=r"timed out.*fashion-mnist-sample.*dataset-fashion-mnist"):
            fashion_mnist()

    def test_an_unwritable_cache_is_named(self, mirror):
        put(mirror.cache, b"a file in the folder's place")
        with pytest.raises(DataError, match=r"Cannot keep a download in .*cache"):
            fashion_mnist()


@pytest.mark.parametrize("name", ["x.npy", "x.csv"])
def test_inputs_that_are_resized_for_prediction_are_not_hashed(name, tmp_path, monkeypatch):
    rows = np.arange(128, dtype=np.uint8).reshape(2, 64)
    np.save(tmp_path / "x.npy", rows.reshape(2, 8, 8))
    np.savetxt(tmp_path / "x.csv", rows, "%d", ",", header=",".join(f"pixel{n}" for n in range(64)), comments="")
    monkeypatch.setattr("gocunets_py.data.samples.picture_marks", lambda _: pytest.fail("Nothing reads the marks."))
    (lot,) = inputs.read_inputs([tmp_path / name], (1, 4, 4), Preprocess(4))
    assert lot.x.shape == (2, 1, 4, 4)
