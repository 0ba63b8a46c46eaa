"""Named tables. Each is read like a user's own files, and the user's settings come first."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unalike.core.settings import Loading
from unalike.data.dataset import Dataset
from unalike.data.downloads import Remote
from unalike.data.holdout import Sites
from unalike.data.named.loader import DATASETS, GITHUB, Loader, checked

if TYPE_CHECKING:
    from pandas import DataFrame

UCI = "https://archive.ics.uci.edu/ml/machine-learning-databases"
_HOSPITALS = {
    "cleveland": "a74b7efa387bc9d108d7d0115d831fe9b414b29ae7124f331b622b4efa0427c8",
    "hungarian": "d1ad108f785768cd3d7e82dc522e6f5a61eea93cccfb3a46ee8076f73fc3d796",
    "switzerland": "834a405ccf5b66ab4056bb77794adc8df0b7125186454c0a1d002d33c6c3b314",
    "va": "e7c93d8d0d2acdadfa4c5e8de768e2191e7f618b952e29623f1f0d5949ff6b8f",
}
_STATIONS = {
    "Aotizhongxin": "a94fbcfc71708b6ffdc033360163d91efb7f675e496f6b5860929aa96b96351b",
    "Changping": "a2e21402a6d95fb7043f87959e6e3dcbecb957aac356a6f8028a85b047c772e7",
    "Dingling": "3d8dff81f18a80d9f455876a785642bffe1e9b9924ec1e6b7ce8cca790432eeb",
    "Dongsi": "9c0020214425e5ee2a64d42f97a1f632e1d8f6b53ad50edd85a686cc7999f27e",
    "Guanyuan": "59390fee3b032597b387491f5230e7edb90a8558e30217ebd6d9befbe669fbf9",
    "Gucheng": "10ae48801ea55869fee56a48b885fb1127859c130551888d71673f34216ba951",
    "Huairou": "812dcbe848b3ba2c2d25731064797bff803c46eb0c602156a1fa044df136dc26",
    "Nongzhanguan": "572cf87b65ef543cd55d3a711b28474def224a46b0ec3fc8add8aaf13b67a487",
    "Shunyi": "520b59e4ead3b0cfe7f1ed673e30275de8441e999db6f413d5172d2277b8c15a",
    "Tiantan": "0743e34799cf1ee36195b73321b91baa5625276532e7263c588f68cdef3b4daa",
    "Wanliu": "0b1a6d754a07f0def2f55434ddfa3870dcd0063b7f766a6f66b6c11bb05a377a",
    "Wanshouxigong": "ab1d6a356d6997a45f6d657ad47de1e05a4a08d4a7015b38a329a90665ab74d0",
}
_VIEWS = {
    "fac": "fc9f88143a423f7cf9df6ce9a2afcdde23c1d4e3202e436e17447c09945da1ca",
    "fou": "b517f89501eff177b4daf897d8f7e8eb6a5b0e5671f740e57cc1d768f6b969b3",
    "kar": "685544902516d302e92f84736cec34cb7268169b1f0dbba706dbd46dc76426df",
    "mor": "44c5c8cc7a06b3540947729c55f95dabd8bfc4eb422ccfecad625e769c2a99e8",
    "pix": "4aabd68ecf903736cabcaa1c8e4b32e62384c827ced972e540ac2580d1bd26bd",
    "zer": "9d89df4f793790fc318e0a598eaa06cea0fd5f22734731e1c3e53fda0c108ea9",
}
_SUMS = {
    "adult.data": "5b00264637dbfec36bdeaab5676b0b309ff9eb788d63554ca0a249491c86603d",
    "adult.test": "a2a9044bc167a35b2361efbabec64e89d69ce82d9790d2980119aac5fd7e9c05",
    "parkinsons_updrs.data": "f2c7d5025dec4e92e7feae367a5f7ccf58789a10ac6b54bdf15976c599f9dd39",
    "rating_final.csv": "87783b34f497a45eb37d58a2912e28badfafd208d048c343d57da466af0fe50b",
}


def tabular(frames: Callable[[], Mapping[str, "DataFrame"]], **defaults: Any) -> Loader:
    """A set from a frame for each client, or from frames named train and test."""

    def load(settings: Loading) -> Dataset:
        from unalike.data.tables.formats import sheet_of
        from unalike.data.tables.reading import read_table
        from unalike.data.tables.sheet import keys_of

        own = {k: v for k, v in settings.given.items() if k in Loading.model_fields and v}
        wanted = keys_of(own.get("target"))
        dropped = [name for name in defaults.get("drop", ()) if not keys_of([name]) & wanted]
        merged = Loading.of(defaults | own | {"drop": [*dropped, *own.get("drop", ())] or None})
        sheets = {name: sheet_of(frame, name) for name, frame in frames().items()}
        sites = Sites.splits(2) if list(sheets) == ["train", "test"] else Sites.plain(list(sheets))
        return read_table(list(sheets.values()), sites, merged)

    return Loader(load=load)


def read_csv(path: Path, **options: Any) -> "DataFrame":
    import pandas as pd

    return pd.read_csv(path, **options)


@DATASETS.register(family="tables")
def adult() -> Loader:
    """48,842 census records, and whether income is over $50K (Becker and Kohavi; CC BY 4.0)."""
    names = (
        "age workclass fnlwgt education education-num marital-status occupation relationship race "
        "sex capital-gain capital-loss hours-per-week native-country income"
    )

    def frame(file: str) -> "DataFrame":
        path = checked("adult", Remote(f"{UCI}/adult/{file}", _SUMS[file]))
        read = read_csv(path, names=names.split(), comment="|")
        return read.assign(income=read["income"].str.rstrip("."))

    return tabular(
        lambda: {"train": frame("adult.data"), "test": frame("adult.test")}, target="income"
    )


@DATASETS.register(family="tables")
def heart_disease() -> Loader:
    """920 patients of four hospitals (Janosi, Steinbrunn, Pfisterer and Detrano; CC BY 4.0).

    The target `disease` is the published `num` above 0. A cholesterol of 0 means missing.
    """
    names = "age sex cp trestbps chol fbs restecg thalach exang oldpeak slope ca thal num"

    def frame(site: str) -> "DataFrame":
        remote = Remote(f"{UCI}/heart-disease/processed.{site}.data", _HOSPITALS[site])
        read = read_csv(checked("heart-disease", remote), names=names.split(), na_values="?")
        read["chol"] = read["chol"].mask(read["chol"] == 0)
        return read.assign(disease=read.pop("num") > 0)

    coded = ["cp", "restecg", "slope", "thal"]
    return tabular(lambda: {s: frame(s) for s in _HOSPITALS}, target="disease", categorical=coded)


@DATASETS.register(family="tables")
def parkinsons_telemonitoring() -> Loader:
    """5,875 voice recordings of 42 patients, with total UPDRS (Tsanas and Little; CC BY 4.0)."""
    file = "parkinsons_updrs.data"
    remote = Remote(f"{UCI}/parkinsons/telemonitoring/{file}", _SUMS[file])
    return tabular(
        lambda: {file: read_csv(checked("parkinsons-telemonitoring", remote))},
        target="total_UPDRS",
        client_column="subject#",
        drop=["motor_UPDRS", "total_UPDRS"],  # either score gives the other away
    )


@DATASETS.register(family="tables")
def restaurant_ratings() -> Loader:
    """1,161 ratings by 138 diners (Ponce Medellín, González Serna and Vargas-Govea; CC BY 4.0)."""
    file = "rating_final.csv"
    remote = Remote(
        f"{GITHUB}/KentonParton/Recommendation-on-correlation/8454fbb/{file}", _SUMS[file]
    )
    return tabular(
        lambda: {file: read_csv(checked("restaurant-ratings", remote))},
        target="rating",
        client_column="userID",
        categorical="placeID",
    )


@DATASETS.register(family="series")
def beijing_air_quality() -> Loader:
    """Four years of hourly readings at 12 stations, to forecast PM2.5 (Chen; CC BY 4.0)."""
    site = f"{GITHUB}/Peiris94-dev/Beijing-Multi-Site-Air-Quality-Analysis/0aa46c0"

    def frame(station: str) -> "DataFrame":
        import pandas as pd

        remote = Remote(f"{site}/PRSA_Data_{station}_20130301-20170228.csv", _STATIONS[station])
        read = read_csv(checked("beijing-air-quality", remote))
        calendar = ["year", "month", "day", "hour"]
        return read.assign(time=pd.to_datetime(read[calendar])).drop(columns=["No", *calendar])

    return tabular(
        lambda: {station: frame(station) for station in _STATIONS},
        target="PM2.5",
        task="forecasting",
        client_column="station",
        time_column="time",
    )


@DATASETS.register(family="several modalities")
def mfeat() -> Loader:
    """2,000 handwritten digits, each in six views (Duin; CC BY 4.0)."""
    site = f"{GITHUB}/mvlearn/mvlearn/003dcce/mvlearn/datasets/UCImultifeature"

    def frames() -> dict[str, "DataFrame"]:
        import pandas as pd

        paths = {v: checked("mfeat", Remote(f"{site}/mfeat-{v}.csv", s)) for v, s in _VIEWS.items()}
        read = {view: read_csv(path) for view, path in paths.items()}
        views = [frame.iloc[:, :-1].add_prefix(f"{view}_") for view, frame in read.items()]
        return {"mfeat": pd.concat([*views, read["fac"].iloc[:, -1].rename("digit")], axis=1)}

    return tabular(frames, target="digit", modality=[f"{view}_*" for view in _VIEWS])
