"""Put a new head on ImageNet's ResNet-18 for 500 Fashion-MNIST images, beside the same steps from scratch.

It downloads 47 MB of weights once, and needs the hub extra: pip install '.[hub]'
"""

import argparse

import gocunets_py as gn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--weights", default="timm/resnet18.a1_in1k", help="a name on the hub, or a safetensors file")
parser.add_argument("--quick", action="store_true", help="smaller images, and fewer of them to test on")
args = parser.parse_args()

size, tested = (48, 250) if args.quick else (96, 1000)
enlarged = gn.Preprocess(size, interpolation="bicubic")
train = gn.data.load("fashion-mnist-sample", preprocess=enlarged)[:500]
test = gn.data.load("fashion-mnist-sample", part="test", preprocess=enlarged)[:tested]


def fit(net, rate, epochs):
    optimizer = gn.optimizers.Adam(gn.schedules.OneCycle(rate))
    trainer = gn.Trainer(net, gn.losses.CrossEntropy(), optimizer, batch_size=50)
    trainer.fit(train, epochs=epochs)
    return trainer.evaluate(test)["accuracy"]


net = gn.models.resnet18((1, size, size), 10, weights=args.weights)  # other classes, so `fc` starts afresh
net.freeze(keep=["fc"])
tuned = fit(net, 1e-2, 3)
scratch = fit(gn.models.resnet18((1, size, size), 10), 1e-3, 3)

print(f"Test accuracy after 30 steps: {tuned:.1%} with a new head on ImageNet's weights, {scratch:.1%} from scratch.")
assert tuned > scratch
