"""From a folder of photos to a model file that labels new ones. It draws its own photos: of mixed sizes and formats."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import gocunets_py as gn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="fewer photos")
count = 150 if parser.parse_args().quick else 1000
random = np.random.default_rng(0)


def draw_photos(folder, count):
    """One shape on a noisy ground, in a folder named after it."""
    for name, corners in (("triangle", 3), ("square", 4), ("disc", 32)):
        (folder / name).mkdir(parents=True)
        for number in range(count):
            height, width = random.integers(48, 97, 2)
            photo = Image.fromarray(random.integers(0, 100, (height, width, 3), np.uint8))
            x, y = np.array([width, height]) / 2 + random.uniform(-4, 4, 2)
            circle = (x, y, min(width, height) * random.uniform(0.3, 0.4))
            colour = tuple(random.integers(130, 256, 3).tolist())
            ImageDraw.Draw(photo).regular_polygon(circle, corners, random.uniform(-15, 15), colour)
            photo.save(folder / name / f"{number}.{random.choice(['jpg', 'png'])}")


with tempfile.TemporaryDirectory() as temporary:
    photos, new_photos, model = (Path(temporary, name) for name in ("photos", "new", "shapes.safetensors"))
    draw_photos(photos, count)
    draw_photos(new_photos, 50)

    data = gn.data.load(photos, preprocess=gn.Preprocess(24, mean=0.4, std=0.25))
    train, validation = data.split(0.1)
    net = gn.models.fashion_cnn(train.x.shape[1:], train.classes)
    optimizer = gn.optimizers.Adam(gn.schedules.OneCycle(3e-3))
    gn.Trainer(net, gn.losses.CrossEntropy(), optimizer, batch_size=27).fit(train, epochs=8, validation=validation)
    net.save(model)

    # A colleague needs only the file. It carries the classes, the size, the mean and the deviation.
    net, paths = gn.Network.load(model), sorted(new_photos.glob("*/*"))
    names = [net.classes[label] for label in net.predict(paths, output="labels")]

accuracy = np.mean([name == path.parent.name for name, path in zip(names, paths)])
print(f"{accuracy:.1%} of {len(paths)} new photos are labelled right; one answer for all would get 33.3%.")
assert accuracy > 0.8
