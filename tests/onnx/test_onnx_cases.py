"""ONNX's own node cases, with inputs other than the first made constants. Each is right, or is refused by name."""

import functools
import warnings

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py.onnx.operators import OPERATORS
from tests.support.onnx import onnx, predicted

CORE = (  # with the Reduce family, these are the operators that the docs count
    *("Conv", "ConvTranspose", "MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool", "BatchNormalization"),
    *("InstanceNormalization", "GroupNormalization", "LRN", "Gemm", "MatMul", "Concat", "Split", "Add", "Sub", "Mul"),
    *("Div", "Sum", "Relu", "LeakyRelu", "PRelu", "Elu", "Gelu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Clip"),
    *("Softmax", "LogSoftmax", "Dropout", "Identity", "Constant", "Flatten", "Reshape", "Transpose", "Squeeze"),
    *("Unsqueeze", "Slice", "Pad", "Resize", "DepthToSpace", "SpaceToDepth", "ArgMax", "ArgMin", "RNN", "GRU", "LSTM"),
)
# Their expected values are draws from NumPy's generator, or there is no input to predict on.
REFUSED = {"test_constant", *(f"test_training_dropout{end}" for end in ("", "_mask", "_default", "_default_mask"))}
REFUSED.add("test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True")  # onnxruntime differs


@functools.cache
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return [case for case in collect_testcases(None) if case.model and len(case.model.graph.node) == 1]


def operator(case):
    return case.model.graph.node[0].op_type


def is_core(case):
    first = (case.model.graph.input or case.model.graph.output)[0]
    listed = operator(case) in CORE or operator(case).startswith("Reduce")
    return listed and first.type.tensor_type.elem_type == onnx.TensorProto.FLOAT


def outcome(case, handler):
    model, (inputs, expected) = onnx.ModelProto(), case.data_sets[0]
    model.CopyFrom(case.model)
    inputs, expected = (
        [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in each]
        for each in (inputs, expected)
    )
    for value, x in zip(model.graph.input[1:], inputs[1:]):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(x), value.name))
    try:
        net = gn.onnx.load(model, handler=handler)
    except gn.DataError as error:
        named = operator(case) in str(error) or any(
            words in str(error) for words in ("the type", "a tensor", "opset 1,")
        )
        return "refused" if named else f"refused, but not by name: {error}"
    for found, wanted in zip(predicted(net, np.asarray(inputs[0])), map(np.asarray, expected), strict=True):
        # Every float is computed in float32, so a narrower result differs by its own rounding.
        rounding = {"float16": 2**-10, "bfloat16": 2**-7}.get(wanted.dtype.name, 0)
        exact = wanted.dtype.kind in "iub"
        if found.shape != wanted.shape or found.dtype != (wanted.dtype if exact else np.float32):
            return f"{found.dtype} {found.shape}, not {wanted.dtype} {wanted.shape}"
        rtol, atol = (0, 0) if exact else (max(case.rtol, rounding), max(case.atol, rounding))
        if not np.allclose(found, wanted if exact else wanted.astype(np.float32), rtol, atol, equal_nan=True):
            return f"wrong by {np.abs(found.astype(float) - wanted.astype(float)).max()}"
    return "right"


def test_the_float32_cases_of_the_core_operators(handler):
    core = [case for case in cases() if is_core(case)]
    # Each case is a kernel to compile, and on a GPU each convolution is a search.
    chosen = core if handler.backend in ("reference", "cpu") else core[::17]
    outcomes = {case.name: outcome(case, handler) for case in chosen}
    others = {name: result for name, result in outcomes.items() if result != "right"}
    print(f"{len(outcomes) - len(others)} of {len(outcomes)} are right")
    assert others == dict.fromkeys(REFUSED & set(outcomes), "refused")
    assert len(chosen) >= (427 if chosen is core else 24)


@pytest.mark.only("reference", "cpu")
def test_no_other_case_of_a_supported_operator_is_wrong(handler):
    others = [case for case in cases() if operator(case) in OPERATORS and not is_core(case)]
    outcomes = {case.name: outcome(case, handler) for case in others}
    assert {name: result for name, result in outcomes.items() if result not in ("right", "refused")} == {}
    assert list(outcomes.values()).count("right") > 250
