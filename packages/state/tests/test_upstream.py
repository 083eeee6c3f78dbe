"""Each private name of torch that we use still does what we take it to do."""

import io

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from packages.state.tests.jobs import as_is
from torchkeel.state import _upstream


def test_the_swapped_worker_info_is_what_a_dataset_sees():
    before = _upstream.swap_worker_info(_upstream.worker_info(1, 3, 7, "dataset"))
    info = get_worker_info()
    assert _upstream.swap_worker_info(before) is info
    assert (info.id, info.num_workers, info.seed, info.dataset) == (1, 3, 7, "dataset")
    assert get_worker_info() is None


class Seeds(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        yield info.seed - info.id, info.id, np.random.random()


def test_the_numpy_seed_is_that_of_a_real_worker():
    drawn = list(DataLoader(Seeds(), None, num_workers=2, collate_fn=as_is))
    assert len(drawn) == 2
    for base_seed, index, value in drawn:
        seed = _upstream.worker_numpy_seed(base_seed, index)
        assert np.random.RandomState(seed).random() == value


def test_the_allow_list_is_torchs_with_the_users_additions():
    name = f"{Seeds.__module__}.Seeds"
    assert "torch._utils._rebuild_tensor_v2" in _upstream.weights_only_globals()
    assert name not in _upstream.weights_only_globals()
    with torch.serialization.safe_globals([Seeds]):
        assert _upstream.weights_only_globals()[name] is Seeds


def test_looking_for_torchscript_leaves_the_buffer_where_it_was():
    torch.save(torch.ones(1), buffer := io.BytesIO())
    buffer.seek(0)
    assert not _upstream.is_torchscript(buffer)
    assert buffer.tell() == 0


def test_a_storage_location_has_the_fields_that_we_read():
    location = _upstream.storage_location("file", 2, 3)
    assert (location.relative_path, location.offset, location.length) == ("file", 2, 3)
