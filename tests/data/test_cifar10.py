import hashlib
import pickle
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pytorch_lightning.strategies import SingleDeviceStrategy
from torchvision.datasets import CIFAR10

from lfp_lightning.data import CIFAR10Data
from tests.data.class_folders import write_class_folders
from tests.runs.helpers import quiet_trainer


def test_class_folders_give_channels_first_images_in_the_unit_range_with_their_labels():
    root = write_class_folders()
    (root / "train" / ".DS_Store").touch()
    (root / "train" / "class0" / "._0.png").touch()
    x, y = CIFAR10Data(root).points()
    assert x.shape == (30, 3, 32, 32)
    torch.testing.assert_close(x[:, 0, 5, 7], y * 20 / 255)
    assert (x[:, 2, 0] == 1).all()
    assert (x[:, 2, 1:] == 0).all()


def test_images_are_decoded_once():
    data = CIFAR10Data(write_class_folders(), batch_size=8)
    data.setup("fit")
    shutil.rmtree(data.data_dir)
    data.prepare_data()
    data.setup("test")
    assert [len(y) for _, y in data.train_dataloader()] == [8, 8, 8, 6]


def test_validation_images_are_held_out_of_training():
    data = CIFAR10Data(write_class_folders(), n_train=20, n_val=6, n_test=4)
    train, val, test = (data.points(split)[0] for split in ("train", "val", "test"))
    assert (len(train), len(val), len(test)) == (20, 6, 4)
    assert len(torch.cat([train, val]).unique(dim=0)) == 26


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:60]), r"class3.1\.png cannot be read .* damaged"),
        (lambda file: Image.new("RGB", (64, 32)).save(file), "64 × 32 pixels"),
        (lambda file: shutil.rmtree(file.parent), "the same 10 classes"),
        (lambda file: [image.unlink() for image in file.parent.iterdir()], "class3 holds no images"),
    ],
)
def test_damaged_folders_are_named(damage, message):
    root = write_class_folders()
    damage(root / "train" / "class3" / "1.png")
    with pytest.raises(ValueError, match=message):
        CIFAR10Data(root).points()


@pytest.fixture
def archive(monkeypatch):
    """Makes torchvision's download a copy of a local archive in the real format."""
    folder = Path("source", CIFAR10.base_folder)
    folder.mkdir(parents=True)

    def store(name, content):
        (folder / name).write_bytes(pickle.dumps(content))
        return [name, md5(folder / name)]

    def md5(path):
        return hashlib.md5(path.read_bytes()).hexdigest()

    images = {"data": np.repeat(np.arange(12, dtype=np.uint8), 1024).reshape(4, 3072), "labels": [0, 1, 2, 3]}
    monkeypatch.setattr(CIFAR10, "train_list", [store("data_batch_1", images)])
    monkeypatch.setattr(CIFAR10, "test_list", [store("test_batch", images)])
    monkeypatch.setitem(CIFAR10.meta, "md5", store("batches.meta", {"label_names": list("abcdefghij")})[1])
    path = Path("source.tar.gz").absolute()
    with tarfile.open(path, "w:gz") as file:
        file.add(folder, CIFAR10.base_folder)
    monkeypatch.setattr("torchvision.datasets.utils._urlretrieve", lambda url, target: shutil.copy(path, target))
    monkeypatch.setattr(CIFAR10, "tgz_md5", md5(path))
    monkeypatch.setattr("torchvision.datasets.utils._get_redirect_url", lambda url, max_hops: url)
    return path


def test_torchvisions_download_is_used_when_there_are_no_class_folders(archive):
    x, y = CIFAR10Data("data").points()
    torch.testing.assert_close(x[:, :, 9, 9] * 255, 3.0 * y[:, None] + torch.arange(3))


@pytest.mark.parametrize("failure", [Path.unlink, lambda path: path.write_bytes(b"cut short")])
def test_a_failed_download_says_what_to_do(archive, failure):
    failure(archive)
    with pytest.raises(OSError, match=r"could not be downloaded.*set data_dir"):
        CIFAR10Data("data").prepare_data()


def test_a_missing_copy_is_reported_when_downloading_is_off():
    with pytest.raises(FileNotFoundError, match="download=True"):
        CIFAR10Data("data", download=False).points()


@pytest.mark.parametrize(("device", "prefetches"), [("cpu", False), ("cuda", True)])
def test_the_loader_pins_and_prefetches_only_for_a_gpu(device, prefetches):
    data = CIFAR10Data(write_class_folders())
    data.trainer = quiet_trainer()
    data.trainer._accelerator_connector.strategy = SingleDeviceStrategy(device)
    for loader in (data.train_dataloader(), data.val_dataloader()):
        assert (loader.pin_memory, loader.num_workers > 0, loader.persistent_workers) == (prefetches,) * 3
