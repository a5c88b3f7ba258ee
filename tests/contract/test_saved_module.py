"""A network that `gn.torch.load` made, as model format 2 stores it. It is `unusual()` of tests/peers, with seed 0."""

import copy
from pathlib import Path

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py.network.model_file import KIND, VERSION
from gocunets_py.support import tensor_file

SAMPLE = Path(__file__).parents[1] / "saved" / "torch-module-2.safetensors"
X = np.sin(np.arange(144, dtype=np.float32)).reshape(2, 2, 6, 6)


def test_it_gives_what_pytorch_gave_under_the_modules_keys(handler):
    net = gn.Network.load(SAMPLE, handler=handler)
    by_pytorch = [[0.945675, -1.005865, -0.245989], [1.002296, -1.042394, -0.247621]]
    np.testing.assert_allclose(net.predict(X), by_pytorch, atol=1e-5)
    state = net.state_dict()
    assert {"a.weight", "b.weight", "gain", "idle.bias", "seen"} <= set(state) and "table" not in state


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        ("__import__", ["os"]),
        ("pow", [10**9, 10**9]),
        ("mul", [[{"input": 0}], 10**12]),
        ("reshape", [{"input": 9}, [1]]),
        ("expand", [{"input": 0}, [10**6, 10**6, 6, 6]]),
        ("first", [{"constant": [[4], "float32", "float32", "00"]}]),
        ("first", [{"unknown": 1}]),
        ("first", ["text"]),
        ("overwritten", [{"input": 0}, {"input": 0}, "pow", [], 0]),
    ],
)
def test_an_operator_that_makes_no_sense_is_refused(op, arguments, tmp_path):
    contents = tensor_file.read(SAMPLE, kind=KIND, newest_version=VERSION)
    description = copy.deepcopy(contents.description)
    description["layers"][0]["config"] |= {"op": op, "arguments": arguments}
    tensor_file.write(tmp_path / "net", kind=KIND, version=VERSION, description=description, tensors=contents.tensors)
    with pytest.raises(gn.Error, match="Cannot read"):
        gn.Network.load(tmp_path / "net", handler=gn.Handler("reference"))
