"""Distillation on Fashion-MNIST: a small network learns from a larger one's answers on images that have no labels."""

import argparse

import gocunets_py as gn
from gocunets_py import layers as L

TEMPERATURE, LABELLED = 2, 100

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a short run on the sample that ships with the package")
train, test = gn.data.fashion_mnist(sample=parser.parse_args().quick)
cross_entropy = gn.losses.CrossEntropy()


def adam():
    return gn.optimizers.Adam(gn.schedules.OneCycle(1e-2))


def small():
    return gn.Network.chain((1, 28, 28), [L.Flatten(), L.Dense(32), L.ReLU(), L.Dense(10)])


def accuracy(net):
    return (net.predict(test, output="labels") == test.y).mean()


layers = [L.Conv(16, 3, stride=2, bias=False), L.BatchNorm(), L.ReLU(), L.Flatten(), L.Dense(10)]
teacher, student, alone, optimizer = gn.Network.chain((1, 28, 28), layers), small(), small(), adam()
gn.Trainer(teacher, cross_entropy, adam(), batch_size=64).fit(train, epochs=5, progress=False)
gn.Trainer(alone, cross_entropy, adam(), batch_size=20).fit(train[:LABELLED], epochs=40, progress=False)


def step(s, images, _):
    answers = gn.ops.softmax(s(teacher, images, training=False) / TEMPERATURE)
    loss = s(cross_entropy, s(student, images) / TEMPERATURE, answers) * TEMPERATURE**2
    s.update(optimizer, s.grad(loss, student))
    return {"loss": loss}


gn.Trainer.from_step(step, {"student": student}, batch_size=64).fit(train.x, epochs=10)
print(
    f"The student gets {accuracy(student):.1%} right and its teacher {accuracy(teacher):.1%}; "
    f"trained on {LABELLED} labels instead, it gets {accuracy(alone):.1%}."
)
assert accuracy(student) > accuracy(alone)
