import gzip
import struct
import sys
from itertools import islice

import pytest
import torch
from PIL import Image

from farflung.schema.errors import UsageError
from farflung_services.recipes import images
from farflung_services.recipes.catalog import load_recipe
from farflung_services.recipes.images import FASHION_MNIST, SIDE, load_images


def trained(recipe, steps):
    model = recipe.build_model()
    optimizer = recipe.build_optimizer(model)
    for batch in islice(recipe.batches(0), steps):
        assert recipe.tokens(batch) == recipe.tokens_per_step
        recipe.loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.fixture
def colours(tmp_path):
    for name, suffix in (("red", "png"), ("blue", "JPG")):
        (tmp_path / name).mkdir()
        for number in range(12):
            Image.new("RGB", (20 + 7 * number, 40), name).save(tmp_path / name / f"{number}.{suffix}")
    return tmp_path


@pytest.fixture
def idx(tmp_path):
    for part, count in (("train", 6), ("t10k", 2)):
        pixels = struct.pack(">4I", 0x803, count, SIDE, SIDE) + bytes([7]) * count * SIDE**2
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(pixels))
        (tmp_path / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, count) + bytes(range(count)))
    return tmp_path


@pytest.mark.skipif(not FASHION_MNIST.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_a_little_training_on_fashion_mnist_beats_guessing_by_far():
    recipe = load_recipe("vit")
    assert (len(recipe.images.training.labels), len(recipe.images.held_out.labels)) == (60_000, 10_000)
    assert recipe.evaluate(trained(recipe, 100))["accuracy"] > 0.4


def test_a_folder_of_classes_is_learnt_whatever_else_lies_in_it(colours):
    (colours / "README.txt").write_text("two colours")
    (colours / "empty").mkdir()
    (colours / "red" / "._0.png").write_bytes(b"a resource fork")
    recipe = load_recipe("vit", colours)
    assert recipe.images.classes == ("blue", "red")
    assert (recipe.images.training.labels.bincount().tolist(), len(recipe.images.held_out.labels)) == ([10, 10], 4)
    model = trained(recipe, 10)
    assert recipe.evaluate(model)["accuracy"] == 1 and "'red' is taken for 'red'" in recipe.sample(model)


def test_sixteen_bit_grey_keeps_its_shade(colours):
    Image.new("I;16", (9, 9), 0x4000).save(colours / "red" / "0.png")
    assert torch.equal(load_images(colours).held_out.pixels[2].unique(), torch.tensor([0x40], dtype=torch.uint8))


def test_files_in_mnists_format_are_read_compressed_or_not(idx):
    found = load_images(idx)
    assert found.training.pixels.shape == (6, 1, SIDE, SIDE) and (found.training.pixels == 7).all()
    assert (found.held_out.labels.tolist(), len(found.classes)) == ([0, 1], 6)


@pytest.mark.parametrize("name", ["train-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte"])
def test_a_truncated_or_missing_file_is_named(idx, name):
    (idx / name).write_bytes((idx / name).read_bytes()[:-1])
    with pytest.raises(UsageError, match=f"{name} is damaged"):
        load_images(idx)
    (idx / "t10k-images-idx3-ubyte.gz").unlink()
    with pytest.raises(UsageError, match=r"ubyte\.gz"):
        load_images(idx)


def test_an_unusable_folder_says_what_is_wrong(colours):
    for path, problem in ((colours / "absent", "not a folder"), (colours / "red", "no classes")):
        with pytest.raises(UsageError, match=problem):
            load_images(path)
    (colours / "red" / "3.png").write_bytes(b"not an image")
    with pytest.raises(UsageError, match=r"3\.png is not a readable image"):
        load_images(colours)
    for path in sorted((colours / "blue").iterdir())[1:]:
        path.unlink()
    with pytest.raises(UsageError, match="blue holds one image"):
        load_images(colours)


def test_what_is_not_installed_is_named(colours, monkeypatch):
    monkeypatch.setattr(images, "FASHION_MNIST", colours / "absent")
    with pytest.raises(UsageError, match="apt install dataset-fashion-mnist"):
        load_images(None)
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(UsageError, match="pip install pillow"):
        load_images(colours)
