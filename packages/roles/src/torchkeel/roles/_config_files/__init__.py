"""Read a YAML, JSON or TOML file into one shape."""

from pathlib import Path

from torchkeel.roles._config_files.json_toml import read_json, read_toml
from torchkeel.roles._config_files.nodes import MAX_BYTES, TOO_DEEP, Malformed
from torchkeel.roles._config_files.yaml_reader import read_yaml
from torchkeel.roles._errors import OverrideError

READERS = {".yaml": read_yaml, ".yml": read_yaml, ".json": read_json, ".toml": read_toml}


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
        raise OverrideError(str(error), source=source) from None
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
