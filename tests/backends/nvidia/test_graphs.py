"""A captured graph does what its launches did, though its small memsets become kernels."""

from ctypes import byref, c_size_t, c_uint, c_void_p

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py.backends.nvidia import graphs, libraries
from gocunets_py.backends.nvidia.graphs import MOST_FILLED_BYTES


@pytest.mark.only("cudnn")
@pytest.mark.parametrize("count", [1, 259, MOST_FILLED_BYTES, MOST_FILLED_BYTES + 1])
def test_memsets_keep_their_bytes_and_their_order(handler, count):
    x = gn.Volume.zeros(handler, (count + 6,), dtype="uint8")
    with handler._turn() as backend:

        def work():
            backend.fill(x.pointer + 1, count + 4, 7)
            backend.wait(1, backend.mark(0))
            backend.fill(x.pointer + 2, count + 2, 200, stream=1)
            backend.wait(0, backend.mark(1))
            backend.fill(x.pointer + 3, count, 9)

        backend.capture(work)()
    np.testing.assert_array_equal(x.to_numpy(), [0, 7, 200, *[9] * count, 200, 7, 0])


@pytest.mark.only("cudnn")
def test_a_memset_of_words_becomes_a_kernel(handler):
    x, word = gn.Volume.zeros(handler, (5,), dtype="int32"), 0x01020304
    with handler._turn() as backend:
        arguments = c_void_p(x.pointer + 4), c_uint(word), c_size_t(3), c_void_p(backend.stream)
        captured = backend._graph(lambda: libraries.driver().cuMemsetD32Async(*arguments))
        graphs.Replay(captured, backend.stream, backend._fill)()
        (node,) = graphs._nodes("cuGraphGetNodes", c_void_p(captured.graph))
        graphs._call("cuGraphNodeGetType", node, byref(kind := c_uint(9)))
    assert kind.value == 0  # CU_GRAPH_NODE_TYPE_KERNEL
    np.testing.assert_array_equal(x.to_numpy(), [0, word, word, word, 0])
