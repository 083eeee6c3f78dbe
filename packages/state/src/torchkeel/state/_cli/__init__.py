"""The `torchkeel-state` command."""

from torchkeel.state._cli.commands import app


def main() -> None:
    app(prog_name="torchkeel-state")
