"""Follow docs/tutorial.md as a reader would: run its commands, and make its edit.

Every line of output that the page shows must be printed, where `...` stands for any text.
"""

import hashlib
import os
import re
import shutil
import socket
import sys
from pathlib import Path

import pytest
import torch

from integration_tests.harness import run_command

DOCS = Path(__file__).parents[1] / "docs"
SCRIPTS = DOCS / "examples/tutorial"
PAGE = (DOCS / "tutorial.md").read_text()
ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    # The page's launchers meet on loopback, at a port that no other test has.
    "PET_RDZV_BACKEND": "c10d",
    "PET_RDZV_ENDPOINT": "127.0.0.1:0",
    "PET_LOCAL_ADDR": "127.0.0.1",
    "CUDA_VISIBLE_DEVICES": "",
}
SLURM_STUBS = {
    "scontrol": '[ "$*" = "show hostnames node[1-2]" ] && printf "127.0.0.1\\n127.0.0.2\\n"',
    "srun": 'while [[ $1 == --* ]]; do shift; done\n"$@" & other=$!\n"$@" && wait $other',
}


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```$", PAGE, re.M | re.S)


def assert_printed(shown, output):
    for line in shown.splitlines():
        pattern = ".*".join(map(re.escape, line.split("...")))
        assert re.search(f"^{pattern}$", output, re.M), f"{line!r} is not in:\n{output}"


class Reader:
    def __init__(self, folder):
        self.folder, self.blocks = folder, blocks("console")
        shutil.copytree(SCRIPTS, folder, dirs_exist_ok=True)
        (folder / "bin").mkdir()
        for name, body in SLURM_STUBS.items():
            (folder / "bin" / name).write_text(f"#!/bin/bash\n{body}\n")
            (folder / "bin" / name).chmod(0o755)

    def run(self, command, **env):
        path = [str(self.folder / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]
        env |= {**ENVIRONMENT, "PATH": os.pathsep.join(path), "TMPDIR": str(self.folder)}
        argv = ["bash", "-ec", f"exec 2>&1\n{command}"]
        done = run_command(argv, cwd=self.folder, env=env, timeout=600, check=False)
        print(f"$ {command}\n{done.stdout}")
        return done

    def next_block(self, code=0):
        lines = self.blocks.pop(0).splitlines()
        done = self.run("\n".join(line[2:] for line in lines if line.startswith("$ ")))
        assert done.returncode == code
        assert_printed("\n".join(line for line in lines if not line.startswith("$ ")), done.stdout)
        return done.stdout

    def edit(self):
        script = self.folder / "train.py"
        for diff in blocks("diff"):
            lines = diff.splitlines()
            old, new = ("\n".join(line[1:] for line in lines if line[:1] != skip) for skip in "+-")
            assert script.read_text().count(old) == 1
            script.write_text(script.read_text().replace(old, new))

    def weights(self, step):
        return self.folder / f"out/checkpoint-{step}/model.safetensors"

    def kill_a_save(self, step):
        self.weights(step).parent.mkdir()
        self.weights(step).write_bytes(b"cut short")
        self.weights(step).with_name("trainer_state.json").write_text('{"epoch": ')


def rows(output):
    found = re.findall(r"step \d+, rank \d+: rows \[(\d+), (\d+)\]", output)
    return sorted(int(row) for batch in found for row in batch)


def digest(file):
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def unchanged(file):
    """The tensors that are still those of the pretrained model."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    pretrained = hf_hub_download(
        "distilbert/distilgpt2", "model.safetensors", local_files_only=True
    )
    old, new = load_file(pretrained), load_file(file)
    return {name for name, value in new.items() if torch.equal(value, old[name].to(value.dtype))}


@pytest.fixture
def reader(tmp_path):
    yield Reader(tmp_path)
    shutil.rmtree(tmp_path / "out", ignore_errors=True)  # A checkpoint is a gigabyte.


def test_the_page_quotes_the_scripts_as_they_are():
    scripts = [file.read_text() for file in SCRIPTS.iterdir() if file.is_file()]
    quoted = [*blocks("python"), *blocks("bash")]
    assert quoted
    assert [block for block in quoted if not any(block in script for script in scripts)] == []


@pytest.mark.trainers
@pytest.mark.timeout(2400)
def test_each_step_of_the_tutorial_does_what_the_page_says(reader):
    reader.next_block()

    assert rows(reader.next_block()) == list(range(24))
    uninterrupted = digest(reader.weights(6))
    assert unchanged(reader.weights(6)) == set()

    [line] = set(re.findall(r"cause: own-code at .*hang\.py:(\d+)", reader.next_block()))
    assert "time.sleep" in (SCRIPTS / "hang.py").read_text().splitlines()[int(line) - 1]
    assert digest(reader.weights(6)) == uninterrupted

    reader.kill_a_save(9)
    assert rows(reader.next_block()) == list(range(12, 18))

    reader.edit()
    assert rows(reader.next_block()) == list(range(24))
    reader.kill_a_save(9)
    assert rows(reader.next_block()) == list(range(24, 30))

    report = reader.next_block(code=1)
    still = unchanged(reader.weights(6))
    [(listed, more)] = re.findall(
        r"never-updated\n  names: (.*?)\sand\s+(\d+)\s+more", report, re.S
    )
    names = set(listed.replace(",", " ").split())
    assert (names <= still, len(names) + int(more)) == (True, len(still))
    assert reader.blocks == []

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    slurm = {"JOB_NODELIST": "node[1-2]", "JOB_NUM_NODES": "2", "JOB_ID": "7"}
    slurm |= {"CPUS_PER_TASK": "1", "GPUS_ON_NODE": "1"}
    done = reader.run(
        "rm -r out\nbash train.sbatch --save-every 6",
        PORT=str(port),
        **{f"SLURM_{name}": value for name, value in slurm.items()},
    )
    assert (done.returncode, rows(done.stdout)) == (0, list(range(24)))
    assert_printed(*blocks("text"), done.stdout)
    assert digest(reader.weights(6)) == uninterrupted
