"""Named sets of text."""

import csv

from unalike.core.settings import Loading
from unalike.data.dataset import Dataset
from unalike.data.downloads import Remote
from unalike.data.holdout import Sites
from unalike.data.named import loader
from unalike.data.named.loader import DATASETS, GITHUB, Loader, checked
from unalike.data.named.tables import read_csv, tabular
from unalike.data.text import characters

_SMS = Remote(
    f"{GITHUB}/justmarkham/DAT8/ff04af8/data/sms.tsv",
    "7d039a24a6083ed9ef0f806ebad56bbb976e3aeb8de05669173bfdc4996c239d",
    "SMSSpamCollection",
)
_PLAYS = Remote(
    f"{GITHUB}/karpathy/char-rnn/6f9487a/data/tinyshakespeare/input.txt",
    "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
    "tinyshakespeare.txt",
)
_QUERIES = {
    "train": "b06e26ac675513959a63135f11b94ea7786ed02da65db93a5650d8838cbc664b",
    "test": "d12d6e3bc4c3103966ae786dc435913c0c563dfa328f5a3646d0e62cfeeb474d",
}


@DATASETS.register(family="text")
def sms_spam() -> Loader:
    """5,574 text messages, ham or spam (Almeida and Gómez Hidalgo; CC BY 4.0)."""
    options = {"sep": "\t", "names": ["label", "message"], "quoting": csv.QUOTE_NONE}
    return tabular(
        lambda: {"sms-spam": read_csv(checked("sms-spam", _SMS), **options)}, target="label"
    )


@DATASETS.register(family="text")
def banking77() -> Loader:
    """13,083 questions to a bank, in 77 intents (Casanueva and others, PolyAI; CC BY 4.0)."""
    site = f"{GITHUB}/PolyAI-LDN/task-specific-datasets/57ec275/banking_data"
    remotes = {
        split: Remote(f"{site}/{split}.csv", checksum) for split, checksum in _QUERIES.items()
    }
    return tabular(
        lambda: {split: read_csv(checked("banking77", r)) for split, r in remotes.items()},
        target="category",
    )


@DATASETS.register(family="text")
def shakespeare() -> Loader:
    """Speeches from the plays, by speaker, to predict the next character (Karpathy's selection).

    Roles of one name in different plays are one client. This is not LEAF's split.
    """

    def load(settings: Loading) -> Dataset:
        loader.only(settings, "shakespeare", "window", "client_column")
        loader.check_client_column(settings, "shakespeare", "speaker")
        texts: dict[str, str] = {}
        for speech in checked("shakespeare", _PLAYS).read_text(encoding="utf-8").split("\n\n"):
            speaker, _, lines = speech.strip("\n").partition("\n")
            speaker = speaker.removesuffix(":")
            texts[speaker] = texts.get(speaker, "") + (f"{lines}\n" if lines else "")
        return characters(list(texts.values()), Sites.plain(list(texts)), settings.window)

    return Loader(load=load)
