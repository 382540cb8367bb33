import shutil
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image

from psgd_bench.common import memory
from psgd_bench.suites.data import labelled
from psgd_bench.suites.problems.logistic_regression import LogisticRegression


@pytest.fixture(autouse=True)
def own_data_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PSGD_BENCH_DATA", str(tmp_path / "data"))


def load(path):
    labelled._load.cache_clear()
    return labelled.load_labelled(str(path))


def saved(root, form=Image.fromarray, name="{}.png", splits=("train", "test")):
    random = np.random.RandomState(0)
    for split in splits:
        for label in "ab":
            for number in range(4):
                pixels = random.randint(256, size=(6, 8)).astype("u1")
                pixels[0, :2] = 0, 255
                path = root / split / label / name.format(number)
                path.parent.mkdir(parents=True, exist_ok=True)
                image = form(pixels)
                image.save(path, exif=image.getexif())
    return root


def ink(shade, alpha):
    return Image.fromarray(np.dstack([np.full((*alpha.shape, 3), shade, "u1"), alpha]))


def turned(pixels):
    image = Image.fromarray(np.rot90(pixels))
    image.getexif()[0x0112] = 6
    return image


FORMS = {
    "16 bits": (lambda x: Image.fromarray(x.astype("u2") * 257), "{}.png"),
    "12 bits in 16": (lambda x: Image.fromarray(x.astype("u2") * 16), "{}.png"),
    "a narrow band of 16 bits": (lambda x: Image.fromarray(x.astype("u2") + 30_000), "{}.tif"),
    "floats to 1": (lambda x: Image.fromarray(x.astype("f4") / 255), "{}.tif"),
    "signed floats": (lambda x: Image.fromarray(x.astype("f4") * 8 - 1000), "{}.tif"),
    "black ink": (lambda x: ink(0, 255 - x), "{}.png"),
    "white ink": (lambda x: ink(255, x), "{}.png"),
    "a camera held upright": (turned, "{}.png"),
    "nested folders": (Image.fromarray, "day {0}/train/{0}.PNG"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_sets_pixels(tmp_path, form):
    clean = load(saved(tmp_path / "clean")).fingerprint
    assert load(saved(tmp_path / "other", *FORMS[form])).fingerprint == clean
    with tarfile.open(tmp_path / "other.tgz", "w:gz") as archive:
        archive.add(tmp_path / "other", "./train")
    assert load(tmp_path / "other.tgz").fingerprint == clean


def test_black_and_white_ink_both_stay_visible(tmp_path):
    shades = iter([0, 255] * 8)
    x, _ = load(saved(tmp_path / "images", lambda x: ink(next(shades), x))).test
    assert (x.amax((1, 2, 3)) - x.amin((1, 2, 3))).min() > 100


@pytest.mark.parametrize("suffix", ["jpg", "bmp", "gif", "ppm", "webp", "avif", "jp2", "tga"])
def test_every_format_of_the_manual_is_read(tmp_path, suffix):
    pixels = load(saved(tmp_path / "set", lambda _: Image.new("L", (8, 6), 100), "{}." + suffix)).test[0]
    assert pixels.shape == (8, 3, 6, 8) and (pixels.int() - 100).abs().max() <= 2


def test_a_jpeg_counts_whatever_it_is_called(tmp_path):
    root = saved(tmp_path / "images", name="{}.jpg")
    clean = load(root).fingerprint
    for number, name in enumerate(["0.jfif", "1", "2.JPE"]):
        (root / f"train/a/{number}.jpg").rename(root / "train/a" / name)
    (root / "train/a/Thumbs.db").write_bytes(b"junk")
    assert load(root).fingerprint == clean


def test_a_validation_folder_is_the_validation_set(tmp_path):
    data = load(saved(tmp_path / "three", splits=("Train", "val", "test")))
    assert [len(y) for _, y in (data.train, data.validation, data.test)] == [8, 8, 8]
    problem = LogisticRegression(str(saved(tmp_path / "two", splits=("train", "validation"))))
    assert torch.equal(problem.data.validation[0], data.validation[0]) and problem.test(problem.model()) == {}


def frames(root):
    Image.new("L", (8, 6)).save(root / "test/a/film.tif", save_all=True, append_images=[Image.new("L", (8, 6), 9)])


def floats(root, name, value):
    Image.fromarray(np.array([[0.5, value]], "f4")).save(root / "test/a" / name)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda root: (root / "train/a/photo.heic").write_bytes(b"heic"), "train/a/photo.heic is not a readable"),
        (lambda root: shutil.copy(root / "train/a/0.png", root / "test"), "test/0.png is in no class"),
        (lambda root: shutil.copytree(root / "test", root / "dev"), "dev/ looks like a split"),
        (lambda root: (root / "test/a/again").symlink_to(root / "test"), "test/a/again is a link"),
        (frames, "film.tif .* several frames"),
        (lambda root: floats(root, "hole.tif", np.nan), "hole.tif .* aren't finite"),
        (lambda root: [floats(root, "hot.tif", 1e9), floats(root, "plain.tif", 0)], "plain.tif .* lost in the set's"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused_by_name(tmp_path, spoil, message):
    spoil(saved(tmp_path / "images"))
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "images")


def test_a_set_too_large_for_memory_is_refused_with_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "memory_limit", lambda: 1000)
    with pytest.raises(ValueError, match="16 images of 8×6 need"):
        load(saved(tmp_path / "images"))


def test_moments_in_parts_equal_the_whole(tmp_path, monkeypatch):
    whole = load(saved(tmp_path / "images"))
    expected = whole.standardised(whole.test[0])
    monkeypatch.setattr(labelled, "_MOMENT_ENTRIES", 1)
    monkeypatch.setattr(labelled, "_PART_ENTRIES", 600)
    torch.testing.assert_close(load(tmp_path / "images").standardised(whole.test[0]), expected)
