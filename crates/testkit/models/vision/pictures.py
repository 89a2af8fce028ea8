"""Draws the pictures in `pictures/`. None is symmetric, and each has gradients, hard edges and thin lines."""

import random
from collections.abc import Callable
from pathlib import Path

from PIL import Image, ImageDraw

FOLDER = Path(__file__).parent / "pictures"
SIZES = {"landscape.png": (101, 67), "portrait.png": (45, 83), "square.png": (64, 64), "strip.png": (131, 23)}


def draw(name: str) -> Image.Image:
    rng = random.Random(name)
    width, height = SIZES[name]
    picture = Image.new("RGB", (width, height))
    pen = ImageDraw.Draw(picture)
    order = rng.sample(range(3), 3)
    for y in range(height):
        for x in range(width):
            channels = [255 * x // width, 255 * y // height, 200 if (x // 9 + y // 7) % 2 else 60]
            pen.point((x, y), tuple(channels[index] for index in order))
    shapes: list[Callable[..., None]] = [pen.ellipse, pen.rectangle, pen.line]
    for shape in shapes * 4:
        left, top = rng.randrange(width - 8), rng.randrange(height - 8)
        box = (left, top, left + rng.randint(6, width // 3), top + rng.randint(6, height // 3))
        shape(box, fill=tuple(rng.choice([0, 90, 180, 255]) for _ in range(3)))
    return picture


def write_all() -> None:
    FOLDER.mkdir(exist_ok=True)
    for name in SIZES:
        draw(name).save(FOLDER / name, optimize=True)


def load(name: str) -> Image.Image:
    return Image.open(FOLDER / name).convert("RGB")
