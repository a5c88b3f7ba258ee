"""Times an epoch of `fit`, with augmentation and metrics, beside its bare steps; and shows that streaming stays flat.

python -m benchmarks.epoch [networks] [--backend cpu] [--samples 51200]
python -m benchmarks.epoch --memory [--backend cpu] [--samples 51200]
"""

import argparse
import multiprocessing
import statistics
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import gocunets_py as gn
from gocunets_py.trainers.feed import streaming
from gocunets_py.trainers.feed.tables import Resident

from .networks import WORKLOADS

ROUNDS = 7


def trainer_for(workload, h, **options):
    optimizer = gn.optimizers.Adam(1e-3)
    return gn.Trainer(workload.build(h), gn.losses.CrossEntropy(), optimizer, batch_size=workload.batch, **options)


class BareSteps(gn.Callback):
    """After each epoch, replays as many steps of a plain trainer, so that a drifting machine slows both alike."""

    def __init__(self, workload, h, data):
        self._h, self._feed, self.seconds = h, Resident(h, data), []
        self._trainer, self._count = trainer_for(workload, h), len(data[0]) // workload.batch
        self._plan = self._trainer._steps.traced(self._feed, workload.batch, training=True).plan

    def on_epoch_end(self, trainer, logs):
        self._feed.start(np.random.default_rng(0).permutation(self._feed.size))
        self._h.synchronize()
        start = time.perf_counter()
        for _ in range(self._count):
            self._plan.run(*self._feed.volumes)
        self._h.synchronize()
        self.seconds.append(time.perf_counter() - start)


def epochs(args):
    print(f"{'network':16}{'steps':>7}{'bare s':>9}{'plain fit':>11}{'augmented':>11}{'and streamed':>14}")
    augment = [gn.augment.Flip(), gn.augment.Crop(4), gn.augment.Cutout(8)]
    rich = {"augment": augment, "metrics": ["accuracy", "top3", "balanced_accuracy"]}
    with gn.Handler(args.backend) as h:
        for name in args.networks:
            workload = WORKLOADS[name]
            steps = args.samples // workload.batch
            data, ratios, share = workload.data(steps * workload.batch), "", streaming.MAX_SHARE
            bare = BareSteps(workload, h, data)
            for options, streamed in [({}, False), (rich, False)] + [(rich, True)] * (not h._backend.is_host):
                streaming.MAX_SHARE, bare.seconds = 0 if streamed else share, []
                trainer = trainer_for(workload, h, **options)
                history = trainer.fit(data, epochs=1 + ROUNDS, callbacks=[bare], progress=False)
                ratio = statistics.median(np.divide(history["seconds"], bare.seconds)[1:])  # the first one plans
                ratios += f"{ratio:{13 if streamed else 10}.3f}x"
            streaming.MAX_SHARE = share
            print(f"{name:16}{steps:7}{statistics.median(bare.seconds):9.3f}{ratios}", flush=True)
        print(h)


def private_mebibytes():
    """Not the pages of a mapped file, which are the system's cache, and which it drops when it needs room."""
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return sum(int(fields[name].split()[0]) for name in ("RssAnon", "RssShmem")) / 1024


def streamed_epoch(backend, folder):
    """The peak of the process's own memory, what the GPU holds, and an epoch's seconds."""
    streaming.MAX_SHARE, seen, on_device, done = 0, [], [0], threading.Event()
    with gn.Handler(backend) as h:

        def watch():
            while not done.wait(0.005):
                seen.append(private_mebibytes())

        class Held(gn.Callback):
            def on_epoch_end(self, trainer, logs):
                on_device.append(0 if h._backend.is_host else h._backend.pool.used_bytes() / 2**20)

        data = [np.load(Path(folder, f"{name}.npy"), mmap_mode="r") for name in "xy"]
        layers = [gn.layers.MaxPool(4), gn.layers.Flatten(), gn.layers.Dense(10)]  # so that the data is the work
        net = gn.Network.chain(data[0].shape[1:], layers, handler=h)
        trainer = gn.Trainer(net, gn.losses.CrossEntropy(), gn.optimizers.SGD(0.01), batch_size=256)
        threading.Thread(target=watch, daemon=True).start()
        history = trainer.fit(data, epochs=1 + ROUNDS, callbacks=[Held()], progress=False)
        done.set()
        return max(seen), max(on_device), statistics.median(history["seconds"][1:])


def memory(args):
    print(f"{'samples':>9}{'file MiB':>10}{'host MiB':>10}{'GPU MiB':>9}{'epoch s':>9}")
    for samples in (args.samples, 10 * args.samples):
        with tempfile.TemporaryDirectory() as folder:
            x = np.lib.format.open_memmap(Path(folder, "x.npy"), "w+", np.uint8, (samples, 3, 32, 32))
            x[:] = np.random.default_rng(0).integers(256, size=x.shape[1:], dtype=np.uint8)
            x.flush()
            np.save(Path(folder, "y.npy"), np.arange(samples) % 10)
            with multiprocessing.get_context("spawn").Pool(1) as process:
                host, device, seconds = process.apply(streamed_epoch, (args.backend, folder))
        print(f"{samples:9}{x.nbytes / 2**20:10.0f}{host:10.0f}{device:9.0f}{seconds:9.3f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=["fashion-cnn", "resnet20"], help=", ".join(WORKLOADS))
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--samples", type=int, default=51200)
    parser.add_argument(
        "--memory", action="store_true", help="stream that many images from a file, then ten times more"
    )
    arguments = parser.parse_args()
    (memory if arguments.memory else epochs)(arguments)
