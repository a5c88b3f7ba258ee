"""`predict(views=)` against views that NumPy makes."""

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L

X = np.random.default_rng(0).integers(256, size=(3, 2, 5, 6), dtype=np.uint8)


def viewed(x, mirrored, down, right):
    x = np.pad(x, [(0, 0), (0, 0), (2, 2), (2, 2)], "reflect")[:, :, 2 - down :, 2 - right :][:, :, :5, :6]
    return np.ascontiguousarray(x[..., ::-1] if mirrored else x)


def classifier(handler, *after):
    net = gn.Network.chain(X.shape[1:], [L.Conv(3, 2), L.ReLU(), L.Flatten(), L.Dense(4), *after], handler=handler)
    net.preprocess = gn.Preprocess(mean=(0.2, 0.6), std=0.1)
    return net


def test_the_mean_of_the_views(handler):
    net, six = classifier(handler), [(mirrored, by, by) for by in (0, -1, 1) for mirrored in (False, True)]
    own = [(True, 2, -1), (False, 0, 0), (False, 0, 0)]
    for views, rows in [(6, six), (own, own)]:
        expected = np.mean([net.predict(viewed(X, *row)) for row in rows], 0)
        np.testing.assert_allclose(net.predict(X, views=views), expected, atol=1e-4)
    assert (net.predict(X, views=own, output="labels") == expected.argmax(1)).all()


@pytest.mark.only("reference")
def test_probabilities_stay_probabilities_and_later_changes_count(handler):
    net = classifier(handler, L.Softmax())
    for _ in range(2):
        expected = (net.predict(X) + net.predict(viewed(X, True, 0, 0))) / 2
        np.testing.assert_allclose(net.predict(X, views=2, output="probabilities", batch_size=2), expected, atol=1e-6)
        net.load_state_dict({key: -x for key, x in net.state_dict().items()})
        net.preprocess = None


@pytest.mark.only("reference", "cpu")
def test_maps_are_moved_back(handler):
    net = gn.Network.chain(X.shape[1:], [L.Conv(3, 1)], handler=handler)  # each cell alone, so no view differs
    np.testing.assert_allclose(net.predict(X, views=18), net.predict(X), atol=1e-6)


@pytest.mark.only("reference", "cpu", "cudnn")
def test_a_lower_precision(handler):
    net = classifier(handler)
    exact, rough = net.predict(X), net.predict(X, precision="bfloat16")
    assert rough.dtype == np.float32 and 0 < np.abs(rough - exact).max() < 0.03 * np.abs(exact).max()


@pytest.mark.only("reference")
def test_a_lower_precision_behind_an_embedding(handler):
    tokens = gn.Input((3,), dtype="int32")
    net, x = gn.Network(tokens, L.Embedding(3, 8)(tokens), handler=handler), np.array([[0, 2, 1]], np.int32)
    np.testing.assert_array_equal(net.predict(x, precision="float16"), net.predict(x).astype(np.float16).astype("f"))


@pytest.mark.only("reference")
def test_bad_views(handler):
    for views in (0, 19, True, "mirror", [], [(True, 1)], [(True, 0.5, 0)], [(True, (1, 1))]):
        with pytest.raises(gn.ConfigError, match="count from 1 to 18"):
            classifier(handler).predict(X, views=views)
    with pytest.raises(gn.ShapeError, match="in space"):
        gn.Network.chain((2,), [L.Dense(2)], handler=handler).predict(np.ones((1, 2)), views=2)
    with pytest.raises(gn.ShapeError, match="views=2"):
        gn.Network.chain(X.shape[1:], [L.MaxPool(2)], handler=handler).predict(X, views=4)
