"""What the benchmark networks' steps may cost on a GPU, counted from their plans. Nothing is compiled or run.

Lower a budget when a change earns it. Raise one only with a timing that shows the step to be no slower.
"""

import numpy as np
import pytest

import gocunets_py as gn
from benchmarks import gans
from benchmarks.networks import WORKLOADS
from gocunets_py.backends.handler import BACKENDS
from gocunets_py.trainers.feed.tables import Resident
from tests.emulator import EmulatedBackend

# Most launches, least launches beside the main stream, and most MiB of arena.
BUDGETS = {
    "fashion-cnn": (24, 1, 21.5),
    "resnet20": (145, 11, 75.6),
    "inception-mini": (103, 16, 82.5),
    "resnet9": (63, 4, 593.4),
    "mobile": (69, 4, 13.3),
    "unet": (88, 6, 59.5),
    "dcgan": (88, 12, 57.3),
    "wgan-gp": (491, 100, 104.4),
}


class Unbuilt(EmulatedBackend):
    def load(self, codes):
        return [None] * len(codes)


def traced(name, h):
    if name in WORKLOADS:
        workload = WORKLOADS[name]
        return workload.trainer(h)._steps.traced(
            Resident(h, workload.data(workload.batch)), workload.batch, training=True
        )
    real = np.zeros((1 if name == "dcgan" else gans.CRITIC_UPDATES, 128, 3, 32, 32), np.float32)
    return gans.ours(name, real, 64, h)[0]._prepare([list(real)], {})[0]


@pytest.mark.parametrize("name", BUDGETS)
def test_a_step_keeps_to_its_budget(name, monkeypatch):
    monkeypatch.setitem(BACKENDS, "unbuilt", lambda options: Unbuilt(options, processors=132))
    executable = traced(name, gn.Handler("unbuilt")).plan.executable
    found = (
        len(executable.tasks),
        sum(task.turn.stream > 0 for task in executable.tasks),
        executable.workspace_bytes / 2**20,
    )
    launches, beside, mebibytes = BUDGETS[name]
    assert found[0] <= launches and found[1] >= beside and found[2] <= mebibytes, found
