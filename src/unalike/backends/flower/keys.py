"""A consortium's keys: the coordinator's certificate, and an invitation for each site."""

import datetime
import os
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.supercore.primitives import asymmetric

from unalike.core.errors import InputError

CERTIFICATE, KEY, SITES, SUFFIX = "server.crt", "server.key", "sites.toml", ".invitation"
MOST_SITES = 1000
_NAME = re.compile(r"\w[\w .-]{0,63}")
_VALID = datetime.timedelta(days=3650)
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, AttributeError, UnsupportedAlgorithm)


class Invitation(NamedTuple):
    """A site's name and secret key, and the one certificate that it trusts."""

    site: str
    key: ec.EllipticCurvePrivateKey
    certificate: str

    @classmethod
    def read(cls, path: Path) -> "Invitation":
        try:
            stated = _toml(path)
            key = asymmetric.bytes_to_private_key(stated["key"].encode())
            x509.load_pem_x509_certificate(stated["certificate"].encode())
            _check_name(stated["site"])
        except _UNREADABLE as error:
            raise InputError(f"{path} is not an invitation: {error}") from error
        return cls(stated["site"], key, stated["certificate"])


def invite(folder: Path, names: Sequence[str], *, anew: bool = False) -> list[Path]:
    """Make the coordinator's keys unless the folder has them, and a new key for each site."""
    for name in names:
        _check_name(name)
    known = sites_in(folder) if (folder / SITES).exists() else {}
    others = (name for name in known if not (anew and name in names))
    folded = [name.casefold() for name in (*others, *names)]
    for name in (name for name in names if folded.count(name.casefold()) > 1):
        raise InputError(f"{name} is invited twice. To replace its key, add --anew.")
    if len(folded) > MOST_SITES:
        raise InputError(f"There may be {MOST_SITES:,} sites, not {len(folded):,}.")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not (folder / CERTIFICATE).exists():
        _certify(folder)
    certificate, paths = (folder / CERTIFICATE).read_text(), []
    for name in names:
        secret, public = asymmetric.generate_key_pairs()
        key = asymmetric.private_key_to_bytes(secret).decode()
        paths.append(folder / f"{name}{SUFFIX}")
        _write(paths[-1], _as_toml({"site": name, "key": key, "certificate": certificate}))
        known[name] = asymmetric.public_key_to_bytes(public)
    _write(folder / SITES, _as_toml({"sites": {n: key.decode() for n, key in known.items()}}))
    return paths


def sites_in(folder: Path) -> dict[str, bytes]:
    """Each site's public key, in the order in which they were invited."""
    if not (folder / SITES).exists():
        raise InputError(f"{folder} holds no keys. Make them: unalike invite SITE SITE ...")
    try:
        stated = _toml(folder / SITES)["sites"]
        keys = {name: asymmetric.bytes_to_public_key(key.encode()) for name, key in stated.items()}
    except _UNREADABLE as error:
        raise InputError(f"{folder / SITES} is damaged: {error}") from error
    return {name: asymmetric.public_key_to_bytes(key) for name, key in keys.items()}


def _check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InputError(f"A site's name has up to 64 letters, digits and dashes; not {name!r}.")


def _certify(folder: Path) -> None:
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "unalike coordinator")])
    start, serial = now - datetime.timedelta(days=1), x509.random_serial_number()
    unsigned = x509.CertificateBuilder(name, name, key.public_key(), serial, start, now + _VALID)
    _write(folder / KEY, asymmetric.private_key_to_bytes(key))
    signed = unsigned.sign(key, hashes.SHA256())
    _write(folder / CERTIFICATE, signed.public_bytes(serialization.Encoding.PEM))


def _toml(path: Path) -> dict[str, Any]:
    stated = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    if stated["format"] != 1:
        raise ValueError("it was written by a newer version of unalike")
    return stated


def _as_toml(values: dict[str, Any]) -> bytes:
    return tomli_w.dumps({"format": 1, **values}, multiline_strings=True).encode()


def _write(path: Path, content: bytes) -> None:
    """For its owner's eyes alone."""
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)
