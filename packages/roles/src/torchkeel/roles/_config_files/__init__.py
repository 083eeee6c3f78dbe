"""Read a YAML, JSON or TOML file into one shape."""

from pathlib import Path

from torchkeel.roles._config_files.json_toml import read_json, read_toml
from torchkeel.roles._config_files.nodes import MAX_BYTES, TOO_DEEP, Malformed
from torchkeel.roles._config_files.yaml_reader import read_yaml
from torchkeel.roles._errors import OverrideError

READERS = {".yaml": read_yaml, ".yml": read_yaml, ".json": read_json, ".toml": read_toml}
_PASTED = {
    b"```": "remove the Markdown fence",
    "\N{NO-BREAK SPACE}".encode(): "replace the no-break space with a plain one",
}


def _paste_hint(data: bytes, line: int | None) -> str:
    """The parsers do not name what a copy from a web page brings along, on or above their line."""
    rows = b"".join(data.splitlines()[max(line - 2, 0) : line]) if line else b""
    return "".join(f"; {remedy}" for mark, remedy in _PASTED.items() if mark in rows)


def read_file(path: Path) -> dict[str, object]:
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
        content = reader(data)
    except Malformed as error:
        source = f"{path}, line {error.line}" if error.line else str(path)
        raise OverrideError(f"{error}{_paste_hint(data, error.line)}", source=source) from None
    except RecursionError:
        raise OverrideError(TOO_DEEP, source=str(path)) from None
    except UnicodeError:
        problem = "expected UTF-8 text; save the file as UTF-8"
        raise OverrideError(problem, source=str(path)) from None
    except ValueError as error:  # a number of thousands of digits
        raise OverrideError(str(error), source=str(path)) from None
    if content is None:
        return {}
    if not isinstance(content, dict):
        raise OverrideError("expected a mapping from roles to their values", source=str(path))
    return content
