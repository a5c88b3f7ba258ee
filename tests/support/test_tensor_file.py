import json
import math
import pickle
import random
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from gocunets_py.errors import DataError
from gocunets_py.support import tensor_file

WEIGHTS = {"w": np.arange(1, 7, dtype=np.float32).reshape(2, 3), "b": np.array([7, 8], np.int32)}
DESCRIPTION = {"layers": [{"name": "größe 层", "rate": 0.1}], "ceiling": math.inf, "classes": None}
DTYPES = [bool, "u1", "i2", "u4", "i8", "f2", "f4", ">f4", "f8", ml_dtypes.bfloat16]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def write(path, description=DESCRIPTION, tensors=WEIGHTS, kind="network", version=2):
    tensor_file.write(path, kind=kind, version=version, description=description, tensors=tensors)


def read(path):
    return tensor_file.read(path, kind="network", newest_version=3)


def assert_refused(path, cause):
    with pytest.raises(DataError, match=cause) as caught:
        read(path)
    assert str(path) in str(caught.value)


def nested(depth):
    return '{"a":' + "[" * (depth - 1) + "]" * (depth - 1) + "}"


def record(description):
    return f'{{"kind":"network","version":1,"sha256":"","description":{description}}}'


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_and_memory_order_comes_back_here_and_through_the_plain_library(path, dtype):
    grid = np.arange(6).reshape(2, 3).astype(dtype)
    tensors = {
        "c": grid,
        "fortran": np.asfortranarray(grid),
        "reversed": grid[::-1, ::2],
        "broadcast": np.broadcast_to(grid[1], (4, 3)),
        "rank 0": np.array(1, dtype),
        "empty": grid[:0],
    }
    write(path, tensors=tensors)
    contents = read(path)
    assert (contents.version, contents.description) == (2, DESCRIPTION)
    for loaded in (contents.tensors, safetensors.numpy.load_file(path)):
        assert loaded.keys() == tensors.keys()
        for name, tensor in tensors.items():
            assert (loaded[name].dtype.name, loaded[name].shape) == (tensor.dtype.name, tensor.shape)
            assert loaded[name].tolist() == tensor.tolist()


def test_a_network_without_weights_is_stored(path):
    write(path, {"shape": (1, 2), 3: "key"}, {})
    assert read(path) == tensor_file.Contents(2, {"shape": [1, 2], "3": "key"}, {})


def test_equal_contents_give_equal_files_of_the_ordinary_mode(path):
    other, plain = path.with_name("other"), path.with_name("plain")
    write(path)
    write(other, tensors=dict(reversed(WEIGHTS.items())))
    plain.touch()
    assert path.read_bytes() == other.read_bytes()
    assert path.stat().st_mode == plain.stat().st_mode


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (WEIGHTS["w"].tobytes(), bytes(24)),
        (b"[2,3]", b"[3,2]"),
        (b"I32", b"U32"),
        (b'"w"', b'"v"'),
        (b"0.1", b"0.2"),
        (b'version\\":2', b'version\\":1'),
    ],
)
def test_the_checksum_covers_data_shapes_dtypes_names_description_and_version(path, old, new):
    write(path)
    path.write_bytes(path.read_bytes().replace(old, new))
    assert_refused(path, "do not match their checksum")


def test_every_truncation_is_refused(path):
    write(path)
    data = path.read_bytes()
    for length in range(len(data)):
        path.write_bytes(data[:length])
        assert_refused(path, "it is truncated")


def test_random_damage_is_refused_or_harmless(path):
    write(path)
    data, chance = path.read_bytes(), random.Random(0)
    for _ in range(1500):
        damaged = bytearray(data)
        for _ in range(chance.randint(1, 2)):
            damaged[chance.randrange(len(data))] = chance.choice([chance.randrange(256), *b'019"[{, '])
        path.write_bytes(damaged)
        try:
            contents = read(path)
        except DataError:
            continue
        assert (contents.version, contents.description) == (2, DESCRIPTION)
        np.testing.assert_equal(contents.tensors, WEIGHTS)


def save_like_torch(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({}))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "Is a directory"),
        (lambda path: path.write_bytes(bytes(500)), "starts with zeros"),
        (lambda path: path.write_text("<html>Not found</html>"), "not a safetensors file"),
        (lambda path: path.write_bytes(pickle.dumps(WEIGHTS, 2)), "a pickle"),
        (save_like_torch, "such as PyTorch saves"),
        (lambda path: safetensors.numpy.save_file(WEIGHTS, path), "no description.*load_state_dict"),
        (lambda path: write(path, kind="checkpoint"), "'checkpoint' file, but a 'network' file"),
        (lambda path: write(path, version=4), "version 4.*up to version 3"),
        (lambda path: path.write_bytes((2**24 + 1).to_bytes(8, "little") + b"{}"), "limit is 16 MiB"),
    ],
)
def test_other_files_are_refused_with_their_cause(path, make, cause):
    make(path)
    assert_refused(path, cause)


@pytest.mark.parametrize(
    ("text", "entry", "cause"),
    [
        (record(nested(33)), {}, "more than 32 deep"),
        (record(nested(100_000)), {}, "more than 32 deep"),
        (record("[]"), {}, "no valid 'description'"),
        ("[]", {}, "no valid 'kind'"),
        ("{", {}, "description is corrupt"),
        (record("{}"), {"dtype": "F8_E4M3"}, "F8_E4M3, which is not supported"),
        (record("{}"), {"shape": [0] * 70}, "impossible shape"),
        (record("{}"), {"shape": [0, 2**63]}, "impossible shape"),
    ],
    ids=range(8),
)
def test_forged_headers_are_refused(path, text, entry, cause):
    tensor = {"dtype": "F32", "shape": [0], "data_offsets": [0, 0], **entry}
    header = json.dumps({"__metadata__": {"gocunets_py": text}, "w": tensor}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    assert_refused(path, cause)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (lambda: {"description": json.loads(nested(33))}, "more than 32 deep"),
        (lambda: {"description": {"a": "x" * 2**24}}, "limit is 16 MiB"),
        (lambda: {"description": {"a": '"' * 5_000_000}}, "limit is 16 MiB"),  # Only once it is escaped twice.
        (lambda: {"description": {"a": {1}}}, "cannot be written as JSON"),
        (lambda: {"tensors": {"w": np.array(["text"])}}, "cannot be stored"),
        (lambda: {"tensors": {"__metadata__": np.zeros(1)}}, "for itself"),
    ],
)
def test_what_could_not_be_read_is_not_written(path, arguments, cause):
    deepest = json.loads(nested(32))
    write(path, deepest)
    with pytest.raises(DataError, match=cause):
        write(path, **arguments())
    assert read(path).description == deepest
