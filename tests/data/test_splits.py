"""Rows that a file's name marks as test rows never train, whatever holds them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import unalike as ua

pytestmark = pytest.mark.usefixtures("here")


def write(name, number):
    """Four rows, whose x says which file they are from."""
    (path := Path("set", name)).parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npz":
        np.savez(path, x=np.full((4, 1), float(number)), y=[0, 1, 0, 1])
    else:
        path.write_text("x,y\n" + f"{number},0\n{number},1\n" * 2)


@pytest.mark.parametrize(
    ("trained", "tested", "ids"),
    [
        (["train.csv", "val.csv"], ["test.csv"], None),
        (["train.csv"], ["valid.csv"], None),
        (["heart_train.csv"], ["Heart_Test.csv"], None),
        (["adult.data"], ["adult.test"], None),
        (["n.csv", "s.csv"], ["test.csv"], ["n", "s"]),
        (["n/train.csv", "s/train.csv"], ["n/test.csv", "s/test.csv"], ["n", "s"]),
        (["train/n.csv", "train/s.csv"], ["test/s.csv"], ["n", "s"]),
        (["train.npz"], ["test.npz"], None),
        (["n-train.npz", "s-train.npz"], ["n-test.npz", "s-test.npz"], ["n", "s"]),
        (["blood_test.csv", "val_north.csv"], [], ["blood_test", "val_north"]),
    ],
)
def test_files_named_as_splits(trained, tested, ids):
    for number, name in enumerate(trained + tested):
        write(name, number)
    tables = trained[0][-4:] != ".npz"
    data = ua.load("set", target="y" if tables else None)
    assert set(data.column("x")[0] if tables else data.train.x[:, 0].tolist()) == set(
        range(len(trained))
    )
    assert len(data.test or ()) == 4 * len(tested)
    assert (data.natural and data.natural.ids) == ids
    assert any("Kept for testing" in note for note in data.notes) == bool(tested)


def test_a_list_of_labels_beside_the_splits_is_left_out():
    write("train.csv", 0)
    write("test.csv", 1)
    Path("set/categories.json").write_text('["a", "b"]')
    assert "categories.json" in ua.load("set", target="y").notes[-1]


def test_a_series_test_file_gives_test_windows_alone():
    frames = {"train": np.arange(10) / 2, "test": 100 + np.arange(6) / 2}
    fed = ua.split(
        {k: pd.DataFrame({"v": v}) for k, v in frames.items()}, target="v", window=3, clients=1
    )
    assert fed.training_rows(0).take()[1].flatten().sort()[0].tolist() == list(np.arange(3, 10) / 2)
    assert sorted(fed.test_rows(0).take()[1].flatten().tolist()) == [101.5, 102, 102.5]


@pytest.mark.parametrize(("suffix", "target"), [("txt", None), ("csv", "line")])
def test_a_test_text_is_not_a_client(suffix, target):
    for name, text in (("train", "aaaa"), ("test", "bb")):
        Path(f"{name}.{suffix}").write_text(f"line\n{text}\n" if target else f"{text}\n")
    data = ua.load(
        [f"train.{suffix}", f"test.{suffix}"], task="next-token", target=target, window=2
    )
    seen = [{data.classes[k] for k in each.x.flatten()} for each in (data.train, data.test)]
    assert (seen, data.natural) == ([{"a"}, {"b"}], None)


def test_torch_data_sets_named_as_splits():
    sets = {
        name: torch.utils.data.TensorDataset(torch.full((2, 1), float(k)), torch.arange(2))
        for k, name in enumerate(["s_test", "s_train", "n_train", "n_test"])
    }
    fed = ua.split(sets)
    assert fed.ids == ["s", "n"]
    assert [fed.training_rows(k).take()[0].mean() for k in (0, 1)] == [1, 2]
    assert [fed.test_rows(k).take()[0].mean() for k in (0, 1)] == [0, 3]
