"""CIFAR-10, collected and labelled by Alex Krizhevsky, Vinod Nair, Geoffrey Hinton and their labellers."""

import tarfile
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from lfp_lightning.core.errors import UsageError
from lfp_lightning.data.base import SupervisedData, require_positive
from lfp_lightning.data.loader import Batch, prefetching_options
from lfp_lightning.data.pictures import decode_picture

_CLASSES = 10
_SIDE = 32
_SUFFIXES = (".jpg", ".jpeg", ".png")
_LAYOUT = "train/CLASS/ and test/CLASS/ folders of images"


class CIFAR10Data(SupervisedData):
    """CIFAR-10 as images of shape (3, 32, 32) in [0, 1], decoded once into memory (0.7 GB for all 60,000).

    Args:
        data_dir: A folder that holds ``train/CLASS/*.jpg`` and ``test/CLASS/*.jpg`` (or PNGs), or else the folder of
            torchvision's copy.
        download: Whether torchvision may download its copy (170 MB) when ``data_dir`` holds neither.
        n_train: Train on a random subset of this size; by default on all that are not held out.
        n_val: Hold out this many training images for validation. With 0, the test images serve for that too.
        n_test: Test on a random subset of this size; by default on all.
        batch_size: Images per update over all ranks together.
        **kwargs: ``repeats`` and ``seed``, as in :class:`SupervisedData`.
    """

    input_shape = (3, _SIDE, _SIDE)
    out_features = _CLASSES
    task = "classification"

    def __init__(
        self,
        data_dir: str | Path = "data",
        *,
        download: bool = True,
        n_train: int | None = None,
        n_val: int = 0,
        n_test: int | None = None,
        batch_size: int | None = 128,
        **kwargs: Any,
    ) -> None:
        super().__init__(batch_size=batch_size, **kwargs)
        require_positive(n_train=n_train, n_val=n_val or None, n_test=n_test)
        self.data_dir = Path(data_dir).expanduser()
        self.download = download
        self.n_train, self.n_val, self.n_test = n_train, n_val, n_test

    def prepare_data(self) -> None:
        if self._splits is None and not self._has_class_folders():
            self._torchvision_copy(train=False)

    def load(self) -> dict[str, Batch]:
        generator = torch.Generator().manual_seed(self.seed)
        x, y = self._read("train", self.n_train and self.n_train + self.n_val, generator)
        if self.n_val >= len(x):
            raise UsageError(f"n_val={self.n_val} leaves none of the {len(x)} training images to train on. Lower it.")
        splits = {"train": (x[self.n_val :], y[self.n_val :]), "test": self._read("test", self.n_test, generator)}
        if self.n_val:
            splits["val"] = (x[: self.n_val], y[: self.n_val])
        return splits

    def loader_options(self) -> dict[str, object]:
        """The options that prefetch and pin batches on CUDA. Elsewhere a worker would only compete with training."""
        on_cuda = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        return prefetching_options() if on_cuda else {}

    def _read(self, split: str, size: int | None, generator: torch.Generator) -> Batch:
        """A random ``size`` of a split's images. Class folders come sorted by class, so even all are shuffled."""

        def choose(available: int) -> Tensor:
            if size is not None and size > available:
                raise UsageError(f"{size} {split} images are asked for, and {self.data_dir} holds only {available}.")
            return torch.randperm(available, generator=generator)[:size]

        if self._has_class_folders():
            files, labels = self._list_images(split)
            rows = choose(len(files))
            progress = tqdm(rows.tolist(), f"Decoding {split} images", leave=False, delay=1, disable=None)
            pixels = np.stack([_decode(files[row]) for row in progress])
        else:
            pixels, labels = self._torchvision_copy(train=split == "train")
            rows = choose(len(labels))
            pixels = pixels[rows.numpy()]
        images = torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous()
        return images.to(torch.get_default_dtype()).div_(255), torch.tensor(labels)[rows]

    def _has_class_folders(self) -> bool:
        return any((self.data_dir / split).is_dir() for split in ("train", "test"))

    def _list_images(self, split: str) -> tuple[list[Path], list[int]]:
        train, test = (_class_names(self.data_dir / name) for name in ("train", "test"))
        if train != test or len(train) != _CLASSES:
            raise UsageError(
                f"{self.data_dir} must hold {_LAYOUT}, with the same {_CLASSES} classes in both. "
                f"train/ has {train or 'none'} and test/ has {test or 'none'}."
            )
        files: list[Path] = []
        labels: list[int] = []
        for label, name in enumerate(train):
            folder = self.data_dir / split / name
            names = sorted(file.name for file in folder.glob("[!.]*") if file.suffix.lower() in _SUFFIXES)
            if not names:
                raise UsageError(f"{folder} holds no images. Unpack the data set again.")
            files += [folder / name for name in names]
            labels += [label] * len(names)
        return files, labels

    def _torchvision_copy(self, train: bool) -> tuple[np.ndarray, list[int]]:
        from torchvision.datasets import CIFAR10

        try:
            copy = CIFAR10(self.data_dir, train=train, download=self.download)
            return copy.data, copy.targets
        except (OSError, RuntimeError, EOFError, HTTPException, tarfile.TarError) as error:
            if not self.download:
                raise FileNotFoundError(
                    f"{self.data_dir} holds no undamaged copy of CIFAR-10. Pass download=True, or set data_dir to a "
                    f"folder with {_LAYOUT}."
                ) from error
            raise OSError(
                f"CIFAR-10 could not be downloaded ({error}). Try again, or put {CIFAR10.url} into {self.data_dir} "
                f"yourself, or set data_dir to a folder with {_LAYOUT}."
            ) from error


def _class_names(folder: Path) -> list[str]:
    return sorted(entry.name for entry in folder.glob("[!.]*") if entry.is_dir())


def _decode(file: Path) -> np.ndarray:
    pixels = np.asarray(decode_picture(file).convert("RGB"))
    if pixels.shape[:2] != (_SIDE, _SIDE):
        height, width = pixels.shape[:2]
        raise UsageError(f"{file} is {width} × {height} pixels, not {_SIDE} × {_SIDE}. Replace or delete it.")
    return pixels
