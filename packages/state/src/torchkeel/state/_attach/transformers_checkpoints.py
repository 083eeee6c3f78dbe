"""Choose the checkpoint that `resume_from_checkpoint=True` means, in a job that may be killed.

Stock takes the folder with the highest number, and raises if there is none. But Trainer writes a
checkpoint in place, and its ranks do not wait for one another, so that folder may be half written.
"""

import json
import logging
import re
import zipfile
from pathlib import Path

from torchkeel.state._attach import position
from torchkeel.state._errors import StateError

logger = logging.getLogger("torchkeel.state")
STATE_FILE = "trainer_state.json"
"""Trainer writes it last."""


def newest_complete(output: str, first_save: float | None, trust: bool) -> str | None:
    """None if the job has yet to finish a save. `first_save` is that save's step, if known."""
    names = (re.fullmatch(r"checkpoint-(\d+)", path.name) for path in Path(output).glob("*/"))
    found = sorted(((int(name[1]), Path(output, name[0])) for name in names if name), reverse=True)
    for _, folder in found:
        if not (fault := _fault_of(folder, trust)):
            return str(folder)
        logger.warning("torchkeel: skipped %s, since %s", folder, fault)
    if found and not (len(found) == 1 and _is_the_first_save(*found[0], first_save)):
        raise StateError(
            f"the job had trained for {found[0][0]} steps, and none of its checkpoints is complete",
            "save to a file system that all ranks share, or delete them to start afresh",
            output,
        )
    logger.warning("torchkeel: no checkpoint in %s yet, so training starts afresh", output)
    return None


def has_a_torn_rng_file(folder: str, process: int) -> bool:
    """Rank 0 may have finished, and deleted older checkpoints, when this process was killed."""
    file = Path(folder, f"rng_state_{process}.pth")
    return file.exists() and not zipfile.is_zipfile(file)


def _is_the_first_save(step: int, folder: Path, first_save: float | None) -> bool:
    # Older checkpoints are deleted only after a save has finished.
    return step <= first_save if first_save else not _has_finished(folder)


def _has_finished(folder: Path) -> bool:
    try:
        json.loads((folder / STATE_FILE).read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    return True


def _fault_of(folder: Path, trust: bool) -> str | None:
    if not _has_finished(folder):
        return "its save did not finish"
    saved = position.read(folder, trust) if position.exists(folder, 0) else None
    if saved and (missing := position.missing_ranks(position.by_rank(saved, 0))):
        return f"it lacks the position of rank {missing}"
    return None
