"""What a checkpoint does not show is recorded, asked for or refused, and never assumed."""

import stat
from collections import defaultdict
from itertools import islice

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils.data import DistributedSampler, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from packages.state.tests.jobs import Job, advance, all_rows, as_is, reshard_told, rows
from packages.state.tests.test_files import Evil, write
from torchkeel.state import StateError, attach, for_dcp, load, parse, reshard, resume, save, verify
from torchkeel.state._checkpoints import output

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
DATA = range(100)


def recorded(folder, job, steps=2):
    head, _ = advance(loaders := job.loaders(), steps)
    return head, load(write(folder, "rank_{}.pt", [for_dcp(e).state_dict() for e in loaders]))


@pytest.mark.parametrize("sampler", ["distributed", "stateful"])
def test_other_ranks_need_the_order_to_be_said_once(sampler):
    states = Job(sampler=sampler).states(2)
    with pytest.raises(StateError) as refusal:
        reshard(states, world_size=2)
    call = 'reshard(states, world_size=2, sampler="distributed")'
    assert all(word in str(refusal.value) for word in (call, "Lightning", "Accelerate", "attach"))
    facts = {"dataset_size": 100, "batch_size": 5}
    assert not (found := verify(states, states, **facts)).ok
    assert 'sampler="distributed"' in found.assumed
    assert verify(states, states, **facts, sampler="distributed").ok
    again = reshard(reshard(states, world_size=2, sampler="distributed"), world_size=5)
    assert verify(states, again, **facts).ok


def test_a_count_of_files_is_not_the_number_of_ranks(tmp_path):
    found = load(write(tmp_path / "a", "rank_{}.pt", Job().states(2)[:3]))
    for call in (
        lambda **told: resume(Job(world=3).loader(0), found, **told),
        lambda **told: reshard(found, num_workers=1, **told),
        lambda **told: verify(found, found, dataset_size=100, batch_size=5, **told),
    ):
        with pytest.raises(StateError, match=r"old_world_size=3\)"):
            call()
        with pytest.raises(StateError, match="4 by `old_world_size`"):
            call(old_world_size=4)
    save(found, tmp_path / "copy")
    with pytest.raises(StateError, match="old_world_size"):
        reshard(load(tmp_path / "copy"))
    assert resume(Job(world=3).loader(0), list(found)).old_world_size == 3
    beside = [{"loader": state, "world_size": 4} for state in Job().states(2)]
    assert len(reshard(load(write(tmp_path / "b", "rank_{}.pt", beside)))) == 4


def test_one_state_for_all_ranks_is_not_recorded_as_one_rank(tmp_path):
    old = write(tmp_path / "old", "data.pt", Job().states(2)[:1])
    save(moved := reshard(load(old), num_workers=1), tmp_path / "a")
    save(list(moved), tmp_path / "b", like=old)
    for name in "ab":
        with pytest.raises(StateError, match="old_world_size"):
            resume(Job().loader(0), load(tmp_path / name))


@pytest.mark.parametrize("offline", [False, True])
def test_what_for_dcp_saved_needs_no_argument(tmp_path, offline):
    head, states = recorded(tmp_path, Job(epoch=2))
    states = reshard(states, world_size=5) if offline else states
    loaders = Job(world=2).loaders()
    assert [resume(loader, states).epoch for loader in loaders] == [2, 2]
    assert sorted(all_rows(head + advance(loaders, None)[0])) == list(DATA)

    resume(loader := Job().loader(0), states)
    loader.sampler.set_epoch(0)
    with pytest.raises(StateError, match=r"epoch 2, but set_epoch\(0\)"):
        iter(loader)
    with pytest.raises(StateError, match="size is 104, but was 100"):
        resume(Job(size=104).loader(0), states)
    loader.sampler.seed = 9
    with pytest.raises(StateError, match="seed is 9, but was 3"):
        resume(loader, states)
    with pytest.raises(StateError, match="`dataset_size` is 104, but the state records 100"):
        reshard(states, dataset_size=104)


def test_dcp_load_restores_the_epoch_too(tmp_path):
    head, _ = advance([loader := Job(world=1, epoch=2).loader(0)], 3)
    dcp.save({"loader": for_dcp(loader)}, checkpoint_id=tmp_path)
    dcp.load({"loader": for_dcp(loader := Job(world=1).loader(0))}, checkpoint_id=tmp_path)
    assert sorted(all_rows(head) + rows(loader)) == list(DATA)


@pytest.mark.parametrize("sampler", ["distributed", "stateful", "elastic"])
def test_after_the_last_batch_either_epoch_may_follow(tmp_path, sampler):
    job = Job(size=102, sampler=sampler, epoch=1)
    _, states = recorded(tmp_path, job, steps=6)
    for epoch, expected in ((1, [[]] * 2), (2, job.but(world=2, epoch=2).run()[0])):
        loaders = job.but(world=2).resumed(states)
        for loader in loaders:
            loader.sampler.set_epoch(epoch)
        assert advance(loaders, None)[0] == expected


def test_a_short_last_batch_needs_the_size_to_go_to_fewer_ranks():
    states = (job := Job(size=102)).states(6)
    with pytest.raises(StateError, match="`dataset_size`"):
        reshard_told(states, world_size=2)
    moved = reshard_told(states, world_size=2, dataset_size=102)
    assert advance(job.but(world=2).loaded(moved), None)[0] == [[], []]


def test_after_a_full_last_batch_the_need_for_the_size_shows_only_later():
    states = (job := Job(size=97)).states(5)
    moved = reshard_told(states, world_size=2)
    with pytest.raises(StateError, match="reshard with `dataset_size`"):
        verify(states, moved, dataset_size=97, batch_size=5)
    with pytest.raises(StateError, match="again with `dataset_size`"):
        job.but(world=2).resumed(moved)


def test_a_loader_that_delivers_out_of_order_is_not_saved():
    loader = StatefulDataLoader(DATA, num_workers=1, in_order=False)
    with pytest.raises(StateError, match="use in_order=True"):
        for_dcp(loader, rank=0, world_size=1)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_iterator_from_before_the_resume_goes_on_from_it(workers):
    job = Job(world=1, workers=workers, sampler="elastic")
    batches = iter(loader := job.loader(0))
    next(batches)
    resume(loader, job.but(workers=0).states(5))
    assert list(islice(batches, 2)) == job.but(workers=0).run(7)[0][0][5:]
    assert resume(job.loader(0), loader.state_dict()).samples_consumed == 35


class Shuffled:
    def __iter__(self):
        return iter(torch.randperm(100).tolist())


class CountsOnly(StatefulDistributedSampler):
    def __iter__(self):
        self.seed = int(torch.randint(10**9, ()))
        return super().__iter__()


@pytest.mark.parametrize(
    "sampler",
    [
        Shuffled,
        lambda: CountsOnly(DATA, 1, 0),
        lambda: torch.randperm(100).tolist(),
        lambda: RandomSampler(DATA, generator=torch.Generator().manual_seed(0)),
    ],
)
def test_resume_refuses_an_order_that_is_neither_known_nor_saved(sampler):
    _, states = advance([StatefulDataLoader(DATA, 4, sampler=sampler())], 3)
    with pytest.raises(StateError, match=r'not saved.*sampler="repeatable"'):
        resume(StatefulDataLoader(DATA, 4, sampler=sampler()), states)


class WantsItsEpoch(StatefulDistributedSampler):
    """As on torchdata's main branch."""

    def state_dict(self):
        return {**super().state_dict(), "epoch": self.epoch}

    def load_state_dict(self, state):
        self.set_epoch(state["epoch"])
        super().load_state_dict(state)


def test_the_samplers_state_gets_the_epoch_that_later_torchdata_needs():
    def loader():
        sampler = WantsItsEpoch(DATA, 1, 0, seed=3)
        return StatefulDataLoader(DATA, 5, sampler=sampler, collate_fn=as_is)

    head, states = Job(sampler="stateful", epoch=2).run(2)
    resume(online := loader(), states)
    online.sampler.set_epoch(2)
    (offline := loader()).load_state_dict(*reshard_told(states, world_size=1, epoch=2))
    for each in (online, offline):
        assert sorted(all_rows(head) + rows(each)) == list(DATA)
    assert parse(*reshard([offline.state_dict()])).epoch == 3


@pytest.mark.parametrize("world", [2, 8])
def test_other_data_of_the_ranks_is_not_dropped(tmp_path, world):
    def resharded(name, shard):
        values = [{"model": {"w": shard(r)}, "loader": s} for r, s in enumerate(Job().states(2))]
        old = write(tmp_path / name, "rank_{}.pt", values)
        save(reshard_told(load(old), world_size=world), tmp_path / "new", like=old)

    with pytest.raises(StateError, match=r"model\.w differs from rank to rank"):
        resharded("shards", lambda rank: torch.full((2,), rank))
    resharded("replicas", lambda rank: torch.tensor([1, torch.nan]))
    assert len(load(tmp_path / "new")) == world


def test_no_mode_is_widened(tmp_path):
    old = write(tmp_path / "old", "rank_{}/loader.pt", Job().states(2))
    write(old, "model/weights.pt", [torch.ones(1)])
    for path in (old, *old.rglob("*")):
        path.chmod(0o700 if path.is_dir() else 0o600)
    save(reshard_told(load(old), world_size=5), new := tmp_path / "new", like=old)
    modes = {(p.is_dir(), stat.S_IMODE(p.stat().st_mode)) for p in (new, *new.rglob("*"))}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_what_a_killed_run_left_is_removed_and_a_live_runs_is_not(tmp_path, caplog):
    names = (".new.partial-00000000", ".new.partial-11111111", ".other.partial-22222222")
    dead, live, other = (write(tmp_path / name, "rank_{}.pt", [1]) for name in names)
    with output._locked(live):
        save(Job().states(1), tmp_path / "new")
    assert [path.exists() for path in (dead, live, other)] == [False, True, True]
    assert other.name in caplog.text


def test_load_builds_no_tensor_outside_the_state(tmp_path, monkeypatch):
    [state] = Job(world=1, sampler="shuffle").states(2)
    torch.save({"w": [torch.ones(2) for _ in range(9)], "loader": state}, tmp_path / "a.pt")
    built, rebuild = [], torch._utils._rebuild_tensor
    monkeypatch.setattr(
        torch._utils, "_rebuild_tensor", lambda *args: built.append(1) or rebuild(*args)
    )
    [found] = load(tmp_path)
    assert parse(found).sampler.generator.equal(parse(state).sampler.generator)
    assert len(built) == 1


def test_a_state_inside_another_kind_of_dict_is_still_found(tmp_path):
    [state] = Job(world=1).states(2)
    torch.save({"loaders": defaultdict(list, train=state)}, tmp_path / "a.pt")
    assert load(tmp_path) == [state]


def test_a_shortage_of_memory_is_not_called_damage(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("unable to mmap 9 bytes from file: Cannot allocate memory (12)")

    old = write(tmp_path / "old", "rank_{}.pt", states := Job().states(2))
    monkeypatch.setattr(torch, "load", fail)
    with pytest.raises(StateError, match="not enough memory"):
        save(states, tmp_path / "new", like=old)


def test_a_checkpoint_without_a_state_needs_no_trust(tmp_path):
    torch.save(Evil(tmp_path), tmp_path / "args.bin")
    for path in (tmp_path, tmp_path / "args.bin"):
        with pytest.raises(StateError, match="no loader state was found; pass the checkpoint"):
            load(path)
    assert not (tmp_path / "ran").exists()


def test_grain_is_named(tmp_path):
    loader = {"version": 1, "dp_world_size": 1, "dp_rank_0": {"parent": 3}}
    dcp.save({"dataloader": loader}, checkpoint_id=tmp_path / "dcp")
    torch.save({"dataloader": loader}, tmp_path / "a.pt")
    for path in ("dcp", "a.pt"):
        with pytest.raises(StateError, match="Grain"):
            load(tmp_path / path)
    with pytest.raises(StateError, match="Grain"):
        parse(loader)


def test_verify_lists_no_ranks_whole_order(monkeypatch):
    states = Job(sampler="stateful").states(2)
    monkeypatch.delattr(DistributedSampler, "__iter__")
    assert verify(states, reshard_told(states, world_size=2), dataset_size=100, batch_size=5).ok


def test_attach_names_what_it_takes():
    with pytest.raises(StateError, match=r"lightning\.Trainer or an Accelerator, found str"):
        attach("trainer")
