import collections
import os
import pickle
import random

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torchdata.stateful_dataloader import StatefulDataLoader

from packages.state.tests.datasets import Counting
from packages.state.tests.jobs import Job, advance, all_rows, reshard_told
from torchkeel.state import StateError, for_dcp, load, parse, reshard, resume, save
from torchkeel.state._values import same

pytestmark = [
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
    pytest.mark.filterwarnings("ignore:TypedStorage is deprecated"),
]


def write(folder, name, values):
    for rank, value in enumerate(values):
        (path := folder / name.format(rank)).parent.mkdir(parents=True, exist_ok=True)
        torch.save(value, path)
    return folder


def names(folder):
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())


def contents(folder):
    return {name: (folder / name).read_bytes() for name in names(folder)}


@pytest.mark.parametrize(
    "name",
    [
        "dataloader_rank_{}.pt",
        "dataloader/dataloader_dp_rank_{}.pt",
        "step_100_RANK{:03}.PTH",
        "mp_rank_00_dp_rank_{}.pt",
        "rank_{}/loader.pt",
        "epoch3-{}.pt",
    ],
)
def test_ranks_come_in_numeric_order_and_keep_their_naming(tmp_path, name):
    states = [{**s, "who": r} for r, s in enumerate(Job(world=12, batch=2).states(1))]
    old = write(tmp_path / "old", name, states)
    assert load(old) == load(*(old / n for n in names(old))) == states
    save(reshard_told(load(old), world_size=2), tmp_path / "new", like=old)
    assert names(tmp_path / "new") == [name.format(0), name.format(1)]


def test_save_alone_writes_a_file_per_rank(tmp_path):
    save(Job().states(2), tmp_path / "new")
    assert names(tmp_path / "new") == [f"dataloader_rank_{rank}.pt" for rank in range(4)]
    assert resume(Job(world=2).loader(0), load(tmp_path / "new")).samples_consumed == 40
    (tmp_path / "new/dataloader_rank_3.pt").unlink()
    with pytest.raises(StateError, match="3 by the number of states, 4 by the state's record"):
        load(tmp_path / "new")


@pytest.mark.parametrize("nested", [False, True])
def test_bionemos_facts_are_checked_and_kept_in_step(tmp_path, nested):
    facts = {"num_workers": 0, "num_ranks": 4}
    values = [({"state": state} if nested else state) | facts for state in Job().states(2)]
    old = write(tmp_path / "old", "dataloader_rank_{}.pt", values)
    save(reshard_told(load(old), world_size=2, num_workers=3), tmp_path / "new", like=old)
    new = torch.load(tmp_path / "new/dataloader_rank_1.pt")
    assert (new["num_ranks"], new["num_workers"]) == (2, 3)
    (old / "dataloader_rank_3.pt").unlink()
    with pytest.raises(StateError, match=r"4.* 3|3.* 4"):
        load(old)


@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        ("recipe_state.pt", lambda s: {"dataloader": s, "w": torch.ones(3)}),
        ("data.pt", lambda s: s),
    ],
)
def test_one_file_for_all_ranks_needs_their_number_and_equal_offsets(tmp_path, name, wrap):
    head, states = Job().run(2)
    old = write(tmp_path / "old", name, [wrap(states[0])])
    with pytest.raises(StateError, match=f"{name}.*old_world_size"):
        reshard_told(load(old), world_size=2)
    with pytest.raises(StateError, match="old_world_size"):
        resume(Job().loader(0), load(old))
    with pytest.raises(StateError, match="one state for all ranks"):
        reshard_told(load(old), world_size=3, old_world_size=4, dataset_size=110, batch_size=4)
    save(reshard_told(load(old), world_size=2, old_world_size=4), tmp_path / "new", like=old)
    [state] = load(tmp_path / "new")
    assert same(torch.load(tmp_path / "new" / name), wrap(state))
    tail, _ = advance(Job(world=2).loaded([state] * 2), None)
    assert sorted(all_rows(head + tail)) == list(range(100))


@pytest.mark.parametrize(
    "wrap",
    [list, lambda s: {"loaders": tuple(s)}, lambda s: {f"rank_{r}": v for r, v in enumerate(s)}],
)
def test_states_gathered_into_one_file_are_ranks(tmp_path, wrap):
    old = write(tmp_path / "old", "all.pt", [wrap(Job().states(2))])
    save(new := reshard_told(load(old), world_size=5), tmp_path / "new", like=old)
    assert torch.load(tmp_path / "new/all.pt") == wrap(new)


def test_several_loaders_need_a_key_and_all_else_stays(tmp_path):
    old = write(tmp_path / "old", "train_dp_rank_{}.pt", Job().states(2))
    write(old, "val_dp_rank_{}.pt", Job().states(1))
    write(old, "model/weights.pt", [Evil(tmp_path)])
    before = contents(old)
    for key in (None, "test"):
        with pytest.raises(StateError, match=r"`key` as one of 'train_dp_rank_\*.pt', 'val_dp"):
            load(old, key=key)
    new = {key: reshard_told(load(old, key=key), world_size=2) for key in ("train", "val")}
    with pytest.raises(StateError, match=r"'val_dp_rank_\*.pt' would be left behind"):
        save(new["train"], tmp_path / "new", like=old, key="train")
    save(new, tmp_path / "new", like=old)
    after = contents(tmp_path / "new")
    assert [name for name in before if before[name] == after.get(name)] == ["model/weights.pt"]
    assert {key: load(tmp_path / "new", key=key) for key in new} == new
    assert contents(old) == before
    assert (old / "model/weights.pt").stat().st_nlink == 1


def test_values_that_datasets_save_are_read_without_trust(tmp_path):
    [state] = Job(world=1).states(1)
    state["dataset_state"] = {
        "numpy": [np.random.get_state(), np.int64(3), np.array(["é"]), np.ones((2, 2), ">f4")],
        "containers": [collections.deque([1], 5), collections.defaultdict(list, a=[1]), {1}],
        "rest": [random.getstate(), torch.get_rng_state(), b"", bytearray(b"x"), frozenset([2])],
    }
    torch.save(state, tmp_path / "a")
    torch.save(state, tmp_path / "b", _use_new_zipfile_serialization=False)
    torch.save({"pickled": pickle.dumps(state)}, tmp_path / "c")
    (tmp_path / "d").write_bytes(pickle.dumps(state, 5))
    for name in "abcd":
        assert same(load(tmp_path / name), [state])


class Evil:
    def __init__(self, folder):
        self.path = str(folder / "ran")

    def __reduce__(self):
        return os.mkdir, (self.path,)


class InsideStorage:
    def __init__(self, value):
        self.value = value

    def __reduce__(self):
        return torch.storage._load_from_bytes, (pickle.dumps(self.value, 2),)


@pytest.mark.parametrize(
    "hide",
    [
        lambda state, evil: {"loader": state, "x": evil},
        lambda state, evil: {"dp_rank_0": pickle.dumps({**state, "x": evil})},
        lambda state, evil: {"loader": state, "x": InsideStorage(evil)},
    ],
)
def test_code_in_a_file_is_named_and_not_run(tmp_path, hide):
    torch.save(hide(Job().states(1)[0], Evil(tmp_path)), tmp_path / "ckpt.pt")
    for path in (tmp_path, tmp_path / "ckpt.pt"):
        with pytest.raises(StateError, match=r"ckpt.pt: loading it needs posix.mkdir.*`trust`"):
            load(path)
    assert not (tmp_path / "ran").exists()


def test_trust_runs_it(tmp_path):
    torch.save({"loader": (state := Job().states(1)[0]), "x": Evil(tmp_path)}, tmp_path / "a.pt")
    assert load(tmp_path / "a.pt", trust=True) == [state]
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "raw",
    [
        pickle.dumps(np.array([None])),
        b"\x80\x02cargparse\nNamespace\nN}U\x01xK\x01s\x86b.",  # Sets an attribute of the class.
        b"\x80\x02ctorch\nTensor\n)RK\x00K\x01s.",  # Writes into a tensor.
        b"\x80\x02c_codecs\nencode\nX\x01\x00\x00\x00aX\x03\x00\x00\x00hex\x86R.",
    ],
)
def test_allowed_names_cannot_be_misused(tmp_path, raw):
    (tmp_path / "a.pkl").write_bytes(raw)
    with pytest.raises(StateError, match="could run code"):
        load(tmp_path / "a.pkl")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "save"), reason="this torch has no TorchScript")
def test_a_torchscript_program_is_not_loaded(tmp_path):
    torch.jit.save(torch.jit.trace(torch.nn.Identity(), torch.ones(1)), tmp_path / "a.pt")
    with pytest.raises(StateError, match="TorchScript"):
        load(tmp_path / "a.pt")


def cut(path):
    path.write_bytes(path.read_bytes()[:300])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: cut(d / "rank_3.pt"), "rank_3.pt: the file is truncated"),
        (lambda d: (d / "rank_3.pt").write_bytes(b""), "rank_3.pt: .* found an empty one"),
        (lambda d: torch.save({}, d / "rank_3.pt"), "rank_3.pt: the state of rank 3 is missing"),
        (lambda d: (d / "rank_1.pt").unlink(), "rank_1.pt: the state of rank 1 is missing"),
        (lambda d: os.link(d / "rank_1.pt", d / "rank_01.pt"), "rank 1 is also in .*rank_01.pt"),
        (lambda d: torch.save(Job().states(3)[0], d / "rank_2.pt"), "rank_2.pt: .*different steps"),
        (lambda d: [cut(path) for path in d.iterdir()], "rank_0.pt: the file is truncated"),
        (lambda d: [torch.save(1, path) for path in d.iterdir()], "no loader state"),
        (lambda d: torch.save({"root": 1, "num_yielded": 1}, d / "rank_0.pt"), "torchdata.nodes"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_file(tmp_path, damage, message):
    damage(write(tmp_path, "rank_{}.pt", Job().states(2)))
    with pytest.raises(StateError, match=message):
        reshard_told(load(tmp_path), world_size=2)


def test_one_ranks_file_is_not_taken_for_all(tmp_path):
    write(tmp_path, "rank_{}.pt", Job().states(2))
    with pytest.raises(StateError, match=r"rank_1\.pt: .* this file was left out"):
        load(tmp_path / "rank_0.pt")
    with pytest.raises(StateError, match="given twice"):
        load(tmp_path / "rank_3.pt", tmp_path / "rank_3.pt")
    with pytest.raises(StateError, match="cannot be read"):
        load(tmp_path / "absent")


def test_one_ranks_file_of_an_elastic_sampler_stands_for_all(tmp_path):
    job = Job(sampler="elastic")
    head, states = job.run(2)
    one = write(tmp_path / "old", "rank_{}.pt", states) / "rank_2.pt"
    save(reshard_told(load(one), world_size=3), tmp_path / "new", like=one)
    tail, _ = advance(job.but(world=3).loaded(load(tmp_path / "new")), None)
    assert sorted(all_rows(head + tail)) == list(range(100))


def test_a_folder_of_steps_is_not_taken_for_ranks(tmp_path):
    for step in (1, 2):
        torch.save(Job().states(step)[0], tmp_path / f"step_{step}00.pt")
    with pytest.raises(StateError, match="the file of one step"):
        load(tmp_path)


def test_distributed_weights_do_not_hide_the_states_below_them(tmp_path):
    dcp.save({"weights": torch.ones(3)}, checkpoint_id=tmp_path, no_dist=True)
    write(tmp_path, "loader/rank_{}.pt", states := Job().states(2))
    assert load(tmp_path) == states


@pytest.mark.parametrize("other", ["validation.pt", "backup/data.pt"])
def test_a_truncated_file_is_not_passed_over_for_another_state(tmp_path, other):
    for name in ("data.pt", other):
        write(tmp_path, name, Job(world=1).states(2))
    cut(tmp_path / "data.pt")
    with pytest.raises(StateError, match=r"data\.pt: the file is truncated"):
        load(tmp_path)


def test_randomly_damaged_bytes_give_only_state_errors(tmp_path):
    raw, rng = pickle.dumps({"loader": Job(world=1, workers=1).states(2)[0]}), random.Random(0)
    refused = 0
    for _ in range(100):
        damaged = bytearray(raw)
        damaged[rng.randrange(len(raw))] = rng.randrange(256)
        (tmp_path / "a.pkl").write_bytes(damaged)
        try:
            reshard(load(tmp_path / "a.pkl"), num_workers=0)
        except StateError:
            refused += 1
    assert refused > 65


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_nothing(tmp_path, error):
    class Failing:
        def __reduce__(self):
            raise error

    states = Job().states(1)
    states[2]["dataset_state"] = Failing()
    with pytest.raises((StateError, KeyboardInterrupt)):
        save(states, tmp_path / "new")
    assert list(tmp_path.iterdir()) == []


def test_nothing_is_overwritten(tmp_path):
    before = contents(write(tmp_path, "rank_{}.pt", Job().states(2)))
    with pytest.raises(StateError, match="already exists"):
        save(reshard_told(load(tmp_path), world_size=2), tmp_path, like=tmp_path)
    assert contents(tmp_path) == before


def titan(states):
    items = {f"dp_rank_{rank}": pickle.dumps(state) for rank, state in enumerate(states)}
    return {**items, "world_size": len(states)}


@pytest.mark.parametrize("world", [2, 5])
def test_a_distributed_checkpoint_is_resharded_without_touching_its_weights(tmp_path, world):
    head, states = Job().run(2)
    saving = {"w": torch.arange(9.0), "dataloader": titan(states), "val": titan(Job().states(1))}
    dcp.save(saving, checkpoint_id=(old := tmp_path / "old"))
    new_states = reshard_told(load(old, key="dataloader"), world_size=world)
    both = {"dataloader": new_states, "val": reshard_told(load(old, key="val"), world_size=world)}
    save(both, new := tmp_path / "new", like=old, link=True)
    assert (new / "__0_0.distcp").samefile(old / "__0_0.distcp")
    assert load(new, key="dataloader") == new_states
    assert load(new, key="val") == both["val"]
    loaders = Job(world=world).loaders()
    for loader in loaders:
        dcp.load(into := {"w": torch.zeros(9), "dataloader": for_dcp(loader)}, checkpoint_id=new)
        assert into["w"].equal(saving["w"])
    assert sorted(all_rows(head + advance(loaders, None)[0])) == list(range(100))
    with pytest.raises(StateError, match=r"resume\(loader, load"):
        dcp.load({"dataloader": for_dcp(Job(world=2).loader(0))}, checkpoint_id=old)


def test_for_dcp_records_the_batch_size_where_the_position_needs_it(tmp_path):
    head, _ = advance([loader := Job(world=1, workers=1, every=4).loader(0)], 6)
    dcp.save({"dataloader": for_dcp(loader)}, checkpoint_id=tmp_path)
    tail, _ = advance(Job(world=2, batch=3).resumed(load(tmp_path)), None)
    assert sorted(all_rows(head + tail)) == list(range(100))


def test_for_dcp_never_guesses_the_rank():
    with pytest.raises(StateError, match="data-parallel `rank`"):
        for_dcp(Job(sampler="sequential").loader(0))
    with pytest.raises(StateError, match="`rank` is 1, but the loader's is 0"):
        for_dcp(Job().loader(0), rank=1)


def test_a_loader_that_dcp_took_apart_is_read_unless_it_is_a_stream(tmp_path):
    job = Job(world=1, sampler="shuffle")
    head, _ = advance([loader := job.loader(0)], 3)
    advance([stream := StatefulDataLoader(Counting(0, 1))], 3)
    dcp.save({"map": loader, "stream": stream}, checkpoint_id=(old := tmp_path / "old"))
    with pytest.raises(StateError, match=r"mixed the fields.*for_dcp"):
        load(old, key="stream")
    save(reshard(load(old, key="map"), num_workers=2), tmp_path / "new", like=old, key="map")
    assert parse(*load(tmp_path / "new", key="map")).num_workers == 2
    dcp.load({"map": (loader := job.but(workers=2).loader(0))}, checkpoint_id=tmp_path / "new")
    assert sorted(all_rows([*head, list(loader)])) == list(range(100))


def test_a_distributed_checkpoint_cannot_point_elsewhere_or_be_incomplete(tmp_path):
    dcp.save({"dataloader": titan(Job().states(2))}, checkpoint_id=tmp_path)
    cut(tmp_path / "__0_0.distcp")
    with pytest.raises(StateError, match=r"__0_0\.distcp: the file is missing, or truncated"):
        load(tmp_path)
    metadata = pickle.loads((tmp_path / ".metadata").read_bytes())
    for info in metadata.storage_data.values():
        info.relative_path = "../other"
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(StateError, match="outside its folder"):
        load(tmp_path)


@pytest.mark.parametrize("path", [None, 3, "a\0b", "x" * 5000], ids=lambda path: repr(path)[:8])
def test_what_cannot_be_a_path_is_refused(tmp_path, path):
    states = Job().states(1)
    for call in (lambda: load(path), lambda: save(states, path)):
        with pytest.raises(StateError, match=r"path|too long"):
            call()
    with pytest.raises(StateError, match="path"):
        save(states, tmp_path / "new", like=[None] if path is None else path)
