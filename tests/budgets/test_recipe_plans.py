"""What a recipe may add to a step on a GPU, counted from its plan."""

import numpy as np
import pytest

import gocunets_py as gn
from benchmarks.networks import WORKLOADS
from gocunets_py import augment
from gocunets_py.backends.handler import BACKENDS
from gocunets_py.data.columns import Column
from gocunets_py.trainers.feed.tables import Resident
from tests.budgets.test_gpu_plans import Unbuilt
from tests.support.training import Lion


@pytest.fixture
def h(monkeypatch):
    monkeypatch.setitem(BACKENDS, "unbuilt", lambda options: Unbuilt(options, processors=132))
    return gn.Handler("unbuilt")


def launches(net, x, optimizer, **options):
    trainer, labels = gn.Trainer(net, gn.losses.CrossEntropy(), optimizer, **options), np.zeros(len(x), np.int32)
    table = Resident(net.handler, [Column.of(x), Column(labels, labels.dtype, is_target=True)])
    return len(trainer._steps.traced(table, len(x), training=True).plan.executable.tasks)


def test_groups_a_rule_of_your_own_and_the_average_ride_with_the_update(h):
    net, x = WORKLOADS["resnet20"].build(h), WORKLOADS["resnet20"].data(128)[0]
    lion = Lion(gn.schedules.Cosine(1e-4), groups={"*.weight": {"l2": 5e-4}, "*1.*": {"rate_scale": 0.1}})
    assert launches(net, x, lion, ema=0.999) <= launches(net, x, gn.optimizers.Adam(1e-3)) + 1


def test_photo_augmentation_takes_few_launches(h):
    layers = [gn.layers.Conv(8, 7, stride=2), gn.layers.Reduce("avg", axes=(2, 3), keepdims=False)]
    net, x = gn.Network.chain((3, 224, 224), layers, handler=h), np.zeros((64, 3, 224, 224), np.uint8)
    steps, optimizer = [augment.ResizedCrop(), augment.Flip(), augment.ColorJitter(0.2, 0.2, 0.2)], gn.optimizers.SGD(1)
    assert launches(net, x, optimizer, augment=steps) <= launches(net, x, optimizer) + 5
