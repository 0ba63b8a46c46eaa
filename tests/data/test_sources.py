"""Folders, arrays and other libraries' data sets."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from commands import unalike
from PIL import Image

import unalike as ua
from unalike.core.rows import Schema
from unalike.data import spool
from unalike.data.augment import augmentation

pytestmark = pytest.mark.usefixtures("here")


def picture(path, value, size=(8, 6), mode="RGB"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, value).save(path)


def everything(source):
    return source.take(torch.arange(len(source)))


def test_pictures_by_client_and_class_stay_bytes():
    for site in ("north", "south"):
        for name, colour in (("cat", "red"), ("Dog" if site == "north" else "dog", "blue")):
            picture(f"pets/{site}/{name}/a.PNG", colour)
    Path("pets/notes.txt").write_text("?")
    Path("pets/north/.DS_Store").write_text("?")
    data = ua.load("pets")
    x, y = everything(data.train)
    assert (data.train.x.dtype, x.shape) == (torch.uint8, (4, 3, 6, 8))
    assert (data.classes, data.natural.ids) == (["cat", "Dog"], ["north", "south"])
    assert x.mean((2, 3)).tolist() == [[[1, 0, 0], [0, 0, 1]][label] for label in y]
    assert "notes.txt" in data.notes[0]


def test_train_and_test_folders_are_splits_and_odd_sizes_are_resized():
    for split, size in (("train", (8, 8)), ("test", (9, 20))):
        picture(f"set/{split}/dark/a.png", 0, size, "L")
        picture(f"set/{split}/light/a.png", 65535, size, "I;16")
    data = ua.load("set", image_size=8)
    assert (data.natural, len(data), len(data.test), data.schema.shape) == (None, 2, 2, (1, 8, 8))
    assert everything(data.test)[0].mean((1, 2, 3)).tolist() == [0, 1]
    assert "2 images are resized" in data.notes[0]


def test_a_bad_picture_or_layout_is_named():
    picture("set/a/1.png", "red")
    picture("set/b/1.png", "red")
    Path("set/b/2.png").write_text("no picture")
    assert "set/b/2.png cannot be read" in unalike("measure set").err
    Path("set/b/2.png").rename("set/2.png")
    assert "set/2.png lies 0 folders deep" in unalike("measure set").err


def test_a_set_too_large_for_memory_is_mapped_and_trains_alike(monkeypatch, here):
    for k in range(12):
        picture(f"set/{k % 2}/{k}.png", (20 * k, 0, 0))
    usual = ua.run("set", clients=2, rounds=2)
    monkeypatch.setattr(spool, "IN_MEMORY_BYTES", 100)
    monkeypatch.setattr(spool, "cache", lambda: here / "cache")
    data = ua.load("set")
    assert data.train.mapped
    assert ua.run(data, clients=2, rounds=2).summary["global"] == usual.summary["global"]
    assert not list((here / "cache").iterdir())


def test_a_read_only_map_is_not_copied():
    np.save("x.npy", np.zeros((4, 3), "f"))
    mapped = np.load("x.npy", mmap_mode="r")
    assert ua.Dataset(mapped, [0, 1, 0, 1]).train.x.data_ptr() == mapped.ctypes.data


def test_masks_make_a_segmentation_task_that_learns_and_predicts():
    draw = np.random.default_rng(0)
    for folder in ("images", "masks"):
        Path("set", folder).mkdir(parents=True)
    for k in range(24):
        mask = np.kron(draw.integers(2, size=(3, 3)), np.ones((4, 4))).astype("u1")
        Image.fromarray(mask * 150 + draw.integers(80, size=mask.shape).astype("u1")).save(
            f"set/images/{k}.png"
        )
        Image.fromarray(mask * 255).save(f"set/masks/{k}.png")
    line = "run set --clients 2 --rounds 20 --batch-size 3 --schedule cosine --augment crop+flip"
    line += " --out run --json"
    assert unalike(line).json["global"]["iou"] > 0.9
    assert unalike("predict run set/images/23.png --out p.csv").status == 0
    assert np.mean(np.load("p.masks.npy")[0] == mask) > 0.9


def test_recordings_at_any_rate_put_a_tone_in_its_band():
    for name, hertz in (("low", 300), ("high", 3000)):
        Path("tones", name).mkdir(parents=True)
        for rate, suffix in ((8000, "wav"), (44100, "flac")):
            wave = np.sin(2 * np.pi * hertz * np.arange(rate // 2) / rate)
            soundfile.write(f"tones/{name}/a.{suffix}", np.c_[wave, wave] / 2, rate)
    data = ua.load("tones")
    mels = 2595 * np.log10(1 + np.array([3000, 3000, 300, 300, 8000]) / 700)
    loudest = data.train.x.float().mean(2).argmax(1)
    np.testing.assert_allclose(loudest, mels[:4] / mels[4] * 41 - 1, atol=0.7)


def test_npz_with_pictures_clients_and_a_test_split():
    x = np.arange(4 * 6 * 6 * 3).reshape(4, 6, 6, 3).astype("u1")
    np.savez_compressed(
        "a.npz", x_train=x, y_train=[0, 1, 0, 1], client=list("aabb"), x_test=x[:1], y_test=[1]
    )
    data = ua.load("a.npz")
    np.testing.assert_allclose(everything(data.train)[0], x.transpose(0, 3, 1, 2) / 255, rtol=1e-6)
    assert (data.natural.ids, len(data.test)) == (["a", "b"], 1)


def test_one_npz_for_each_client_with_modalities():
    for name in "ab":
        np.savez(name, x_scan=np.ones((3, 1, 4, 4)), x_labs=np.ones((2, 3)).T, y=[0, 1, 0])
    run = ua.run(["a.npz", "b.npz"], rounds=1)
    assert run._built.settings.model[0].startswith("fusion")
    assert run._built.server.setup.schema.views == (("scan", (1, 4, 4)), ("labs", (2,)))


def test_pickles_are_never_loaded():
    np.savez("a.npz", x=np.array([{}, {}]), y=[0, 1])
    Path("a.pkl").write_bytes(b".")
    for name in ("a.npz", "a.pkl"):
        assert "never loaded" in unalike(f"measure {name}").err


@pytest.mark.parametrize(
    ("x", "y", "shape"),
    [
        ([[0.5, 1], [2, 3]], [0.0, 1.0], (2,)),
        (["to be", "or no"], ["o", "t"], (5,)),
        ([["7", "bad bad day now"], ["8", "good good day now"]], [0, 1], (4,)),
    ],
)
def test_leaf(x, y, shape):
    for split in ("train", "test"):
        Path("leaf", split).mkdir(parents=True)
        users = {"u": {"x": x, "y": y}, "v": {"x": [x[0]], "y": y[:1]}}
        Path("leaf", split, "0.json").write_text(
            json.dumps({"users": ["u", "v"], "user_data": users})
        )
    fed = ua.split("leaf")
    assert (fed.ids, fed.train.sizes.tolist(), fed.test.sizes.tolist()) == (
        ["u", "v"],
        [2, 1],
        [2, 1],
    )
    assert (fed.encoded.schema.shape, fed.dataset.task) == (shape, "classification")
    assert ua.run(fed, rounds=1).summary["status"] == "finished"


def test_torch_data_sets():
    x, y = torch.randn(6, 3), torch.arange(6) % 2
    whole = torch.utils.data.TensorDataset(x, y)
    data = ua.load(
        {
            "a": torch.utils.data.Subset(whole, [0, 1]),
            "b": torch.utils.data.Subset(whole, range(2, 6)),
        }
    )
    assert torch.equal(data.train.x, x)
    assert ua.split(data).members.sizes.tolist() == [2, 4]
    assert ua.run(whole, clients=2, rounds=1).summary["status"] == "finished"


def test_hugging_face_tables_and_pictures():
    import datasets

    label = datasets.ClassLabel(names=["no", "maybe"])
    table = datasets.Dataset.from_dict({"x": [0.5, 2, 7], "label": [0, 1, 1]}).cast_column(
        "label", label
    )
    data = ua.load(datasets.DatasetDict(train=table.select([2, 0]), test=table))
    assert [data.classes[k] for k in data.train.y] == ["maybe", "no"]
    assert (data.column("x")[0].tolist(), len(data.test)) == ([7, 0.5], 3)
    pictures = [Image.new("L", (4, 4), value) for value in (0, 255)]
    seen = datasets.Dataset.from_dict({"image": pictures, "y": [0, 1], "who": ["a", "b"]})
    data = ua.load(seen, target="y", client_column="who")
    assert everything(data.train)[0].mean((1, 2, 3)).tolist() == [0, 1]
    assert data.natural.ids == ["a", "b"]


def test_crops_and_flips_move_pictures_and_masks_alike():
    x = torch.arange(1.0, 65).view(1, 1, 8, 8).expand(200, 1, 8, 8)
    vary = augmentation("crop+flip", Schema(shape=(1, 8, 8), task="segmentation", outputs=2))
    moved, masks = vary(x, x[:, 0].long(), np.arange(200, dtype=np.uint64))
    padded = torch.nn.functional.pad(x[0], [1] * 4)
    cuts = [padded[:, i : i + 8, j : j + 8] for i in range(3) for j in range(3)]
    expected = {tuple(v.flatten().tolist()) for cut in cuts for v in (cut, cut.flip(-1))}
    assert {tuple(v.flatten().tolist()) for v in moved} == expected
    assert torch.equal(masks, moved[:, 0].long())


def test_crops_differ_between_epochs_and_never_reach_evaluation_or_depend_on_the_stack(digits):
    seen = {True: [], False: []}

    class Watching(torch.nn.Linear):
        def forward(self, x):
            seen[self.training].append(x.detach().clone())
            return super().forward(x.flatten(1))

    x = np.arange(1, 65, dtype="f").reshape(1, 1, 8, 8)
    fed = ua.Federation.from_indices(ua.Dataset(x, [1], test=(x, [1])), [[0]])
    ua.run(fed, model=lambda: Watching(64, 2), augment="crop", rounds=1, epochs=12, lr=1e-6)
    assert len({tuple(v.flatten().tolist()) for v in seen[True][-12:]}) > 3
    assert np.array_equal(seen[False][-1].cpu(), x)
    wide, narrow = (
        ua.run(digits, model="linear", augment="crop+flip", rounds=1, width=w) for w in (10, 1)
    )
    torch.testing.assert_close(wide.model.state_dict(), narrow.model.state_dict())


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"x_train": np.ones((4, 2))}, "two arrays that both mean x"),
        ({"y": 1}, r"same number of rows, but are x \(4, 2\), y \(\)"),
        ({"x_test": np.ones((2, 2)), "y_test": [0, 1], "client_test": [0]}, r"client_test \(1,\)"),
        ({"x": [[0, 1], [2, 3], [4, np.nan], [6, 7]]}, r"x\[2, 1\] is not finite"),
        ({"y_test": [0, 1]}, "x_test with y_test"),
        ({"x_test": np.ones((2, 2)), "x_valid": [1], "version": 3}, "out: version, x_test, x_val"),
        ({"y": [0.0, 1, 0, 1]}, "see --task classification"),
    ],
)
def test_no_array_is_passed_over_in_silence(more, message):
    for name in "ab":
        np.savez(name, **{"x": np.ones((4, 2)), "y": [0, 1, 0, 1]} | more)
    result = unalike("measure a.npz b.npz")
    assert re.search(message, " ".join((result.out + result.err).split()))


class Items(list, torch.utils.data.Dataset):
    pass


def test_torch_items_are_neither_rounded_nor_left_channels_last():
    with pytest.raises(ua.InputError, match="Item 1 is float64"):
        ua.load([Items([([1, 2], 0), ([0.5, 0.7], 1)])])
    with pytest.raises(ua.InputError, match="client_column does not apply"):
        ua.load([Items([([1, 2], 0)])], client_column="site")
    assert ua.load([Items([(np.ones((8, 6, 3), "u1"), 0)])]).schema.shape == (3, 8, 6)
    assert ua.load([Items([(torch.ones(2, requires_grad=True), 0)])]).train.x.tolist() == [[1, 1]]


def test_hugging_face_sets_for_each_client_and_with_hidden_test_labels():
    import datasets

    def table(labels):
        made = datasets.Dataset.from_dict({"x": [0.5] * len(labels), "label": labels})
        return made.cast_column("label", datasets.ClassLabel(names=["a", "b"]))

    fed = ua.split({"north": table([0, 1]), "south": table([1, 1, 0])})
    assert (fed.ids, fed.members.sizes.tolist()) == (["north", "south"], [2, 3])
    splits = {"train": table([0, 1]), "validation": table([1]), "test": table([-1, -1])}
    data = ua.load(datasets.DatasetDict(splits))
    assert (data.test.y.tolist(), data.notes[0]) == ([1], "The split test is left out.")


def test_deep_pictures_are_scaled_by_the_training_range():
    for split, name, value in (("train", "a", 200), ("train", "b", 1000), ("test", "b", 4000)):
        picture(f"set/{split}/{name}/0.png", value, mode="I;16")
    data = ua.load("set")
    assert (data.train.x[:, 0, 0, 0].tolist(), data.test.x.max()) == ([255 / 5, 255], 255)


def test_strokes_on_a_transparent_ground_show_and_sidecars_are_left_out():
    for name, alpha in (("clear", 0), ("ink", 255)):
        picture(f"set/{name}/0.png", (0, 0, 0, alpha), mode="RGBA")
        Path(f"set/{name}/0.json").write_text("{}")
    assert ua.load("set").train.x[:, 0, 0, 0].tolist() == [128, 0]


def test_splits_below_images_and_masks():
    for split, value in (("train", 0), ("test", 9)):
        for folder in ("images", "masks"):
            picture(f"set/{folder}/{split}/0.png", value, mode="L")
    picture("set/masks/train/1.png", 0, mode="L")
    data = ua.load("set")
    assert (data.classes, data.train.y.max(), data.test.y.min()) == (["0", "9"], 0, 1)
    assert "1 masks have no image" in data.notes[-1]


def test_classes_above_patients_get_a_line():
    for folder in ("ill/p1", "ill/p2", "well/p3"):
        picture(f"set/{folder}/0.png", "red")
    assert "No two clients share a class" in ua.load("set").notes[0]


def test_silence_is_zero_and_test_recordings_do_not_set_the_length():
    for folder, seconds in (("train/a", 0.5), ("train/b", 0.5), ("test/a", 2)):
        Path("set", folder).mkdir(parents=True)
        soundfile.write(f"set/{folder}/0.wav", np.zeros(int(8000 * seconds)), 8000)
    data = ua.load("set")
    assert (data.reader["seconds"], data.train.x.max()) == (0.5, 0)
