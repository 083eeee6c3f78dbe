"""`attach` in real runs. The oracle is the stock trainer, or the run that was not interrupted."""

import importlib
import itertools
import random

import pytest
import torch
from torch.utils.data import DataLoader, WeightedRandomSampler

from integration_tests.harness import run_ranks
from integration_tests.state.training import LAUNCHED, TRAINERS, Job, collate, seen
from torchkeel import state

# These libraries warn about logging, hardware and their own deprecations.
pytestmark = [pytest.mark.trainers, pytest.mark.filterwarnings("ignore")]
NO_DISPATCH = {
    "transformers": {"accelerator_config": {"dispatch_batches": False}},
    "accelerate": {"dispatch_batches": False},
    "lightning": {},
}


@pytest.fixture
def job(tmp_path):
    numbers = itertools.count()
    return lambda trainer, **options: Job(trainer, tmp_path / f"run{next(numbers)}", **options)


def assert_whole(job, *outcomes, padding=0):
    counts = seen(*outcomes)
    assert sorted(counts) == list(itertools.product(range(job.epochs), range(job.size)))
    assert counts.total() - len(counts) <= padding
    if counts.total() > len(counts):
        assert any("padding" in line for outcome in outcomes for line in outcome.log)


def assert_same_run(whole, *parts):
    by_rank = zip(*(part.batches for part in parts), strict=True)
    assert [list(itertools.chain(*each)) for each in by_rank] == whole.batches
    assert [rate for part in parts for rate in part.rates] == whole.rates
    assert parts[-1].weights.equal(whole.weights)


@pytest.mark.parametrize(("first", "second"), [(3, 5), (5, 11), (8, 16)])
@pytest.mark.parametrize("trainer", TRAINERS)
def test_2_to_3_to_1_ranks_reach_the_weights_of_an_uninterrupted_run(job, trainer, first, second):
    whole, job = job(trainer, attach=None, epochs=3).run(), job(trainer, epochs=3)
    runs = [
        job.run(first),
        job.but(world=3, batch=2, accumulation=2, workers=1).run(second, resume=True),
        job.but(world=1, batch=12).run(resume=True),
    ]
    assert_whole(job, *runs)
    assert [len(run.log) for run in runs] == [0, 1, 1]
    assert f"epoch {first // 8}" in runs[1].log[0]
    assert runs[-1].step == whole.step == 24
    assert [rate for run in runs for rate in run.rates] == pytest.approx(whole.rates)
    torch.testing.assert_close(runs[-1].weights, whole.weights)


@pytest.mark.parametrize(
    ("data", "workers", "dispatch"),
    [
        ("files", 0, True),
        ("files", 2, False),
        ("stream", 2, True),
        ("stream", 0, False),
        ("sized", 2, True),
    ],
)
@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_stream_goes_from_2_to_3_to_1_ranks_with_nothing_lost(
    job, trainer, data, workers, dispatch
):
    options = {} if dispatch else NO_DISPATCH[trainer]
    job = job(trainer, data=data, size=101, batch=4, workers=workers, options=options)
    runs = [
        job.run(3),
        job.but(world=3, batch=3, workers=1).run(7, resume=True),
        job.but(world=3, batch=2, accumulation=2).run(14, resume=True),
        job.but(world=1, batch=5, workers=2 - workers).run(resume=True),
    ]
    assert_whole(job, *runs, padding=12)
    assert not any("replaying" in line for run in runs for line in run.log)
    assert not any(run.warnings for run in runs)


@pytest.mark.parametrize(
    ("data", "world", "stop"),
    [
        ("map", 2, 7),
        ("map", 1, 2),
        ("map", 1, 10),
        ("files", 2, 7),
        ("stream", 2, 3),
        ("random", 1, 4),
        ("counts", 1, 7),
    ],
)
@pytest.mark.parametrize("trainer", TRAINERS)
def test_at_an_unchanged_shape_a_resume_repeats_the_run(job, trainer, data, world, stop):
    shape = {"data": data, "size": 77, "batch": 4, "accumulation": 2, "world": world}
    whole, job = (job(trainer, **shape, dropout=0.5, epochs=3) for _ in range(2))
    whole = whole.run()
    assert_same_run(whole, job.run(stop), job.run(resume=True))
    orders = [[ids for e, ids in whole.batches[0] if e == epoch] for epoch in (1, 2)]
    assert data == "stream" or orders[0] != orders[1]


@pytest.mark.parametrize(
    ("trainer", "data", "shape"),
    [
        *((trainer, "map", {"size": 77, "workers": 1}) for trainer in TRAINERS),
        *((trainer, "map", {"size": 77, "world": 1}) for trainer in TRAINERS),
        *((trainer, "random", {"world": 1, "epochs": 3}) for trainer in TRAINERS),
        *((trainer, "random", {"world": 1, "workers": 1}) for trainer in TRAINERS),
        ("transformers", "files", {"size": 77}),
        ("transformers", "map", {"options": {"train_sampling_strategy": "group_by_length"}}),
        ("accelerate", "stream", {"options": {"dispatch_batches": False}, "workers": 2}),
        ("accelerate", "map", {"options": {"split_batches": True}, "size": 77}),
        ("accelerate", "map", {"options": {"dispatch_batches": True}, "size": 77}),
        ("lightning", "files", {"world": 1}),
        ("accelerate", "counts", {}),
        ("transformers", "map", {"workers": 1, "options": {"dataloader_persistent_workers": True}}),
    ],
)
def test_until_a_resume_the_run_is_stocks(job, trainer, data, shape):
    stock, ours = (job(trainer, data=data, dropout=0.5, attach=a, **shape) for a in (None, {}))
    assert_same_run(stock.run(), ours.run())


@pytest.mark.parametrize(
    ("trainer", "scheduler"),
    [("transformers", "lambda"), *itertools.product(TRAINERS[1:], ["lambda", "cosine"])],
)
def test_a_limit_in_epochs_and_its_schedule_follow_the_samples(job, trainer, scheduler):
    job = job(trainer, scheduler=scheduler)
    runs = [
        job.run(2),
        job.but(world=3, batch=8).run(4, resume=True),
        job.but(world=1, batch=6).run(resume=True),
    ]
    assert_whole(job, *runs)
    assert runs[-1].step == 4 + 120 // 6
    done = torch.tensor([0, 12, 24, 48, *range(72, 192, 6)]) / 192
    expected = 1 - done if scheduler == "lambda" else (1 + (done * torch.pi).cos()) / 2
    rates = [rate for run in runs for rate in run.rates]
    assert rates == pytest.approx(
        (expected / 10).tolist(), abs=1e-6 + (scheduler == "cosine") / 180
    )


@pytest.mark.parametrize("trainer", TRAINERS[:2])
def test_an_explicit_max_steps_stays_a_number_of_steps(job, trainer):
    job = job(trainer, epochs=9, options={"max_steps": 9})
    head, tail = job.run(2), job.but(world=3, batch=8).run(resume=True)
    assert (tail.step, len(tail.rates)) == (9, 7)
    assert set(seen(head, tail).values()) == {1}
    assert len(seen(head, tail)) == 2 * 96


@pytest.mark.parametrize("trainer", TRAINERS)
def test_padding_is_reported_and_the_checkpoint_loads_without_us(job, trainer):
    job = job(trainer, epochs=1)
    head, tail = job.run(2), job.but(world=3, batch=5, size=96).run(resume=True)
    assert_whole(job, head, tail, padding=3)
    assert job.but(attach=None).run(resume=True).step == 8 + 2 * (trainer == "accelerate")
    assert "had 96" in job.but(size=97).run(resume=True, fails=True).error


@pytest.mark.parametrize("data", ["map", "stream"])
def test_sft_with_packing(job, data):
    job = job("trl", data=data, batch=2)
    runs = [job.run(3), job.but(world=3).run(12, True), job.but(world=1, batch=5).run(resume=True)]
    assert_whole(job, *runs, padding=16)
    assert not any("replaying" in line for run in runs for line in run.log)


def test_grouping_by_length_survives_an_added_rank(job):
    job = job("transformers", epochs=3, options={"train_sampling_strategy": "group_by_length"})
    runs = [job.run(3), job.but(world=3, batch=4).run(18, True), job.but(world=1).run(resume=True)]
    assert_whole(job, *runs)


@pytest.mark.parametrize("data", ["map", "files"])
def test_fsdp2_through_lightning(job, data):
    whole, job = (job("lightning", data=data, options={"fsdp": True}) for _ in range(2))
    runs = [job.run(3), job.but(world=3, batch=4).run(resume=True)]
    assert_whole(job, *runs, padding=0 if data == "map" else 16)
    if data == "map":
        torch.testing.assert_close(runs[-1].weights, whole.run().weights)


@pytest.mark.parametrize("attach", [{}, None])
def test_a_lightning_epoch_that_should_stop_cut_short_is_finished(job, attach):
    options = {"saves_at": "epoch", "limit_val_batches": 1.0}
    job = job("lightning", options=options)
    head = job.but(attach=attach).run(11)
    told = {} if attach is not None else {"old_world_size": 2, "old_batch_size": 6}
    assert_whole(job, head, job.but(world=3, batch=2, attach=told).run(resume=True))


@pytest.mark.parametrize("trainer", TRAINERS)
def test_looking_at_a_batch_does_not_move_the_position(job, trainer):
    job = job(trainer, peeks=True, size=48, world=1)
    assert_whole(job, job.run(3), job.run(10, resume=True), job.but(world=2).run(resume=True))


@pytest.mark.parametrize(
    ("trainer", "data", "stop", "options"),
    [
        ("transformers", "map", 3, {"dataloader_persistent_workers": True}),
        ("transformers", "map", 4, {"dataloader_persistent_workers": True}),
        ("lightning", "map", 5, {}),
        ("accelerate", "map", 1, {}),
        ("accelerate", "stream", 3, {}),
        ("lightning", "augmented", 5, {}),
    ],
)
def test_workers_draw_the_random_numbers_of_the_uninterrupted_run(
    job, trainer, data, stop, options
):
    shape = {"data": data, "size": 48, "workers": 2, "dropout": 0.5, "options": options}
    whole, job = job(trainer, **shape, attach=None if data == "map" else {}), job(trainer, **shape)
    assert_same_run(whole.run(), job.run(stop), job.run(resume=True))


@pytest.mark.parametrize("stop", [3, 8])
@pytest.mark.parametrize("trainer", TRAINERS[1:])
def test_a_datasets_own_generators_go_on_where_they_were(job, trainer, stop):
    whole, job = job(trainer, data="augmented", attach=None), job(trainer, data="augmented")
    assert_same_run(whole.run(), job.run(stop), job.run(resume=True))


@pytest.mark.parametrize("data", ["map", "stream"])
@pytest.mark.parametrize("stops", [[8], [9], [8, 1]])
def test_gradients_that_are_pending_past_an_epochs_end_are_computed_again(job, data, stops):
    options = {"sync_with_dataloader": False, "by_batches": True, "use_seedable_sampler": True}
    shape = {"data": data, "accumulation": 5, "epochs": 3, "options": options}
    whole, job = job("accelerate", **shape, attach=None).run(), job("accelerate", **shape)
    for number, stop in enumerate(stops):
        job.run(stop, resume=number > 0)
    tail = job.run(resume=True)
    assert [ids for _, ids in tail.batches[0]] == [ids for _, ids in whole.batches[0][5:]]
    assert tail.weights.equal(whole.weights)


def test_a_scheduler_that_deepspeed_steps_needs_the_same_global_batch(tmp_path):
    def run(batch_size, accumulation, action):
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
        state.attach(accelerator)
        accelerator.prepare(DataLoader(range(16), batch_size))
        optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        # As `prepare` does under DeepSpeed.
        accelerator._schedulers.append(DeepSpeedSchedulerWrapper(scheduler, optimizer))
        getattr(accelerator, action)(tmp_path)

    def body(_):
        run(4, 1, "save_state")
        run(2, 2, "load_state")
        with pytest.raises(state.StateError, match="from 4 to 2, and a scheduler that DeepSpeed"):
            run(2, 1, "load_state")

    import accelerate
    from accelerate.utils.deepspeed import DeepSpeedSchedulerWrapper

    run_ranks(body, 1, env=LAUNCHED, start_method="fork")


def test_a_stream_is_refused_if_rank_0_does_not_see_every_ranks_position(job):
    (job := job("accelerate", data="stream", options=NO_DISPATCH["accelerate"])).run(3)
    (job.folder / "torchkeel_position_1.pt").unlink()
    assert "lacks the position of rank 1" in job.run(resume=True, fails=True).error


@pytest.mark.parametrize(
    ("trainer", "data", "stop"),
    [
        ("transformers", "counts", 8),
        ("transformers", "in place", 11),
        ("lightning", "in place", 8),
        ("lightning", "random", 11),
        ("accelerate", "in place", 19),
        ("accelerate", "random", 8),
    ],
)
def test_a_stream_that_moves_on_by_itself_resumes_in_later_epochs(job, trainer, data, stop):
    shape = {"data": data, "size": 48, "world": 1, "epochs": 3}
    whole, job = job(trainer, **shape, attach=None).run(), job(trainer, **shape)
    assert_same_run(whole, job.run(stop), job.run(resume=True))


@pytest.mark.parametrize("stop", [3, 11])
def test_ranks_that_shuffle_a_stream_alike_still_do_with_an_added_rank(job, stop):
    job = job("lightning", data="random", epochs=3, dropout=0.5)
    assert_whole(job, job.run(stop), job.but(world=3, batch=4).run(resume=True))


@pytest.mark.parametrize(("stop", "saves_at"), [(4, "batch"), (8, "batch"), (3, "epoch")])
def test_lightning_validates_as_the_uninterrupted_run_does(job, stop, saves_at):
    options = {"limit_val_batches": 1, "val_check_interval": 0.5, "num_sanity_val_steps": 0}
    shape = {"world": 1, "size": 48, "dropout": 0.5, "options": options | {"saves_at": saves_at}}
    whole, job = job("lightning", **shape, attach=None).run(), job("lightning", **shape)
    head, tail = job.run(stop), job.run(resume=True)
    assert_same_run(whole, head, tail)
    assert tail.validations == [each for each in whole.validations if each[1] >= stop]


def test_a_lightning_save_between_two_optimizer_steps_reaches_the_same_weights(job):
    shape = {"world": 1, "size": 48, "dropout": 0.5, "accumulation": 2}
    whole, job = job("lightning", **shape, attach=None), job("lightning", **shape)
    job.but(options={"by_batches": True}).run(3)
    assert job.run(resume=True).weights.equal(whole.run().weights)


@pytest.mark.parametrize("looks_at", [1, 3, None])
def test_a_pass_inside_a_training_pass_does_not_move_its_position(tmp_path, looks_at):
    def body(_):
        state.attach(accelerator := accelerate.Accelerator(cpu=True))
        model, loader = accelerator.prepare(torch.nn.Linear(1, 1), DataLoader(range(9)))
        trained = []
        for batch in loader:
            list(itertools.islice(loader, looks_at if batch == 0 else 0))
            accelerator.backward(model(batch.float()))
            trained.append(int(batch))
            list(itertools.islice(loader, looks_at))
            if batch == 4:
                accelerator.save_state(tmp_path)
        accelerator.load_state(tmp_path)
        next(held := iter(loader))
        rest = [int(batch) for batch in loader]
        held.close()
        return trained, rest

    import accelerate

    [found] = run_ranks(body, 1, env=LAUNCHED, start_method="fork")
    assert found == (list(range(9)), [5, 6, 7, 8])


def weighted(dataset):
    sampler = WeightedRandomSampler(torch.ones(len(dataset)), len(dataset), replacement=False)
    return DataLoader(dataset, 4, sampler=sampler, collate_fn=collate)


def test_any_sampler_is_saved_in_lightning(job):
    job = job("lightning", options={"loaders": weighted, "reload_dataloaders_every_n_epochs": 1})
    runs = [job.run(3), job.but(world=3).run(11, True), job.but(world=1).run(resume=True)]
    assert_whole(job, *runs)


class MovesOn:
    def __init__(self, size):
        self.size, self.dice = size, random.Random(0)

    def __len__(self):
        return self.size

    def __iter__(self):
        return iter(self.dice.sample(range(self.size), self.size))


def test_a_sampler_that_moves_on_by_itself_gives_the_later_epochs_of_the_first_run(job):
    def loader(dataset):
        return DataLoader(dataset, 6, sampler=MovesOn(len(dataset)), collate_fn=collate)

    whole, job = (job("lightning", epochs=3, options={"loaders": loader}) for _ in range(2))
    assert_same_run(whole.run(), job.run(11), job.run(resume=True))


def two_loaders(dataset):
    return [
        DataLoader(half, 3, shuffle=True, collate_fn=collate)
        for half in (dataset[:48], dataset[48:])
    ]


@pytest.mark.parametrize(
    ("trainer", "data", "options"),
    [
        ("transformers", "map", {"own_loader": "prepared"}),
        ("transformers", "map", {"own_loader": "plain"}),
        ("transformers", "map", {"own_loader": "list"}),
        ("transformers", "map", {"train_sampling_strategy": "batch_rebalance"}),
        ("lightning", "handed", {}),
        ("lightning", "map", {"loaders": two_loaders}),
    ],
)
def test_what_cannot_be_resized_warns_resumes_as_it_was_and_refuses_the_rest(
    job, trainer, data, options
):
    job = job(trainer, data=data, options=options)
    head = job.run(3)
    assert "cannot be resized" in head.warnings[0]
    assert "cannot be resumed on 3" in job.but(world=3).run(resume=True, fails=True).error
    assert_whole(job, head, job.run(resume=True))


@pytest.mark.parametrize(("world", "batch"), [(3, 4), (1, 6)])
@pytest.mark.parametrize("trainer", TRAINERS[:2])
def test_a_stock_checkpoint_of_map_style_data_is_resized(job, trainer, world, batch):
    job = job(trainer, batch=3, accumulation=2, attach=None)
    head, new = job.run(11), job.but(world=world, batch=batch, accumulation=1, attach={})
    for path in job.folder.glob("*/rng_state_1.pth"):
        path.unlink()  # The ranks are not taken from a count of files.
    if trainer == "lightning":
        assert "old_world_size=" in new.run(resume=True, fails=True).error
        new = new.but(attach={"old_world_size": 2, "old_batch_size": 3})
    tail = new.run(resume=True)
    assert_whole(job, head, tail)
    expected = [0.1 * (1 - done / 192) for done in range(132, 192, world * batch)]
    assert tail.rates == pytest.approx(expected)


def test_a_stock_checkpoint_of_a_stream_resumes_only_as_it_was(job):
    job = job("transformers", data="files")
    head = job.but(attach=None).run(11)
    assert "before attach()" in job.but(world=3).run(resume=True, fails=True).error
    assert_whole(job, head, job.run(resume=True))


@pytest.mark.parametrize("data", ["map", "stream"])
def test_skip_first_batches_skips_nothing_more_or_is_refused(job, data):
    job = job("accelerate", data=data)
    head, new = job.run(3), job.but(world=3, batch=4)
    assert_whole(job, head, new.but(options={"skip": "method"}).run(resume=True))
    refused = new.but(options={"skip": "function"}).run(resume=True, fails=True)
    assert "accelerator.skip_first_batches" in refused.error
    refused = new.but(options={"skip": "by hand"}).run(resume=True, fails=True)
    assert "passed over 3 batches" in refused.error


def test_a_stream_that_goes_on_across_limited_epochs_loses_nothing(job):
    job = job("lightning", data="stream", world=1, epochs=4, options={"limit_train_batches": 4})
    runs = [job.run(4), job.run(6, resume=True), job.run(resume=True)]
    assert [index for _, index in seen(*runs).elements()] == list(range(96))


def test_a_state_that_leaves_out_a_buffer_is_replayed_and_later_epochs_are_whole(job):
    job = job("accelerate", data="buffered", world=1)
    assert_whole(job, job.run(5), job.but(world=2).run(resume=True))


def test_a_batch_that_was_taken_and_not_trained_on_comes_again(job):
    def body():
        accelerator = accelerate.Accelerator(cpu=True)
        state.attach(accelerator)
        model, loader = accelerator.prepare(torch.nn.Linear(1, 1), DataLoader(range(9)))
        for batch in loader:
            if batch == 4:
                break
            accelerator.backward(model(batch.float()))
        accelerator.save_state(folder)
        accelerator.load_state(folder)
        return [int(batch) for batch in loader]

    import accelerate

    folder = job("accelerate").folder
    assert run_ranks(lambda _: body(), 1, env=LAUNCHED, start_method="fork") == [[4, 5, 6, 7, 8]]


@pytest.mark.parametrize("every", [3, 8])
def test_lightnings_own_checkpoints_resume(job, every):
    from lightning.pytorch.callbacks import ModelCheckpoint

    job = job("lightning", options={"limit_val_batches": 1.0})
    saver = ModelCheckpoint(job.folder, "last", every_n_train_steps=every)
    saving = {"callbacks": [saver], "enable_checkpointing": True, "max_steps": every}
    head = job.but(options=job.options | saving).run()
    assert_whole(job, head, job.but(world=3, batch=4).run(resume=True))


def test_a_stream_without_dispatch_resumes_as_it_was_after_a_rank_has_run_out(job):
    options = {"dispatch_batches": False}
    whole, job = (job("accelerate", data="files", options=options, dropout=0.5) for _ in range(2))
    assert_same_run(whole.run(), job.run(6), job.run(resume=True))


@pytest.mark.parametrize("data", ["map", "stream"])
def test_trainer_saves_at_the_end_of_an_epoch_and_drops_what_it_is_told_to(job, data):
    options = {"save_strategy": "epoch", "dataloader_drop_last": True, "save_total_limit": 1}
    job = job("transformers", data=data, options=options)
    head = job.but(epochs=1).run()
    middle = job.but(world=3, batch=4, epochs=3).run(15, resume=True)
    tail = job.but(world=1, batch=24, epochs=3).run(resume=True)
    counts, kept = seen(head, middle, tail), 84 if data == "map" else 96  # It drops from no stream.
    assert set(counts.values()) == {1}
    assert [sum(epoch == e for e, _ in counts) for epoch in range(3)] == [96, kept, 96]


def evaluates(rank, folder, resumes):
    import accelerate

    options = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True)
    state.attach(accelerator := accelerate.Accelerator(cpu=True, dataloader_config=options))
    loaders = DataLoader(range(11), 2), DataLoader(range(36), 2, shuffle=True)
    model, held_out, training = accelerator.prepare(torch.nn.Linear(1, 1), *loaders)
    assert isinstance(training, DataLoader)
    if resumes:
        accelerator.load_state(folder)
        gathered = [accelerator.gather_for_metrics(batch) for batch in held_out]
        assert torch.cat(gathered).tolist() == list(range(11))
    seen = []
    for batch in itertools.islice(training, None if resumes else 3):
        accelerator.backward(model(batch.float()[:, None]).sum())
        seen += batch.tolist()
    if not resumes and accelerator.is_main_process:
        next(iter(held_out))
        accelerator.save_state(folder)
    return seen


def test_an_accelerator_that_evaluates_and_saves_on_rank_0_alone(tmp_path):
    importlib.import_module("accelerate")
    options = {"env": LAUNCHED, "start_method": "fork"}
    runs = [run_ranks(evaluates, world, tmp_path, world == 3, **options) for world in (2, 3)]
    assert sorted(itertools.chain(*runs[0], *runs[1])) == list(range(36))


def test_a_stock_accelerate_checkpoint_skips_as_in_stock_only_on_the_same_ranks(job):
    job = job("accelerate", options={"use_seedable_sampler": True, "skip": "method"})
    head = job.but(attach=None).run(3)
    assert "on other ranks" in job.but(world=3).run(resume=True, fails=True).error
    assert_whole(job, head, job.run(resume=True))


def test_a_stock_lightning_checkpoint_of_a_stream_resumes_only_as_it_was(job):
    job = job(
        "lightning", data="stream", world=1, attach={"old_world_size": 1, "old_batch_size": 6}
    )
    head = job.but(attach=None).run(3)
    assert "before attach()" in job.but(batch=4).run(resume=True, fails=True).error
    assert_whole(job, head, job.run(resume=True))
