"""Read a YAML, JSON or TOML file into one shape, however it was saved."""

import codecs
from pathlib import Path

from torchkeel.roles._config_files.nodes import MAX_BYTES, Malformed, Table
from torchkeel.roles._config_files.token_reader import read_json, read_toml
from torchkeel.roles._config_files.yaml_reader import read_yaml
from torchkeel.roles._errors import OverrideError

READERS = {".yaml": read_yaml, ".yml": read_yaml, ".json": read_json, ".toml": read_toml}


def read_file(path: Path) -> Table:
    reader = READERS.get(path.suffix.lower())
    try:
        if reader is None:
            problem = f"expected a name that ends in {', '.join(READERS)}; rename the file"
            raise OverrideError(problem, source=str(path))
        if path.exists() and not path.is_file():
            raise OverrideError("expected a regular file", source=str(path))
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or str(error)
        raise OverrideError(f"cannot be read: {reason.lower()}", source=str(path)) from None
    if len(data) > MAX_BYTES:
        problem = f"larger than the limit of {MAX_BYTES >> 20} MiB; split it"
        raise OverrideError(problem, source=str(path))
    try:
        content = reader(_decode(data))
        if content is None:
            return Table()
        if not isinstance(content, Table):
            raise Malformed(1, "expected a mapping from roles to their values")
    except Malformed as error:
        raise OverrideError(str(error), source=f"{path}, line {error.line}") from None
    return content


def encoding_of(data: bytes) -> str:
    """The Unicode encoding that a byte-order mark or the zero bytes of the text betray."""
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" in data[:2]:
        return "utf-16-le" if data[0] else "utf-16-be"
    return "utf-8-sig"


def _decode(data: bytes) -> str:
    encoding = encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise Malformed(line, "expected UTF-8 or UTF-16 text; save the file as UTF-8") from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
