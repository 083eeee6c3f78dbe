import shutil

import pytest

from integration_tests.roles.slurm_cluster import SlurmMissing, slurm_cluster


def test_without_slurm_the_cluster_says_what_to_install(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    message = r"found no slurmctld.*apt-get install .*slurm-wlm munge"
    with pytest.raises(SlurmMissing, match=message), slurm_cluster():
        pass
