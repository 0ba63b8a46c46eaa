import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import unalike
from PIL import Image

import unalike as ua

pytestmark = pytest.mark.usefixtures("here")


def patients(rows=200):
    draw = np.random.default_rng(0)
    frame = pd.DataFrame({"age": draw.normal(50, 10, rows), "ward": draw.choice(["a", "b"], rows)})
    risk = (frame.age - 50) / 10 + (frame.ward == "a") + draw.normal(size=rows)
    return frame.assign(
        site=["north", "south"] * (rows // 2), y=np.where(risk > 0.5, "sick", "well")
    )


def predicted(line):
    result = unalike(f"predict {line}")
    assert result.status == 0, result.err
    return pd.read_csv(io.StringIO(result.out))


def test_predictions_reproduce_the_logged_score_without_the_training_data():
    frame = patients()
    frame.to_csv("a.csv", index=False)
    run = ua.run("a.csv", target="y", client_column="site", rounds=5, out="run")
    test = frame.iloc[run._built.federation.test.rows]
    Path("a.csv").unlink()
    test[["ward", "age"]].rename(columns=str.upper).to_csv(
        "new.csv", sep=";", decimal=",", index=False
    )
    found = predicted("run new.csv")
    chances = np.where(test.y == "sick", found["probability sick"], found["probability well"])
    assert (
        np.mean(found.prediction.to_numpy() == test.y.to_numpy())
        == run.summary["global"]["accuracy"]
    )
    assert -np.log(chances).mean() == pytest.approx(run.summary["global"]["loss"], rel=1e-5)
    assert (
        unalike("predict run new.csv --json").json["rows"][0]["prediction"] == found.prediction[0]
    )


def test_a_clients_own_model():
    frame = patients().assign(
        y=lambda f: np.where((f.ward == "a") == (f.site == "north"), "x", "o")
    )
    ua.run(frame, target="y", client_column="site", method="fedper", rounds=40, lr=0.2, out="run")
    Path("new.csv").write_text("age,ward\n50,a\n50,b\n")
    assert predicted("run new.csv --client North").prediction.tolist() == ["x", "o"]
    assert predicted("run new.csv --client 1").prediction.tolist() == ["o", "x"]
    assert "--client" in unalike("predict run new.csv").err
    assert "Did you mean south" in unalike("predict run new.csv --client sout").err


def test_cells_that_a_spreadsheet_would_run_stay_text():
    ua.run(patients().replace("sick", "=SICK()"), target="y", drop="site", rounds=20, out="run")
    Path("new.csv").write_text("age,ward,=note\n90,a,=1+1\n-5,new,@cmd\n")
    assert unalike("predict run new.csv --out p.csv").status == 0
    found = pd.read_csv("p.csv")
    assert found["'=note"].tolist() == ["'=1+1", "'@cmd"]
    assert (found.prediction.tolist(), found.age.tolist()) == (["'=SICK()", "well"], [90, -5])
    assert "already exists" in unalike("predict run new.csv --out p.csv").err


def test_a_bad_file_is_named():
    ua.run(patients(), target="y", drop="site", rounds=1, out="run")
    Path("new.csv").write_text("age\n50\n")
    assert "needs: ward" in unalike("predict run new.csv").err
    Path("new.csv").write_text("age,ward\nold,a\n")
    assert "row 2, column age: 'old' is not a number" in unalike("predict run new.csv").err


def test_a_forecast_follows_each_full_window():
    wave = pd.DataFrame({"v": 100 + np.sin(np.arange(400) / 2)})
    ua.run(wave, target="v", window=6, clients=2, rounds=30, out="run")
    np.testing.assert_allclose(ua.predict("run", wave[:8]).prediction, wave.v[6:9], atol=0.15)


def test_pictures_of_another_size():
    for k in range(20):
        Path("set", ["dark", "light"][k % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (6, 6), 200 * (k % 2) + k).save(f"set/{['dark', 'light'][k % 2]}/{k}.png")
    unalike("run set --clients 2 --standardise --method moon:projection=8 --rounds 30 --out run")
    Image.new("RGB", (30, 20), "white").save("new.jpg")
    assert predicted("run new.jpg").prediction.tolist() == ["light"]


def test_code_must_be_named_again():
    Path("net.py").write_text("import torch\ndef Net():\n    return torch.nn.Linear(2, 2)")
    np.savez("a.npz", x=np.eye(2)[[0, 1] * 10], y=[0, 1] * 10)
    unalike("run a.npz --model net.py:Net --clients 2 --rounds 100 --lr 1 --out run")
    assert "--model net.py:Net" in unalike("predict run a.npz").err
    assert predicted("run a.npz --model net.py:Net").prediction.tolist() == [0, 1] * 10


def test_new_categories_are_reported_and_no_column_is_overwritten():
    ua.run(patients(), target="y", drop="site", rounds=1, out="run")
    Path("new.csv").write_text("age,ward,prediction\n50,A,mine\n60,c,yours\n")
    assert "row 3, column ward: 'c' was not in training" in unalike("predict run new.csv").err
    assert predicted("run new.csv")["prediction (given)"].tolist() == ["mine", "yours"]
