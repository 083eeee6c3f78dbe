"""Read a command line as `torchx run` does, `.torchxconfig` included."""

import configparser
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchx import specs
from torchx.runner import config
from torchx.specs import builders, finder
from torchx.util.types import to_dict

from torchkeel.roles._errors import OverrideError, explained, suggest
from torchkeel.roles._submission import Submission

_STDIN_KEYS = {
    "component_name": str,
    "component_args": dict,
    "component_args_str": list,
    "scheduler": str,
    "scheduler_args": dict,
    "workspace": str,
    "parent_run_id": str,
    "dryrun": bool,
    "wait": bool,
    "log": bool,
    "tee_logs": bool,
}


@dataclass(frozen=True, slots=True)
class Config:
    """The `.torchxconfig` files. TorchX fixes its own list of folders when it is imported."""

    folders: list[str] = field(default_factory=lambda: [str(Path.home()), str(Path.cwd())])

    def section(self, prefix: str, name: str) -> dict[str, str]:
        with explained(".torchxconfig"):
            return config.get_configs(prefix, name, self.folders)

    def fill(self, submission: Submission, cfg: list[str] | None) -> None:
        """Give the submission the options of `-cfg`, and then those of the files."""
        submission.cfg.update(read_options(submission, cfg))
        with explained(".torchxconfig"):
            for file in config.find_configs(self.folders):
                _check_options(file, submission)
            config.apply(submission.scheduler, submission.cfg, self.folders)

    def app(self, words: list[str], values: dict[str, Any] | None = None) -> specs.AppDef:
        words = words[1:] if words[:1] == ["--"] else words
        name = self.section("cli", "run").get("component")
        if words and not words[0].startswith("-"):
            name, *words = words
        if not name:
            found = f", found {words[0]!r}" if words else ""
            raise OverrideError(
                f"expected a component, such as dist.ddp{found}; see --help for the options"
            )
        own = words[: words.index("--")] if "--" in words else words
        flags = [word for word in own if word.startswith("-") and word != "-"]
        if repeated := sorted({flag for flag in flags if flags.count(flag) > 1}):
            raise OverrideError(f"{name}: {', '.join(repeated)} is given twice; keep one")
        with explained(name):
            try:
                component = finder.get_component(name)
            except finder.ComponentNotFoundException:
                if ":" in name:
                    raise
                remedy = suggest(name, finder.get_components())
                raise OverrideError(f"no component {name!r}; {remedy}") from None
            defaults = self.section("component", name)
            try:
                return builders.materialize_appdef(component.fn, words, defaults, values)
            except SystemExit as end:  # argparse has said why, under the name of `torchx run`
                if end.code != 2:
                    raise
                raise OverrideError(
                    f"{name} refused its arguments; this command's own options go before it"
                ) from None


def read_options(submission: Submission, cfg: list[str] | None) -> dict[str, Any]:
    """The options of `-cfg`. TorchX drops an unknown one, and reads `yes` as false."""
    options, text = submission.options(), ",".join(filter(None, cfg or ()))
    with explained("-cfg"):
        for key, value in to_dict(text).items():
            option = options.get(key)
            if option is None:
                raise submission.no_such_option(key)
            if option.opt_type is bool and value.lower() not in ("true", "false"):
                raise OverrideError(f"-cfg: {key}: expected true or false, found {value!r}")
        return dict(options.cfg_from_str(text))


def _check_options(file: str, submission: Submission) -> None:
    scheduler, options = submission.scheduler, submission.options()
    parser = configparser.ConfigParser()
    parser.optionxform = str  # type: ignore[method-assign,assignment]
    parser.read(file)
    for key in parser.options(scheduler) if parser.has_section(scheduler) else ():
        if options.get(key) is None and key not in parser.defaults():
            raise submission.no_such_option(key, file)


def read_stdin() -> dict[str, Any]:
    """The JSON of the nightly's `torchx run --stdin`."""
    with explained("--stdin"):
        data = json.load(sys.stdin)
    if not isinstance(data, dict):
        raise OverrideError("--stdin: expected a JSON object")
    for key, value in data.items():
        if key not in _STDIN_KEYS:
            raise OverrideError(f"--stdin: no key {key!r}; {suggest(key, _STDIN_KEYS)}")
        if value is not None and not isinstance(value, _STDIN_KEYS[key]):
            raise OverrideError(f"--stdin: {key}: expected a {_STDIN_KEYS[key].__name__}")
    return {key: value for key, value in data.items() if value is not None}
