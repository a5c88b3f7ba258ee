"""What other programs' ONNX models take and give is read from them, or asked for."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gocunets_py as gn
from tests.support.commands import save, write_noise
from tests.support.onnx import in_onnxruntime, model_of, node, normal, onnx

REFERENCE = ("--backend", "reference")


def imported(model):
    return gn.onnx.load(model, handler=gn.Handler("reference"))


def linear(shape, outputs):
    nodes = [node("Flatten", ["x"], ["flat"]), node("Gemm", ["flat", "w", "b"], ["y"], transB=1)]
    return model_of(nodes, {"x": ["N", *shape]}, {"w": normal(outputs, np.prod(shape)), "b": normal(outputs)})


@pytest.mark.parametrize(("shape", "axes"), [((3, 48, 48), (2, 0, 1)), ((48, 48, 3), (0, 1, 2))], ids=["first", "last"])
def test_pixels_are_refused_until_their_range_is_given(gocunets, shape, axes):
    onnx.save(model := linear(shape, 2), "model.onnx")
    photo = np.random.default_rng(0).integers(0, 256, (48, 48, 3), np.uint8)
    net, path, x = imported(model), save("a.png", photo), photo.transpose(axes)[None]
    for given in x, path:
        with pytest.raises(gn.DataError, match="--range 1 or --range 255"):
            net.predict(given)
    net.preprocess = gn.Preprocess(range=255)
    for given in x, path, x.astype(np.float32):
        assert_allclose(net.predict(given), in_onnxruntime(model, x.astype(np.float32))[0], rtol=1e-3)

    command = ("predict", "model.onnx", path, "--output", "raw", *REFERENCE)
    for flags in (), ("--mean", 0.5), ("--resize", "crop"):
        refused = gocunets(*command, *flags)
        assert refused.status == 2 and "--range" in refused.err
    found = gocunets(*command, "--range", 1, "--mean", "0.1,0.2,0.3", "--std", 0.5).rows[1][1:]
    standard = np.float32((photo / 255 - [0.1, 0.2, 0.3]) / 0.5).transpose(axes)[None]
    assert_allclose(np.float32(found), in_onnxruntime(model, standard)[0][0], rtol=1e-3)


def test_a_softmax_is_known_however_it_is_spelt():
    nodes = [node("Exp", ["x"], ["e"]), node("ReduceSum", ["e", "axes"], ["s"]), node("Div", ["e", "s"], ["y"])]
    net = imported(model_of(nodes, {"x": ["N", 2]}, {"axes": [1]}))
    assert net.predict(np.float32([[0, 4]]), output="probabilities")[0, 1] == pytest.approx(0.982, abs=1e-3)


def test_a_batch_norm_exported_with_a_momentum_of_1_still_learns_its_statistics():
    weights = {name: np.float32([number]) for name, number in zip("wbmv", (1, 0, 0, 1))}
    net = imported(
        model_of([node("BatchNormalization", ["x", *weights], ["y"], momentum=1.0)], {"x": ["N", 1]}, weights)
    )
    data = np.float32([[2], [6]]), np.float32([[-1], [1]])
    trainer = gn.Trainer(net, gn.losses.MSE(), gn.optimizers.SGD(1e-30))
    # The running variance tends to the unbiased 8, which leaves (1 - 2 / sqrt(8)) ** 2.
    assert trainer.fit(data, validation=data, epochs=100, progress=False)["val_loss"][-1] == pytest.approx(
        0.0858, abs=1e-3
    )


def test_a_group_norm_as_pytorch_exports_it_trains_only_its_own_weights():
    nodes = [
        node("Reshape", ["x", "grouped"], ["g"]),
        node("InstanceNormalization", ["g", "ones", "zeros"], ["n"]),
        node("Shape", ["x"], ["shape"]),
        node("Reshape", ["n", "shape"], ["back"]),
        node("Mul", ["back", "weight"], ["scaled"]),
        node("Add", ["scaled", "bias"], ["y"]),
    ]
    constants = {"grouped": [0, 2, -1], "ones": np.ones(2, np.float32), "zeros": np.zeros(2, np.float32)}
    model = model_of(
        nodes, {"x": ["N", 6, 3, 3]}, constants | {"weight": normal(6, 1, 1), "bias": normal(6, 1, 1, seed=1)}
    )
    net, x = imported(model), normal(2, 6, 3, 3)
    assert sum(np.prod(parameter.value.shape) for parameter in net.parameters().values()) == 12
    assert_allclose(net.predict(x), in_onnxruntime(model, x)[0], atol=1e-4)


def test_a_model_of_other_classes_gets_a_new_head(gocunets):
    onnx.save(linear((1, 8, 8), 1000), "model.onnx")
    for model, names in ("model.onnx", "abc"), ("runs/abc-1", "wxyz"):
        write_noise(names, range(12), names)
        trained = gocunets(
            "train", "--data", names, "--model", model, "--range", 1, "--freeze", "--epochs", 1, *REFERENCE
        )
        assert "new head" in trained.err
        assert gocunets("predict", f"runs/{names}-1", names, "--output", "probabilities", *REFERENCE).rows[0][1:] == [
            *names
        ]
