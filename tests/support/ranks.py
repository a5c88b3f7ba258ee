"""What the ranks of test_distributed.py run: `python -m tests.support.ranks BACKEND SCENE...`."""

import os
import re
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import gocunets_py as gn
from gocunets_py import layers as L
from gocunets_py.backends.handler import BACKENDS
from gocunets_py.trainers.distributed import mpi
from gocunets_py.trainers.feed import streaming
from gocunets_py.trainers.run import orders
from tests.emulator import EmulatedBackend
from tests.support.training import adversaries, assert_same, blobs, classifier, line


def images(count, seed=0):
    """Labels 0 to 2, and 9 for samples that count for nothing."""
    random = np.random.default_rng(seed)
    return random.integers(0, 256, (count, 2, 6, 6), np.uint8), random.choice([0, 1, 2, 9], count)


def convolutional(backend, *, norm=False, weights_seed=0, **options):
    """With all that depends on how a batch is shared, except batch norm."""
    layers = [L.Conv(8, 3, bias=not norm), *[L.BatchNorm()] * norm, L.Tanh(), L.Dropout(0.2), L.Flatten(), L.Dense(3)]
    net = gn.Network.chain((2, 6, 6), layers, handler=gn.Handler(backend, seed=weights_seed, deterministic=True))
    loss = gn.losses.CrossEntropy(weight=(1, 3, 0.5), ignore_index=9)
    augment = [gn.augment.Flip(), gn.augment.Crop(1), gn.augment.Noise(0.1)]
    options = {"batch_size": 8, "precision": "float32", "augment": augment, "metrics": ["accuracy", "iou"]} | options
    return gn.Trainer(net, loss, gn.optimizers.SGD(0.05, momentum=0.9, clip_norm=2), **options)


def plain(h, **options):
    return classifier(h, norm=False, **options)


def assert_close(found, expected, tolerance=2e-6):
    assert found.keys() == expected.keys()
    for key in found.keys() - {"seconds"}:
        np.testing.assert_allclose(found[key], expected[key], rtol=tolerance, atol=tolerance, err_msg=key)


def assert_alike_on_all_ranks(state):
    for other in mpi.world().gather("a test", state):
        assert_same(other, state)


class After(gn.Callback):
    def __init__(self, function):
        self.on_epoch_end = function


def at_step(trainer, number, action):
    """Calls `action` just after the given step of each later `fit`."""
    count_step = orders.SharedOrders.count_step

    def counting(self):
        if trainer._run and len(trainer._run._at.history) * len(trainer._run._sizes) + trainer._run._at.batch == number:
            action()
        return count_step(self)

    orders.SharedOrders.count_step = counting


# ---- Scenes that end well


def one_process_is_matched(backend, rank):
    """The last batches have 3 samples and 1, so some ranks are idle. Each rank starts from weights of its own."""
    train, test = images(27), images(17, seed=1)
    alone, shared = convolutional(backend), convolutional(backend, weights_seed=rank, distributed=True)
    histories = [trainer.fit(train, epochs=2, validation=test, progress=False) for trainer in (shared, alone)]
    assert_close(*histories)
    assert histories[0]["train_accuracy"] == histories[1]["train_accuracy"]
    assert_close(shared.net.state_dict(), alone.net.state_dict())
    assert_alike_on_all_ranks(shared.net.state_dict())
    assert_close(shared.evaluate(test), alone.evaluate(test))
    if backend == "emulated":
        assert shared.net.handler._options.device == rank
        np.testing.assert_allclose(shared.net.predict(test[0]), alone.net.predict(test[0]), atol=1e-5)


def a_whole_recipe_is_matched(backend, rank):
    """Only one rank listens to the batches, which must not change what the ranks exchange."""

    class Listener(gn.Callback):
        def on_batch_end(self, trainer, logs):
            assert np.isfinite(float(logs["loss"]))

    (x, labels), found = blobs(21), []
    for distributed in False, True:
        h, features = gn.Handler(backend), L.Dense(5)(inputs := gn.Input((4,)))
        net = gn.Network(inputs, [L.Dense(3)(features), L.Dense(1)(features)], handler=h)
        optimizer = gn.optimizers.SGD(
            gn.schedules.Plateau(0.1, patience=0, threshold=0.9), groups={"*.bias": {"l2": 1}}
        )
        options = {"batch_size": 8, "ema": 0.5, "metrics": [["auc"], ["mae"]], "precision": "float32"}
        trainer = gn.Trainer(net, [gn.losses.Focal(), gn.losses.MSE()], optimizer, distributed=distributed, **options)
        callbacks = [Listener()] * (rank == 0)
        history = trainer.fit(
            (x, [labels, x[:, :1]]), epochs=3, sampling="balanced", callbacks=callbacks, progress=False
        )
        found.append(history | trainer.ema.state_dict())
    assert_close(*found)


def accumulation_and_streaming(backend, rank):
    x, y = blobs(70)
    alone, shared = (plain(gn.Handler(backend), accumulate=2, distributed=each) for each in (False, True))
    expected = alone.fit((x, y), epochs=2, validation=(x, y), progress=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streaming, "WINDOW_BYTES", 700)
        data = (x.astype(">f4") if rank else x, y)  # which only the other ranks must stream
        assert_close(shared.fit(data, epochs=2, validation=data, progress=False), expected)
    assert_close(shared.net.state_dict(), alone.net.state_dict())


def steps_take_each_ranks_own_part(backend, rank):
    """`y = w * x` with targets of 0 has the loss `mean(x * x)` and twice that gradient, at `w = 1`."""
    size, trainer = mpi.world().size, line(gn.Handler(backend), gn.optimizers.SGD(0.01), distributed=True)
    trainer.net.load_state_dict({"dense1.weight": [[1.0 + rank]]})
    x = np.full((rank + 1, 1), rank + 1, np.float32)
    loss = sum(n**3 for n in range(1, size + 1)) / sum(range(1, size + 1))
    assert float(trainer.step(x, 0 * x)) == pytest.approx(loss)
    assert trainer.net["dense1"].weight.grad.to_numpy().item() == pytest.approx(2 * loss)
    assert trainer.net["dense1"].weight.value.to_numpy().item() == pytest.approx(1 - 0.02 * loss)


def running_statistics_agree(backend, rank):
    size, h = mpi.world().size, gn.Handler(backend)
    net = gn.Network.chain((1,), [L.BatchNorm(momentum=0.5)], handler=h)
    trainer = gn.Trainer(net, gn.losses.MSE(), gn.optimizers.SGD(0.1), precision="float32", distributed=True)
    parts = [np.arange(2 + n, dtype=np.float32)[:, None] * (n + 1) for n in range(size)]
    trainer.step(parts[rank], parts[rank])
    variance = np.average([part.var(ddof=1) for part in parts], weights=[len(part) for part in parts])
    assert net["batchnorm1"].running_mean.to_numpy().item() == pytest.approx(np.concatenate(parts).mean() / 2)
    assert net["batchnorm1"].running_var.to_numpy().item() == pytest.approx((1 + variance) / 2)

    trainer = classifier(h, distributed=True)
    history = trainer.fit(blobs(51), epochs=4, validation=blobs(30, seed=1), progress=False)
    assert history["val_accuracy"][-1] == 1
    assert_alike_on_all_ranks(trainer.net.state_dict())


def one_ranks_overflow_skips_the_step_on_all(backend, rank):
    trainer = line(gn.Handler(backend), gn.optimizers.SGD(0.1), distributed=True)
    x = np.full((2, 1), 1e30 if rank == 1 else 1, np.float32)
    for _ in range(24):
        trainer.step(x, 0 * x)
    with pytest.raises(gn.DivergedError):
        trainer.step(x, 0 * x)
    x = np.full((300, 1), 1e30, np.float32)
    trainer = line(trainer.net.handler, gn.optimizers.SGD(0.1), batch_size=6, distributed=True)
    with pytest.raises(gn.DivergedError):
        trainer.fit((x, 0 * x), epochs=1, progress=False)
    assert trainer.net.state_dict()["dense1.weight"] == 1


def a_step_of_ones_own_is_matched(backend, rank):
    """The last batch, of three, leaves all ranks but one idle. Each rank starts from other weights."""

    def trained(seed, **options):
        trainer, networks = adversaries(gn.Handler(backend, seed=seed), **options)
        figures = trainer.fit(blobs(21)[0], epochs=2, validation=blobs(7)[0], progress=False)
        return figures | {(name, key): x for name, net in networks.items() for key, x in net.state_dict().items()}

    assert_close(trained(rank, norm=False, distributed=True), trained(0, norm=False), 2e-5)
    assert_alike_on_all_ranks({key: np.array(x) for key, x in trained(rank, distributed=True).items()})


def counts_past_float32_stay_exact(backend, rank):
    class Many(gn.losses.MSE):
        def _weights(self, y, target):
            return gn.ops.cast(target, "float64")

    trainer = line(gn.Handler(backend), gn.optimizers.SGD(0.1), loss=Many(), distributed=True)
    trainer.step(np.ones((2, 1), np.float32), np.float32([[2**30], [1]]))
    assert trainer._steps.latest[0].tracer.totals.read()["weight"] == mpi.world().size * (2**30 + 1)


def disagreements_are_refused(backend, rank):
    h, (x, y), odd = gn.Handler(backend), blobs(32), rank == 1
    for error, text, options, data, epochs in [
        (gn.ConfigError, r"layers\[2\].rate is 0.1 on rank 0, but 0.2 on rank 1", {"dropout": 0.1 + odd / 10}, x, 1),
        (gn.ConfigError, "seed is 0 on rank 0, but 1 on rank 1", {"seed": int(odd)}, x, 1),
        (gn.ConfigError, "epochs is 1 on rank 0, but 2 on rank 1", {}, x, 1 + odd),
        (gn.DataError, "Rank 1's training data differs", {}, x + np.float32(odd), 1),
        (gn.DataError, "finite" if odd else "Rank 1 failed: .*finite", {}, x * np.float32(np.nan if odd else 1), 1),
    ]:
        with pytest.raises(error, match=text):
            plain(h, distributed=True, **options).fit((data, y), epochs=epochs)
    with pytest.raises(gn.ConfigError, match='backend is "cpu" on rank 0, but "reference" on rank 1'):
        plain(gn.Handler("reference" if odd else "cpu"), distributed=True)
    trainer = plain(h, distributed=True)
    with pytest.raises(gn.ConfigError, match="Rank 0 has come to fit, but rank 1 to evaluate"):
        trainer.evaluate((x, y)) if odd else trainer.fit((x, y), epochs=1)
    with pytest.raises(gn.ConfigError, match="trainable is true on rank 0, but false on rank 1"):
        freeze = After(lambda trainer, _: trainer.net.freeze(keep=["dense2"]))
        trainer.fit((x, y), epochs=2, callbacks=[freeze] * odd, progress=False)


def one_rank_can_stop_or_fail_them_all(backend, rank):
    trainer, data = plain(gn.Handler(backend), distributed=True), blobs(32)
    stop = After(lambda trainer, logs: logs["epoch"] == 2 and trainer.stop())
    assert trainer.fit(data, epochs=9, callbacks=[stop] * (rank == 1), progress=False)["epoch"] == [1, 2]
    with pytest.raises(ZeroDivisionError if rank == 1 else gn.Error, match="division by zero"):
        trainer.fit(data, epochs=2, callbacks=[After(lambda *_: 1 / 0)] * (rank == 1), progress=False)

    def reset(trainer, logs):
        trainer.net["dense2"].bias.value.copy_from(np.full(3, 7.0))

    trainer.fit(data, epochs=1, callbacks=[After(reset)] * (rank == 0), progress=False)
    assert (trainer.net.state_dict()["dense2.bias"] == 7).all()


def rank_0_alone_writes(backend, rank):
    h, (x, y) = gn.Handler(backend), blobs(41)
    data = {"data": (x, y), "validation": (x, np.roll(y, 1)), "epochs": 2}
    shared, alone = plain(h, distributed=True, run_dir=f"run{rank}"), plain(h, run_dir=f"alone{rank}")
    alone.net.load_state_dict(shared.net.state_dict())
    shared.fit(**data)
    assert sorted(path.name for path in Path().glob("run*")) == ["run0"]
    assert_same(gn.Network.load("run0/model.safetensors", handler=h).state_dict(), shared.net.state_dict())
    if rank == 0:
        alone.fit(**data, progress=False)
        found, expected = shared._steps.inspector, alone._steps.inspector
        assert found.confusion == expected.confusion and found.confusion.total() == 41
        assert [each.sample for each in found.worst] == [each.sample for each in expected.worst]
    mpi.world().gather("a test", None)
    with pytest.raises(gn.ConfigError, match="already holds"):
        shared.fit(**data)


def cores_are_divided(backend, rank):
    cores, size = gn.Handler("cpu")._backend._machine.threads, mpi.world().size
    for threads, expected in ((None, max(1, cores // size)), (3, 3)):
        trainer = plain(gn.Handler("cpu", threads=threads), distributed=True)
        assert f" {expected} thread" in repr(trainer.net.handler)


def a_late_rank_is_waited_for(backend, rank):
    trainer = plain(gn.Handler(backend), distributed=True)
    trainer.step(*blobs(4))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mpi, "SECONDS_TO_HEAR_A_FAILURE", 0.1)
        time.sleep(0.3 * (rank == 0))
        trainer.evaluate(blobs(8))
    trainer.step(*blobs(4))
    time.sleep(0.6)  # for the watcher to look


def rank_0_may_work_on_alone(backend, rank):
    """It comes last, and the others exit meanwhile."""
    plain(gn.Handler(backend), distributed=True).step(*blobs(4))
    mpi.SECONDS_TO_HEAR_A_FAILURE = 0.1
    time.sleep(1.2 * (rank == 0))


# ---- A run that is cut short, and goes on


def long_run(h, **options):
    trainer = plain(h, accumulate=2, **options)
    return trainer, lambda **more: trainer.fit(blobs(99), epochs=3, progress=False, **more)


def _cut_short(backend, rank, action):
    trainer, fit = long_run(gn.Handler(backend), distributed=True, run_dir="run")
    at_step(trainer, 10, lambda: rank == 1 and action())
    fit(checkpoint_seconds=0)


def signalled(backend, rank):
    _cut_short(backend, rank, lambda: [os.kill(os.getpid(), signal.SIGTERM) for _ in range(2)])


def killed(backend, rank):
    _cut_short(backend, rank, lambda: os.kill(os.getpid(), signal.SIGKILL))


def resumed(backend, rank):
    trainer, fit = long_run(gn.Handler(backend, seed=5), distributed=True, run_dir="run" if rank == 0 else "absent")
    fit(resume=True)
    assert_alike_on_all_ranks(trainer.net.state_dict())


def listing_shared_memory(backend, rank):
    Path(f"shared{rank}").write_text("\n".join(re.findall(r"/dev/shm/\S+", Path("/proc/self/maps").read_text())))


def raising(backend, rank):
    """The others are inside a step's reduction, where no news can reach them."""
    mpi.SECONDS_TO_HEAR_A_FAILURE, orders.SECONDS_BETWEEN_MEETINGS = 0.5, 1e6
    trainer, fit = long_run(gn.Handler(backend), distributed=True, run_dir="run")
    at_step(trainer, 10, lambda: rank == 1 and {}["the cause"])
    fit()


def raising_between_steps(backend, rank):
    mpi.SECONDS_TO_HEAR_A_FAILURE, trainer = 0.5, plain(gn.Handler(backend), distributed=True)
    for step in range(5):
        trainer.step(*blobs(4))
        assert (rank, step) != (1, 2), "the cause"


def leaving_between_steps(backend, rank):
    mpi.SECONDS_TO_HEAR_A_FAILURE, trainer = 0.1, plain(gn.Handler(backend), distributed=True)
    for _ in range(5 - 2 * rank):
        trainer.step(*blobs(4))
    sys.exit()


def evaluating_between_steps(backend, rank):
    mpi.SECONDS_TO_HEAR_A_FAILURE, trainer = 0.1, plain(gn.Handler(backend), distributed=True)
    for _ in range(5 - 2 * rank):
        trainer.step(*blobs(4))
    trainer.evaluate(blobs(8))


def leaving(backend, rank):
    trainer = plain(gn.Handler(backend), distributed=True)
    if rank == 1:
        sys.exit()
    trainer.fit(blobs(32), epochs=1)


if __name__ == "__main__":
    BACKENDS["emulated"] = EmulatedBackend
    for scene in sys.argv[2:]:
        globals()[scene](sys.argv[1], mpi.world().rank)
        if mpi.world().rank == 0:
            print(scene, flush=True)
