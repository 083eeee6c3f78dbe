import pytest
from torchx import specs

from packages.roles.tests.helper import ddp, job
from torchkeel.roles import Change, OverrideError, diff, package


def build_image():
    raise AssertionError("diff computed a lazy value")


def test_diff_gives_the_old_value_the_new_one_and_its_source(tmp_path):
    file = tmp_path / "prod.yaml"
    file.write_text("t:\n  num_replicas: 3\n  max_retries: 0\n  env: {A: b}\n")
    app = ddp("x", script="t.py", j="2x2", image="old", env={"GONE": "1"})
    layers = [file, "t.env.A=$$", "~t.env.GONE", "t.nproc_per_node=4", "t.slurm.qos=high"]
    lazy = {"t": {"image": build_image, "args+": build_image, "pod.labels.team": "ml"}}
    assert diff(app, *layers, lazy, package(tmp_path, store=tmp_path / "store")) == [
        Change("t", "num_replicas", 2, 3, f"{file}, line 2"),
        Change("t", "env.A", None, "$$", "layer 2"),
        Change("t", "env.GONE", "1", None, "layer 3"),
        Change("t", "nproc_per_node", 2, 4, "layer 4"),
        Change("t", "slurm.qos", None, "high", "layer 5"),
        Change("t", "image", "old", "<lazy build_image>", "layer 6"),
        Change("t", "args", ["x"], ["x", "<lazy build_image>"], "layer 6"),
        Change("t", "pod.metadata.labels.team", None, "ml", "layer 6"),
        Change("t", "min_replicas", 2, 3, f"{file}, line 2"),
        Change("t", "package", None, f"<snapshot of {tmp_path}>", "package"),
    ]
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize(
    "layer",
    [
        "trainer.env.HF_TOKEN=s3cr3t",
        "trainer.env.AWS_SECRET_ACCESS_KEY=s3cr3t",
        "trainer.env.WANDB_API_KEY=s3cr3t",
        "trainer.env.DB=postgres://me:s3cr3t@host/db",
        "trainer.env.URL=https://host/x?a=1&token=s3cr3t",
        "trainer.env.OPTIONS=-v --password s3cr3t",
        "trainer.args+=--api-key=s3cr3t",
        "trainer.args=[--token, s3cr3t]",
        "trainer.args.1=s3cr3t2",
        "~trainer.args.0",
        "trainer.env.X=hf_s3cr3t0123456789abcdef",
        "~trainer.env",
        "trainer.env.URL=https://bucket/a?X-Amz-Signature=s3cr3t",
        "trainer.env.URL=https://maps/a?x=1&key=s3cr3t",
        "trainer.env.DB_PW=s3cr3t",
        "trainer.env.DB=Server=a;Pwd=s3cr3t;Port=1",
        'trainer.env.CONFIG={"api_key": "a s3cr3t"}',
        "trainer.env.HEADER=Authorization: Bearer s3cr3t",
        "trainer.args+=--password=a b&s3cr3t",
        "trainer.args+=run '--password=a s3cr3t' now",
        "trainer.slurm.export=ALL,HF_TOKEN=s3cr3t",
        {"trainer.metadata.db": {"dbPassword": "s3cr3t"}},
        {"trainer.pod.containers.0.env+": {"name": "TOKEN", "value": "s3cr3t"}},
    ],
)
def test_secrets_are_hidden(layer):
    (change,) = diff(job(env={"HF_TOKEN": "s3cr3t-old"}, args=["--token", "s3cr3t-old"]), layer)
    assert "s3cr3t" not in repr(change)


@pytest.mark.parametrize(
    "name",
    ["TOKENIZERS_PARALLELISM", "MAX_TOKENS", "PATH", "PWD", "AUTHOR", "PAD_TOKEN", "HF_TOKEN_PATH"],
)
def test_a_harmless_name_is_shown(name):
    assert diff(job(), f"trainer.env.{name}=x")[0].new == "x"


def test_an_overwritten_value_is_credited_to_the_layer_that_won():
    resource = specs.Resource(1, 2, 3)
    changes = diff(job(), "trainer.resource.gpu=8", {"trainer.resource": resource})
    assert [(c.field, c.new["gpu"], c.source) for c in changes] == [("resource", 2, "layer 2")]


def test_diff_refuses_what_apply_would():
    with pytest.raises(OverrideError, match="min_replicas"):
        diff(ddp(script="t.py", j="2:4x1"), "t.num_replicas=1")
