from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from torchkeel import rpc
from torchkeel.rpc._rendezvous import key

SECRET = "a secret that is longer than thirty-two bytes"


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.delenv(key.VARIABLE)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    return tmp_path / "torchkeel/rpc.key"


def test_racing_ranks_agree_on_one_private_file(file):
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(key.find, [None] * 8))) == 1
    assert list(file.parent.iterdir()) == [file]
    assert file.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["", "\n", "\r\n", " \n\n"])
def test_a_key_file_means_the_same_however_it_was_saved(file, encoding, ending):
    key.find(None)
    file.write_bytes((SECRET + ending).encode(encoding))
    assert key.find(None) == key.find(SECRET) == key.find(SECRET.encode())


def test_the_option_beats_the_variable_which_beats_the_file(file, monkeypatch):
    monkeypatch.setenv(key.VARIABLE, SECRET)
    assert key.find(None) == key.find(SECRET) != key.find("short")
    assert not file.exists()


def test_a_readable_or_empty_key_is_refused(file, monkeypatch):
    key.find(None)
    file.chmod(0o644)
    with pytest.raises(rpc.InitError, match="chmod 600"):
        key.find(None)
    monkeypatch.setenv(key.VARIABLE, "")
    with pytest.raises(rpc.InitError, match="expected a secret"):
        key.find(None)


def test_a_key_file_of_the_first_release_gives_the_key_that_it_gave_then(file):
    """The file was made for this test, and guards nothing."""
    file.parent.mkdir()
    file.write_bytes((Path(__file__).parent / "data/released-key-file.txt").read_bytes())
    file.chmod(0o600)
    expected = "c6fc2fe5a7f2dd37026c2a10235ec37e08668167a7f5a9e16afaa7111b24e0a3"
    assert key.find(None).hex() == expected
