"""A tiny stand-in for CIFAR-10's class folders."""

from pathlib import Path

import numpy as np
from PIL import Image


def write_class_folders(root="images"):
    """Class k's images have red 20k; green tells the images apart, and blue marks the top row."""
    for split, count in (("train", 3), ("test", 1)):
        for label in range(10):
            folder = Path(root, split, f"class{label}")
            folder.mkdir(parents=True)
            for index in range(count):
                pixels = np.full((32, 32, 3), (20 * label, 50 * index, 0), dtype=np.uint8)
                pixels[0, :, 2] = 255
                Image.fromarray(pixels).save(folder / f"{index}.png")
    return Path(root)
