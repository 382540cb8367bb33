import gzip
import hashlib
import io
import os
import pickle
import struct
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from servers import serving

from psgd_bench.suites.data import characters, downloads, labelled
from psgd_bench.suites.data.labelled import load_labelled
from psgd_bench.suites.problem import epoch_indices
from psgd_bench.suites.problems.classification import crop_and_flip
from psgd_bench.suites.problems.gpt import GPT, gpt
from psgd_bench.suites.problems.resnet import resnet


@pytest.fixture(autouse=True)
def own_data_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PSGD_BENCH_DATA", str(tmp_path / "data"))
    yield
    labelled._load.cache_clear()
    characters._load.cache_clear()


def md5(content):
    return hashlib.md5(content).hexdigest()


@pytest.mark.parametrize("name", ["digits", "breast_cancer"])
def test_splits_partition_scikit_learns_data(name):
    from sklearn import datasets

    data, (x, y) = load_labelled(name), getattr(datasets, f"load_{name}")(return_X_y=True)
    ours = [torch.cat([x.flatten(1), y[:, None]], 1) for x, y in (data.train, data.validation, data.test)]
    assert sorted(torch.cat(ours).tolist()) == sorted(np.c_[x, y].astype("float32").tolist())


def image_folder(root):
    for split, count in (("train", 6), ("test", 2)):
        for shade, label in enumerate(("cat", "dog")):
            (root / split / label).mkdir(parents=True)
            (root / split / label / ".DS_Store").write_bytes(b"junk")
            for i in range(count):
                mode, size = (
                    [("L", (16, 16)), ("RGBA", (20, 9))][i] if i < 2 and split == "train" else ("RGB", (16, 16))
                )
                Image.new("L", size, 200 * shade).convert(mode).save(root / split / label / f"{i}.png")
    return root


def test_untidy_image_folders_and_their_archives(tmp_path):
    data = load_labelled(str(image_folder(tmp_path / "images")))
    assert data.train[0].shape == (9, 3, 16, 16) and data.classes == 2
    assert torch.equal(data.train[0].amax((1, 2, 3)), 200 * data.train[1].byte())
    with tarfile.open(tmp_path / "images.tar.xz", "w:xz") as archive:
        archive.add(tmp_path / "images", "top")
    assert load_labelled(str(tmp_path / "images.tar.xz")).fingerprint == data.fingerprint
    (tmp_path / "images/test/dog/bad.jpg").write_bytes(b"junk")
    labelled._load.cache_clear()
    with pytest.raises(ValueError, match=r"test/dog/bad\.jpg"):
        load_labelled(str(tmp_path / "images"))


@pytest.mark.parametrize("name", ["CIFAR10", "CIFAR100"])
def test_cifar_through_torchvision(monkeypatch, name):
    import torchvision

    cls, pixels = (
        getattr(torchvision.datasets, name),
        np.random.RandomState(0).randint(256, size=(8, 3072), dtype="uint8"),
    )
    batch, meta = pickle.dumps({"data": pixels, "labels": [0, 1] * 4}), pickle.dumps({"names": ["a", "b"]})
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for file, content in (("train", batch), ("test", batch), ("meta", meta)):
            member = tarfile.TarInfo(f"{cls.base_folder}/{file}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    with serving(lambda *_: (200, packed.getvalue())) as url:
        lists = {"train_list": [["train", md5(batch)]], "test_list": [["test", md5(batch)]]}
        meta = {"filename": "meta", "key": "names", "md5": md5(meta)}
        for key, value in {"url": url, "tgz_md5": md5(packed.getvalue()), "meta": meta, **lists}.items():
            monkeypatch.setattr(cls, key, value)
        assert np.array_equal(load_labelled(name).test[0].flatten(1), pixels)


@pytest.mark.parametrize(("name", "dataset"), [("MNIST", "mnist"), ("FashionMNIST", "fashion_mnist")])
def test_mnist_through_torchvision(monkeypatch, name, dataset):
    import torchvision

    cls = getattr(torchvision.datasets, name)
    images = gzip.compress(struct.pack(">4i", 0x803, 4, 28, 28) + bytes(range(196)) * 16)
    labels = gzip.compress(struct.pack(">2i", 0x801, 4) + bytes([0, 1, 2, 1]))
    files = {file: images if "images" in file else labels for file, _ in cls.resources}
    with serving(lambda _, path, __: (200, files[path[4:]]) if path.startswith("/up/") else (404, b"")) as url:
        monkeypatch.setattr(cls, "mirrors", [f"{url}/down/", f"{url}/up/"])
        monkeypatch.setattr(cls, "resources", [(file, md5(content)) for file, content in files.items()])
        data = load_labelled(dataset)
    assert data.test[0].shape == (4, 1, 28, 28) and data.test[1].tolist() == [0, 1, 2, 1]
    # From a read-only folder: unpacked, and then as archives alone. The superuser may write anywhere, hence the mocks.
    root = downloads.data_folder()
    monkeypatch.setattr(os, "access", lambda *_: False)
    monkeypatch.setattr(labelled, "_remembered", lambda _, make: make())
    for dropped in ("**/*.lock", "**/*ubyte"):
        for path in root.glob(dropped):
            path.unlink()
        before = set(root.rglob("*"))
        labelled._load.cache_clear()
        assert load_labelled(dataset).fingerprint == data.fingerprint and set(root.rglob("*")) == before


def test_racing_downloads_fetch_once(tmp_path, monkeypatch):
    text, requests = b"To be, or not to be. " * 99, []
    with serving(lambda *_: requests.append(1) or (200, text)) as url, ThreadPoolExecutor(4) as pool:
        monkeypatch.setattr(characters, "SHAKESPEARE_URL", url)
        monkeypatch.setattr(characters, "SHAKESPEARE_SHA256", hashlib.sha256(text).hexdigest())
        loaded = list(pool.map(characters.load_characters, ["tiny_shakespeare"] * 4))
    assert len(requests) == 1 and {data.alphabet for data in loaded} == {len(set(text))}


@pytest.mark.parametrize(("fault", "cause"), [("corrupt", "wrong md5"), ("absent", "404"), ("stall", "timed out")])
def test_a_failed_download_leaves_nothing_and_says_where_to_put_the_file(tmp_path, monkeypatch, fault, cause):
    monkeypatch.setattr(downloads, "STALL_SECONDS", 0.3 if fault == "stall" else 30)
    over = threading.Event()

    def answer(*_):
        over.wait(60 if fault == "stall" else 0)
        return 404 if fault == "absent" else 200, b"other"

    with serving(answer) as url:
        with pytest.raises(ValueError, match=f"{cause}.*Put that file at {tmp_path}"):
            downloads.download([url], tmp_path / "file", "md5", md5(b"wanted"))
        over.set()
    assert {path.name for path in tmp_path.iterdir()} <= {"file.lock"}


def test_text_encodings_and_short_texts(tmp_path):
    fingerprints = set()
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "latin-1"):
        (tmp_path / encoding).write_bytes(("Voilà, ça va.\r\n" * 50).encode(encoding))
        fingerprints.add(GPT(str(tmp_path / encoding), context=8, encoding=encoding).fingerprint())
    assert len(fingerprints) == 1
    with pytest.raises(ValueError, match="too short"):
        GPT(str(tmp_path / "utf-8"), context=64)


def test_an_epoch_sees_each_example_once():
    generator = torch.Generator().manual_seed(3)
    epochs = [torch.cat([epoch_indices(12, 4, 3 * e + i, generator) for i in range(3)]).tolist() for e in (0, 1)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(12)) and epochs[0] != epochs[1]


def test_augmentation_gives_every_shift_and_mirror():
    image = torch.arange(1.0, 129).view(1, 2, 8, 8)
    padded = torch.nn.functional.pad(image, [1] * 4)[0]
    crops = [padded[:, i : i + 8, j : j + 8] for i in range(3) for j in range(3)]
    found = crop_and_flip(image.expand(400, -1, -1, -1), True, torch.Generator().manual_seed(0))
    assert {str(x.tolist()) for x in found} == {str(x.tolist()) for crop in crops for x in (crop, crop.flip(2))}


def test_resnet_20_has_its_published_size_and_gpt_is_causal():
    assert sum(p.numel() for p in resnet(20, 16, 3, 10).parameters()) == 269_722
    model = gpt(5, 4, 2, 8)
    first, second = model(torch.tensor([[1, 2, 3, 4], [1, 2, 3, 0]]))
    assert torch.allclose(first[:3], second[:3]) and not torch.allclose(first[3], second[3])
