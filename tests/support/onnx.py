"""Small ONNX models, and running one here and in onnxruntime."""

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")
node = onnx.helper.make_node


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def model_of(nodes, inputs, constants=None, *, outputs=("y",), opset=18, dtype=np.float32):
    """`inputs` are shapes by name."""
    kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph = onnx.helper.make_graph(
        nodes,
        "test",
        [onnx.helper.make_tensor_value_info(name, kind, shape) for name, shape in inputs.items()],
        [onnx.helper.make_empty_tensor_value_info(name) for name in outputs],
        [onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in (constants or {}).items()],
    )
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)], ir_version=10)


def in_onnxruntime(model, *arrays):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options)
    return session.run(None, {given.name: x for given, x in zip(session.get_inputs(), arrays, strict=True)})


def predicted(net, *arrays, **options):
    found = net.predict(list(arrays) if len(arrays) > 1 else arrays[0], **options)
    return found if isinstance(found, list) else [found]


def assert_same(found, expected, tolerance=1e-5):
    for a, b in zip(found, expected, strict=True):
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def kinds(net):
    return [type(layer).__name__ for layer in net.layers.values()]
