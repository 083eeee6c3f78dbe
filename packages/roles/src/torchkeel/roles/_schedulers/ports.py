"""Give each local job a rendezvous port of its own.

Two jobs on torchrun's default port share one store, so one hangs or dies when the other ends.
"""

import re
import socket
from typing import Any

from torchkeel.roles._errors import Invalid
from torchkeel.roles._launch import torchrun
from torchkeel.roles._launch.command import Command

_DEFAULTS = (None, "29400", "29500")
_THIS_MACHINE = re.compile(r"(\$\S+:=localhost\}|localhost|127\.0\.0\.1)(?::([0-9]+))?")


def separate(dryrun_info: Any, replicas: list[Any], launcher: str) -> None:
    """Change the `args` and `env` of these replicas. The roles of one request share their ports."""
    chosen: dict[str | None, str] = vars(dryrun_info).setdefault("_torchkeel_ports", {})

    def port_for(asked: str | None) -> str:
        if asked not in chosen:
            chosen[asked] = _free_port() if asked in _DEFAULTS else _unused(str(asked))
        return chosen[asked]

    for replica in replicas:
        if replica.env.get("MASTER_PORT") in _DEFAULTS[1:]:
            replica.env["MASTER_PORT"] = port_for(replica.env["MASTER_PORT"])
        command = Command(replica.args[0], tuple(replica.args[1:]), launcher)
        try:
            command.torchrun()
        except Invalid:
            continue

        def setting(name: str, command: Command = command, env: Any = replica.env) -> str | None:
            found = torchrun.option(command, name)
            return env.get(f"PET_{name.upper()}") if found is None else found

        endpoint, port = setting("rdzv_endpoint"), setting("master_port")
        if setting("standalone") is not None:
            continue
        if endpoint:
            if (local := _THIS_MACHINE.fullmatch(endpoint)) and local[2] != "0":
                endpoint = f"{local[1]}:{port_for(local[2])}"
                command = torchrun.with_option(command, "rdzv_endpoint", endpoint, quote=False)
        elif (port or "1").isdigit() and _THIS_MACHINE.fullmatch(
            setting("master_addr") or "localhost"
        ):
            if setting("rdzv_backend") == "c10d":
                command = torchrun.with_option(
                    command, "rdzv_endpoint", f"localhost:{port_for(None)}"
                )
            else:
                command = torchrun.with_option(command, "master_port", port_for(port))
        replica.args = [command.entrypoint, *command.args]


def _free_port() -> str:
    """A port left in TIME_WAIT: for a minute no other caller is given it, yet torch may listen."""
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname(), timeout=10),
    ):
        server.accept()[0].close()
        return str(server.getsockname()[1])


def _unused(port: str) -> str:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", int(port)))
        except (OSError, OverflowError):
            raise Invalid(
                f"the rendezvous port {port} is in use on this machine; choose another with "
                "port_map.c10d, or 29500 to be given a free one"
            ) from None
    return port
