"""The rules of a layer on its own: destinations, views, order of calls, handlers, threads and memory."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L
from gocunets_py.backends.handler import as_handler
from tests.support.layers import LAYOUTS, assert_close, normal, volume

SHAPE = (2, 4, 4, 6)


def conv():
    return L.Conv(4, 3, padding=1)


def ones(h, shape=SHAPE):
    return volume(h, np.ones(shape))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("make", [conv, L.BatchNorm, L.Softmax], ids=["Conv", "BatchNorm", "Softmax"])
def test_strided_and_misaligned_views_everywhere(handler, make, layout):
    random, layer = np.random.default_rng(0), make()
    cells = normal(random, (2, 18, 4, 13))
    x, dy, y, dx = (np.s_[:, start : start + 16 : 4, :, 1::2] for start in range(4))
    wanted = cells.copy()
    wanted[y] += layer.forward(handler, volume(handler, cells[x])).to_numpy()
    wanted[dx] = layer.backward(handler, volume(handler, cells[dy])).to_numpy()
    gradients = [p.grad.to_numpy() for p in layer.parameters().values()]
    block, layer.forward_blend = volume(handler, cells, layout=layout), gn.Blend(1, 1)
    layer.forward(handler, block[x], out=block[y])
    layer.backward(handler, block[dy], out=block[dx])
    assert_close(block, wanted)
    for parameter, gradient in zip(layer.parameters().values(), gradients):
        assert_close(parameter.grad, gradient)


def test_foreign_memory_that_is_transposed_or_repeated(handler):
    owner, target = volume(handler, np.arange(6)), volume(handler, np.zeros(6))

    def over(block, strides):
        return gn.Volume.from_pointer(handler, block.pointer, (2, 3), dtype="float32", strides=strides, owner=block)

    L.Add().forward(handler, [over(owner, (3, 1)), over(owner, (0, 1))], out=over(target, (1, 2)))
    assert target.to_numpy().tolist() == [0, 3, 2, 5, 4, 7]
    for out, message in [
        (over(owner, (1, 2)), "overlaps"),
        (over(target, (0, 1)), "share"),
        (over(target, (1, 1)), "share"),
    ]:
        with pytest.raises(gn.ConfigError, match=message):
            L.ReLU().forward(handler, over(owner, (3, 1)), out=out)


def test_results_are_fresh_and_follow_new_inputs_and_weights(handler):
    layer = L.Conv(4, 3, padding=1, init=0.0).build(handler, SHAPE)
    results = []
    for number in range(8):  # enough for a GPU to start replaying
        layer.bias.value.copy_from(np.full(4, number))
        results.append(layer.forward(handler, ones(handler)))
    assert [set(y.to_numpy().ravel()) for y in results] == [{number} for number in range(8)]
    x, flatten = ones(handler), L.Flatten()
    y = flatten.forward(handler, x)
    for number in range(8):
        x.copy_from(np.full(SHAPE, number))
        assert (y.to_numpy() == max(number - 1, 0) + (number == 0)).all()
        flatten.forward(handler, x, out=y)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "float16"])
def test_blends_by_hand(handler, dtype):
    dense = L.Dense(2, bias=False).build(handler, (1, 1), dtype)
    dense.weight.value.copy_from([[3], [4]])
    x, out, dx = (volume(handler, array, dtype) for array in ([[2]], [[np.nan, np.inf]], [[100]]))
    assert dense.forward(handler, x, out=out).to_numpy().tolist() == [[6, 8]]
    dense.forward_blend, dense.backward_blend, dense.weights_blend = gn.Blend(0.5, 1), gn.Blend(2, -1), gn.Blend(1, 1)
    assert dense.forward(handler, x, out=out).to_numpy().tolist() == [[9, 12]]
    dy = volume(handler, [[1, 10]], dtype)
    assert dense.backward(handler, dy, out=dx).to_numpy().tolist() == [[-14]]  # the forward blend plays no part
    dense.backward(handler, dy, out=dx)
    assert dense.weight.grad.to_numpy().tolist() == [[4], [40]]


def test_backward_does_not_depend_on_what_became_of_the_output(handler):
    x, dy = volume(handler, [[-1, 2]]), volume(handler, [[3, 5]])
    for layer in (L.ReLU(), L.Sigmoid(), L.Softmax(), L.Reduce("max", ()), L.GroupNorm(1)):
        y = layer.forward(handler, x)
        wanted = layer.backward(handler, dy).to_numpy()
        y.copy_from([[9, -9]])
        assert_close(layer.backward(handler, dy), wanted)


@pytest.mark.only("reference")
class TestOrderOfCalls:
    def test_backward_follows_the_latest_forward(self, handler):
        layer = L.ReLU()
        with pytest.raises(gn.ConfigError, match="Call forward before backward"):
            layer.backward(handler, ones(handler))
        for x in ([1, -1], [1, 1, 1], [-1, 1]):
            layer.forward(handler, volume(handler, x))
        assert layer.backward(handler, volume(handler, [2, 3])).to_numpy().tolist() == [0, 3]
        with pytest.raises(gn.ShapeError, match=r"dy of shape \(2,\), but got \(3,\)"):
            layer.backward(handler, ones(handler, (3,)))

    def test_more_shapes_than_plans_are_kept(self, handler):
        layer = L.Reduce("add")
        for n in [*range(1, 40), *range(1, 40)]:
            assert layer.forward(handler, ones(handler, (n,))).to_numpy() == n

    def test_an_overwritten_input_raises_only_if_it_is_needed(self, handler):
        block = ones(handler, (2, 8))
        x, beside, dy = block[:, :4], block[:, 4:], ones(handler, (2, 4))
        writes = [
            lambda: x.copy_from(dy),
            lambda: block[:1, 3:].copy_from(np.ones((1, 5))),
            lambda: L.ReLU().forward(handler, ones(handler, (2, 8)), out=block),
        ]
        for write in writes:
            tanh, bias = L.Tanh(), L.Bias()
            for layer in (tanh, bias):
                layer.forward(handler, x)
            L.ReLU().forward(handler, dy, out=beside)
            tanh.backward(handler, dy)
            write()
            bias.backward(handler, dy)
            with pytest.raises(gn.ConfigError, match="overwritten"):
                tanh.backward(handler, dy)

    def test_a_write_before_the_first_slice_still_counts(self, handler):
        x, layer = ones(handler), L.Tanh()
        y = layer.forward(handler, x)
        x.copy_from(y)
        x[:1]
        with pytest.raises(gn.ConfigError, match="overwritten"):
            layer.backward(handler, y)

    def test_a_frozen_layer_passes_gradients_and_fills_none(self, handler):
        layer, x = L.Dense(1, init=2.0), ones(handler, (1, 1))
        layer.trainable = False
        layer.forward(handler, x)
        assert layer.backward(handler, x).to_numpy() == 2 and layer.weight.grad.to_numpy() == 0
        layer.trainable = True
        layer.forward(handler, x)
        layer.backward(handler, x)
        assert layer.weight.grad.to_numpy() == 1

    def test_a_part_that_finds_indices(self, handler):
        class Peak(L.Layer):
            def apply(self, ctx, x):
                return ctx.apply("max", L.Reduce("max", indices="uint8"), x)

        assert Peak().forward(handler, volume(handler, [1, 5, 2])).to_numpy() == 5


def test_the_seed_gives_the_same_weights_on_every_backend(backend):
    def weights(name, seed):
        with gn.Handler(name, seed=seed) as h:
            return L.Conv(16, 3).build(h, (1, 4, 5, 5)).weight.value.to_numpy()

    first = weights(backend, 1)
    assert (first == weights("reference", 1)).all() and (first != weights("reference", 2)).all()
    assert 0.16 < abs(first).max() <= 1 / 6  # PyTorch's bound, 1 / sqrt(fan in)


def test_use_after_close(backend):
    with gn.Handler(backend) as h:
        layer, x = L.PReLU(), ones(h)
        y = layer.forward(h, x)
    h.close()
    uses = [x.to_numpy, h.synchronize, lambda: x.copy_from(np.ones(SHAPE)), lambda: gn.Volume.zeros(h, (1,))]
    uses += [lambda: layer.forward(h, x), lambda: layer.backward(h, y), lambda: conv().algorithms(h, SHAPE, "forward")]
    for use in uses:
        with pytest.raises(gn.BackendError, match="closed"):
            use()
    assert "closed" in repr(h) and x.shape == SHAPE


def test_mixing_handlers(handler):
    other, layer, x = gn.Handler("reference"), L.PReLU(), ones(handler)
    foreign = ones(other)
    layer.forward(handler, x)
    for call in [
        lambda: layer.forward(handler, foreign),
        lambda: layer.forward(handler, x, out=foreign),
        lambda: layer.forward(other, foreign),
        lambda: layer.backward(handler, foreign),
        lambda: layer.backward(other, foreign),
        lambda: conv().backward_weights(handler, x, foreign),
        lambda: conv().build(handler, SHAPE).backward_bias(other, foreign),
    ]:
        with pytest.raises(gn.ConfigError, match="another handler"):
            call()


@pytest.mark.only("reference")
def test_none_is_one_shared_handler(backend):
    y = L.ReLU().forward(None, gn.Volume.from_numpy(None, [-1.0, 2.0]))
    assert y.to_numpy().tolist() == [0, 2] and y._device is as_handler(None)


def test_running_out_of_memory_leaves_everything_usable(handler, monkeypatch):
    with pytest.raises(gn.OutOfMemoryError, match=r"33,554,432\.0 MiB"):
        handler._allocate(1 << 45)
    x, allocate = volume(handler, normal(np.random.default_rng(0), SHAPE)), handler._backend.allocate

    def step(layer):
        return layer.backward(handler, layer.forward(handler, x)).to_numpy()

    wanted = step(L.Conv(4, 3, padding=1, init=0.5, bias=False))
    for failing in range(100):  # each allocation of a first step fails in turn
        sizes = iter([0] * failing + [1 << 45])
        layer = L.Conv(4, 3, padding=1, init=0.5, bias=False)
        with monkeypatch.context() as patch:
            patch.setattr(handler._backend, "allocate", lambda nbytes, sizes=sizes: allocate(nbytes + next(sizes, 0)))
            try:
                step(layer)
                break
            except gn.OutOfMemoryError:
                pass
        assert_close(step(layer), wanted)
    assert 3 < failing < 99


def test_threads_share_a_handler_and_a_layer(handler):
    shared, block = L.Conv(4, 3, padding=1, init=1.0, bias=False), gn.Volume.zeros(handler, (30, 4))

    def work(number):
        own = L.PReLU(init=number)
        for step in range(30):
            x = volume(handler, np.full(SHAPE, -step))
            assert abs(shared.forward(handler, x).to_numpy()[1, 1, 1, 1] + 36 * step) < 0.01
            assert (own.backward(handler, own.forward(handler, x)).to_numpy() == -step * number**2).all()
            block[step:, number : number + 1].copy_from(np.full((30 - step, 1), step + number))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert_close(block, np.arange(30)[:, None] + np.arange(4))


@pytest.fixture
def no_cycle_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(
    "make", [conv, L.BatchNorm, lambda: L.Dropout(0.5), lambda: L.Reduce("amax", (1, 3), indices="uint8"), L.Softmax]
)
def test_reference_counting_alone_frees_memory(handler, monkeypatch, no_cycle_collector, make):
    def use():
        layer, x = make(), ones(handler)
        layer.backward(handler, layer.forward(handler, x))
        return weakref.ref(layer)

    use()  # the handler's own caches fill
    blocks, allocate = [], handler._backend.allocate

    def watched(nbytes):
        memory = allocate(nbytes)
        blocks.append(weakref.ref(memory))
        return memory

    monkeypatch.setattr(handler._backend, "allocate", watched)
    assert use()() is None
    assert len(blocks) > 2 and not [block for block in blocks if block()]


@pytest.mark.only("cpu", "cudnn")
def test_ten_thousand_layers_and_volumes_leave_memory_flat(handler):
    def churn(count):
        for number in range(count):
            layer, x = conv().build(handler, SHAPE), gn.Volume.zeros(handler, SHAPE)
            if number % 100 == 0:
                layer.backward(handler, layer.forward(handler, x))
        gc.collect()
        return handler._backend.pool.used_bytes() if handler.backend == "cudnn" else 0, sys.getallocatedblocks()

    device_before, host_before = churn(500)
    device_after, host_after = churn(10_000)
    assert device_after == device_before and host_after - host_before < 500


@pytest.mark.parametrize("tf32", [False, True])
def test_float32_products_keep_their_last_bits_unless_tf32_allows_otherwise(backend, tf32):
    cell = 1 + 2.0**-12  # tf32 rounds it to 1, and float32 sums 64 of them exactly
    with gn.Handler(backend, tf32=tf32) as h:
        y = L.Dense(64, bias=False, init="ones").forward(h, gn.Volume.from_numpy(h, np.full((64, 64), cell, "float32")))
        allowed = {64 * cell, 64} if tf32 and backend == "cudnn" else {64 * cell}
        assert set(y.to_numpy().flat) <= allowed
