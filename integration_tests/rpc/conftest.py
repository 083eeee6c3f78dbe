import socket

import pytest


@pytest.fixture
def tcp_url():
    """A port that stays ours: it is bound but not listening, so only rank 0 can bind it too."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"tcp://127.0.0.1:{holder.getsockname()[1]}"


@pytest.fixture(params=["file", "tcp"])
def url(request):
    """None stands for the job's own file."""
    return request.getfixturevalue("tcp_url") if request.param == "tcp" else None
