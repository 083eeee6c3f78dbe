"""The shared secret, and the signatures that show who has it."""

import contextlib
import functools
import hashlib
import hmac
import os
import secrets
import stat
import tempfile
from pathlib import Path

import platformdirs

from torchkeel.rpc._errors import InitError

VARIABLE = "TORCHKEEL_RPC_KEY"
_MAX_BYTES = 1 << 16


def find(given: str | bytes | None) -> bytes:
    """32 bytes from the option, the environment or the key file, in that order."""
    if given is not None:
        place, secret = "the option `key`", given
    elif VARIABLE in os.environ:
        place, secret = VARIABLE, os.environ[VARIABLE]
    else:
        path = platformdirs.user_config_path("torchkeel") / "rpc.key"
        place, secret = str(path), _read(path)
    if isinstance(secret, str):
        secret = os.fsencode(secret.strip())
    if not secret:
        raise InitError(f"{place}: expected a secret, found nothing; set a long random text")
    return _derive(secret)


def sign(key: bytes, text: str) -> str:
    return hmac.new(key, b"record " + text.encode(), "sha256").hexdigest()


@functools.lru_cache(maxsize=4)
def _derive(secret: bytes) -> bytes:
    # Signatures lie in an open store, so guessing a short secret from them is made slow.
    rounds = 1 if len(secret) >= 32 else 100_000
    return hashlib.pbkdf2_hmac("sha256", secret, b"torchkeel.rpc", rounds)


def _read(path: Path) -> str:
    try:
        if not path.exists():
            _create(path)
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_BYTES:
            raise InitError(f"{path}: expected a file of at most 64 KiB; remove it")
        if status.st_mode & 0o077 or status.st_uid not in (os.geteuid(), 0):
            raise InitError(
                f"{path}: expected a key that only you can read, found mode "
                f"{stat.S_IMODE(status.st_mode):o} and owner {status.st_uid}; run chmod 600 on it"
            )
        data = path.read_bytes()
    except OSError as error:
        raise InitError(f"{path}: cannot use the key file ({error}); set {VARIABLE}") from None
    wide = data.startswith((b"\xff\xfe", b"\xfe\xff")) and len(data) % 2 == 0
    with contextlib.suppress(UnicodeError):
        return data.decode("utf-16" if wide else "utf-8-sig")
    return os.fsdecode(data)


def _create(path: Path) -> None:
    """Of ranks that race here, the first wins, and none sees half a key."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".rpc.key-") as file:
        file.write(secrets.token_hex(32) + "\n")
        file.flush()
        os.fsync(file.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(file.name, path)
