"""After `attach`, `resume_from_checkpoint=True` is right whenever the last job was killed."""

import functools

import pytest

from integration_tests.state.test_attach import NO_DISPATCH, assert_whole
from integration_tests.state.test_set_epoch import in_a_process
from integration_tests.state.training import Job
from torchkeel.state import attach
from torchkeel.state._attach import position

pytestmark = [pytest.mark.trainers, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def job(tmp_path):
    return lambda trainer, **options: Job(trainer, tmp_path / "run", **options)


@pytest.mark.parametrize("cut", ["trainer_state.json", "torchkeel_position_1.pt"])
def test_trainer_skips_a_checkpoint_that_a_kill_left_half_written(job, cut):
    job = job("transformers", data="stream", options=NO_DISPATCH["transformers"])
    first = job.run(3, resume=True)
    assert "starts afresh" in first.log[0]
    job.run(5, resume=True)
    file = job.folder / "checkpoint-5" / cut
    file.unlink() if "position" in cut else file.write_bytes(file.read_bytes()[:20])
    rest = job.run(resume=True)
    assert "skipped" in rest.log[0]
    assert_whole(job, first, rest)


def test_a_subclass_that_itself_asks_to_resume_gets_the_last_complete_checkpoint(job):
    first = (job := job("transformers", options={"always_resumes": True})).run(3)
    (job.folder / "checkpoint-5").mkdir()
    assert_whole(job, first, job.run())


def test_an_epoch_s_end_needs_each_rank_s_own_generator_and_a_resize_shares_none(job):
    job = job("transformers", options={"own_loader": "drawn"}, epochs=3)
    whole = job.but(folder=job.folder.with_name("whole")).run()
    job.run(8)
    job.run(16, resume=True)
    (job.folder / "checkpoint-16/torchkeel_position_1.pt").unlink()
    again = job.run(16, resume=True)
    assert "lacks the position of rank 1" in again.log[0]
    assert again.batches == [rank[8:16] for rank in whole.batches]
    resized = job.but(world=3).run(17, resume=True)
    assert len({str(rank[0]) for rank in resized.batches}) == 3


def test_a_torn_file_of_random_states_does_not_cost_the_only_checkpoint(job):
    first = (job := job("transformers")).run(3)
    (job.folder / "checkpoint-3/rng_state_1.pth").write_bytes(b"PK")
    assert_whole(job, first, job.run(resume=True))


def test_a_finished_save_that_cannot_be_used_is_refused_and_not_trained_over(job):
    (job := job("transformers", data="stream", options=NO_DISPATCH["transformers"])).run(3)
    (job.folder / "checkpoint-3/torchkeel_position_1.pt").unlink()
    assert "none of its checkpoints is complete" in job.run(resume=True, fails=True).error


def test_a_job_that_could_not_resume_its_optimizer_is_refused_at_its_first_launch(job):
    job = job("transformers", options={"save_only_model": True})
    assert "leave save_only_model out" in job.run(resume=True, fails=True).error


def test_trainer_starts_afresh_after_a_kill_in_its_first_save_and_not_after_a_later_one(job):
    job = job("transformers", options={"save_strategy": "steps", "save_steps": 10})
    (job.folder / "checkpoint-20").mkdir(parents=True)
    assert "none of its checkpoints is complete" in job.run(resume=True, fails=True).error
    (job.folder / "checkpoint-20").rename(job.folder / "checkpoint-10")
    assert_whole(job, job.run(resume=True))


def test_trainer_keeps_the_last_complete_checkpoint_while_a_rank_has_not_saved(job, monkeypatch):
    options = {**NO_DISPATCH["transformers"], "save_total_limit": 1}
    job = job("transformers", data="stream", options=options)
    first, write = job.run(3), position.write
    with monkeypatch.context() as patch:  # The ranks are forked.
        patch.setattr(position, "write", lambda to, rank, saved: rank or write(to, rank, saved))
        patch.setattr(position, "all_arrive", functools.partial(position.all_arrive, patience=0))
        job.run(5, resume=True)
    second = job.run(6, resume=True)
    assert [folder.name for folder in job.folder.glob("checkpoint-*")] == ["checkpoint-6"]
    assert_whole(job, first, second, job.run(resume=True))


@pytest.mark.parametrize(
    ("trainer", "data", "dispatches"),
    [
        ("transformers", "files", True),
        ("transformers", "stream", True),
        ("transformers", "stream", False),
        ("accelerate", "files", False),
    ],
)
def test_a_stream_that_the_script_has_split_too_is_refused(job, trainer, data, dispatches):
    job = job(trainer, data=data, splits=True, options={} if dispatches else NO_DISPATCH[trainer])
    assert "splits that part among the ranks again" in job.run(fails=True).error
    assert job.but(world=1).run().batches[0]


def test_early_stopping_counts_across_a_restart_and_a_stopped_job_stays_stopped(tmp_path):
    def train(folder, patience=3, stop=None):
        import transformers

        class Pause(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                control.should_training_stop |= state.global_step == stop

        options = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "max_steps": 20}
        options |= {"metric_for_best_model": "step", "greater_is_better": False, "use_cpu": True}
        rows = [{"input_ids": [1, 2], "labels": 0}] * 8
        shape = {"vocab_size": 4, "hidden_size": 2, "num_attention_heads": 1}
        config = transformers.BertConfig(**shape, num_hidden_layers=1, intermediate_size=2)
        trainer = transformers.Trainer(
            transformers.BertForSequenceClassification(config),
            transformers.TrainingArguments(tmp_path / folder, **options, report_to=[]),
            train_dataset=rows,
            eval_dataset=rows,
            compute_metrics=lambda _: {"step": trainer.state.global_step},
            callbacks=[Pause(), transformers.EarlyStoppingCallback(patience)],
        )
        attach(trainer)
        return trainer.train(resume_from_checkpoint=True).global_step

    def body():
        assert train("whole") == 4
        assert [train("cut", stop=3), train("cut"), train("cut"), train("cut", 5)] == [3, 4, 4, 6]

    in_a_process("transformers", body)
