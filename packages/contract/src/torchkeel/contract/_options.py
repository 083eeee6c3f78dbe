"""What a watch is asked to do, and where its report goes. It does not import torch."""

import json
import os
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from torchkeel.contract._errors import ContractError
from torchkeel.contract._report import Finding, Notes, Report, counted, parse_codes

NOTHING = "nothing was checked, because no torch.optim.Optimizer took a step"


@dataclass(frozen=True, slots=True)
class Options:
    steps: int
    json: str | None
    """An absolute path, since scripts change their directory."""
    ignore: tuple[str, ...]


def parse(steps: object, path: object, ignore: object, place: str) -> Options:
    if not isinstance(steps, int) or isinstance(steps, bool) or steps < 1:
        raise ContractError(f"{place}: expected steps to be 1 or more, found {steps!r}")
    codes = tuple(sorted(parse_codes(ignore, place)))
    if path is None:
        return Options(steps, None, codes)
    if not isinstance(path, str | os.PathLike):
        raise ContractError(f"{place}: expected json to be a path, found {type(path).__name__}")
    target = Path(path).absolute()
    try:
        if target.is_dir():
            raise IsADirectoryError(0, "it is a folder")
        if not _is_stream(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise ContractError(
            f"{place}: cannot write the report to {str(path)!r} ({error.strerror}); name a file "
            "in a folder that you can write to"
        ) from None
    return Options(steps, str(target), codes)


def remove_old_report(path: str | None) -> None:
    """If the job is killed early, an earlier run's report must not pass for its own."""
    if path and not _is_stream(Path(path)):
        with suppress(OSError, ValueError, KeyError, TypeError):
            Verdict.from_json(Path(path).read_text())
            Path(path).resolve().unlink()


def _is_stream(path: Path) -> bool:
    return path.exists() and (not path.is_file() or path.parent == Path("/dev"))


@dataclass(frozen=True, slots=True)
class Verdict:
    """A report, and how many steps it rests on."""

    report: Report
    steps: int

    def to_json(self, *, for_user: bool = False) -> str:
        data = {**asdict(self.report), "steps": self.steps}
        for finding in data["findings"] if for_user else ():
            del finding["seen"]  # The message has it.
        return json.dumps(data)

    @classmethod
    def from_json(cls, text: str) -> "Verdict":
        data = json.loads(text)
        findings = (Finding(**{**f, "names": tuple(f["names"])}) for f in data["findings"])
        return cls(Report(tuple(findings), tuple(data["unchecked"])), data["steps"])

    def show(self) -> None:
        """On stderr, because stdout is the script's."""
        if not self.steps:
            say("\n".join(self.report.unchecked))
            return
        found = counted(len(self.report.findings), "finding")
        say(self.report._text(f"{found} in {counted(self.steps, 'optimizer step')}"))

    def write(self, path: str | Path | None) -> None:
        """Atomically. A failure is reported, and must not end the job."""
        if path is None:
            return
        try:
            if _is_stream(Path(path)):
                with Path(path).open("a") as stream:
                    stream.write(self.to_json(for_user=True) + "\n")
                return
            target = Path(path).resolve()
            partial = target.with_name(f".report-{os.getpid()}.partial")
            partial.write_text(self.to_json(for_user=True) + "\n")
            partial.replace(target)
        except OSError as error:
            say(f"error: could not write the report: {error}")


def note_no_steps(notes: Notes) -> Notes:
    """It is a finding, so that a job that was never seen cannot pass for a healthy one."""
    notes.find("nothing-checked", "")
    notes.skip(NOTHING)
    return notes


def say(text: str) -> None:
    with suppress(OSError, ValueError, AttributeError):  # The script may have closed stderr.
        sys.stderr.write(f"\ntorchkeel-contract: {text}\n")
        sys.stderr.flush()
