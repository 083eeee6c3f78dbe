import copy
import dataclasses
import pickle
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torchx import specs

from packages.roles.tests.helper import job
from torchkeel import roles
from torchkeel.roles import OverrideError, apply

BIND = specs.BindMount("/a", "/b")


def trainer(*layers, **fields):
    return apply(job(**fields), *layers).roles[0]


def test_the_public_names_are_these():
    names = "Change Collected Layer OverrideError Snapshot apply apply_async defer diff gc package"
    assert roles.__all__ == [*names.split(), "run", "snapshot", "wait"]


@pytest.mark.parametrize(
    ("assignment", "field", "expected"),
    [
        ("name=other", "name", "other"),
        ("image=repo:1.10", "image", "repo:1.10"),
        ("entrypoint=bash", "entrypoint", "bash"),
        ("num_replicas=4", "num_replicas", 4),
        ("min_replicas=1", "min_replicas", 1),
        ("min_replicas=null", "min_replicas", None),
        ("max_retries=3", "max_retries", 3),
        ("retry_policy=replica", "retry_policy", specs.RetryPolicy.REPLICA),
        ("args=[--lr, 1.10, no]", "args", ["--lr", "1.10", "no"]),
        ("args+=[a b], c", "args", ["[a b], c"]),
        ("env.a.b=c=d", "env", {"a.b": "c=d"}),
        ("env={A: 0755}", "env", {"A": "0755"}),
        ("metadata.k8s.io/x=1", "metadata", {"k8s.io/x": "1"}),
        ("port_map.a.b=80", "port_map", {"a.b": 80}),
        ("resource.gpu=8", "resource", specs.Resource(-1, 8, -1)),
        ("resource.devices.a.com/b=2", "resource", specs.Resource(-1, -1, -1, {}, {"a.com/b": 2})),
        ("resource=gpu.small", "resource", specs.resource(h="gpu.small")),
        ("mounts+=type=bind,src=/a,dst=/b", "mounts", [BIND]),
        ("mounts=type=bind,src=/a,dst=/b,readonly=false", "mounts", [BIND]),
        ("mounts+={type: bind, src: /a, dst: /b}", "mounts", [BIND]),
        ("mounts=[{src_path: /a, dst_path: /b}]", "mounts", [BIND]),
        ("mounts+={src: v, dst_path: /b}", "mounts", [specs.VolumeMount("v", "/b")]),
    ],
)
def test_an_assignment_takes_its_fields_type(assignment, field, expected):
    role = trainer(f"trainer.{assignment}")
    assert type(role) is specs.Role
    assert role == dataclasses.replace(job().roles[0], **{field: expected})
    assert type(getattr(role, field)) is type(expected)


def test_a_field_that_torchx_adds_needs_no_release():
    @dataclasses.dataclass
    class Quota:
        weight: float
        burst: bool = False

    @dataclasses.dataclass
    class Future(specs.Role):
        quota: Quota | None = None
        zones: list[int] = dataclasses.field(default_factory=list)

    app = specs.AppDef("job", [Future("a", "image")])
    role = apply(app, {"a": {"quota": {"weight": "0.5", "burst": "yes"}}}, "a.zones+=3").roles[0]
    assert (role.quota, role.zones) == (Quota(0.5, True), [3])
    with pytest.raises(OverrideError, match="needs 'weight'"):
        apply(app, "a.quota.burst=true")


def test_the_input_and_the_shared_default_resource_are_untouched():
    app = job(env={"A": "1"}, mounts=[copy.copy(BIND)])
    before = copy.deepcopy(app)
    new = apply(app, "trainer.resource.gpu=8", "trainer.env.A=2", "trainer.mounts.0.read_only=1")
    assert app == before
    assert (new.roles[1].resource.gpu, specs.NULL_RESOURCE.gpu) == (-1, -1)
    assert new.roles[0].mounts[0].read_only is True


def test_roles_share_nothing_with_each_other_or_the_layer():
    layer = {"*": {"resource": specs.Resource(1, 1, 1), "metadata.x": {"a": [1]}}}
    first, second = apply(job(), layer, "trainer.resource.gpu=2").roles
    first.metadata["x"]["a"].append(2)
    assert (second.resource.gpu, second.metadata) == (1, {"x": {"a": [1]}})
    assert layer == {"*": {"resource": specs.Resource(1, 1, 1), "metadata.x": {"a": [1]}}}


def test_mappings_merge_lists_are_replaced_and_later_layers_win():
    role = trainer(
        {"*": {"env": {"B": "2", "C": 3}, "args": ["b"], "metadata": {"m": {"y": 2}}}},
        {"trainer.env.B": Path("/x"), "t*": {"args+": ["c", "d"], "~env.A": None}},
        env={"A": "1", "KEPT": "1"},
        args=["a"],
        metadata={"m": {"x": 1}},
    )
    assert role.env == {"KEPT": "1", "B": "/x", "C": "3"}
    assert (role.args, role.metadata) == (["b", "c", "d"], {"m": {"x": 1, "y": 2}})


def test_a_mapping_merges_into_a_mount():
    (mount,) = trainer({"trainer.mounts.0": {"read_only": True}}, mounts=[BIND]).mounts
    assert mount == specs.BindMount("/a", "/b", read_only=True)


def test_deleting_removes_a_key_or_item_and_resets_a_field():
    deletions = ("~*.env.A", "~trainer.args.0", "~trainer.max_retries")
    role = trainer(*deletions, env={"A": "1"}, args=["a", "b"], max_retries=3)
    assert (role.env, role.args, role.max_retries) == ({}, ["b"], 0)


def test_a_name_with_dots_or_brackets_is_matched_against_the_roles():
    app = specs.AppDef("job", [specs.Role(name, "") for name in ("a", "a.env", "v1.2", "x[0]")])
    layers = ("a.env.env.K=1", "a.env.L=2", {"v1": {"2": {"image": "i"}}}, "x[0].image=j")
    new = apply(app, *layers, "v*.2.env.M.N=3").roles
    assert [(role.env, role.image) for role in new] == [
        ({"L": "2"}, ""),
        ({"K": "1"}, ""),
        ({"M.N": "3"}, "i"),
        ({}, "j"),
    ]


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ("traner.image=x", "did you mean 'trainer'.*'trainer', 'reader'"),
        ("w*.image=x", "no role matches 'w\\*'.*'trainer', 'reader'"),
        ("env.A=1", "put a role or '\\*' before the field"),
        ("trainer.num_replica=2", "did you mean 'num_replicas'"),
        ("trainer.gpus=2", "did you mean 'resource.gpu'"),
        ("trainer.nnodes=2", "did you mean 'num_replicas'"),
        ("trainer.resource.memmb=2", "did you mean 'memMB'"),
        ({"*": {"resource": {"gpus": 1}}}, "trainer.resource.gpus: .*did you mean 'gpu'"),
        ("trainer.num_replicas=two", "trainer.num_replicas: expected an int, found 'two'"),
        ({"trainer.num_replicas": True}, "expected an int, found True"),
        ({"trainer.num_replicas": 2.5}, "expected an int, found 2.5"),
        ("trainer.num_replicas=0", "1 or more"),
        ("trainer.min_replicas=2", "at most num_replicas"),
        ("trainer.port_map.a=70000", "a port"),
        ("trainer.retry_policy=never", "REPLICA, APPLICATION"),
        ("trainer.resource=gpu.smal", "did you mean `gpu.small`"),
        ("trainer.args=--lr", "expected a list.*\\+= appends"),
        ("trainer.args.3=x", "a position below 0"),
        ("trainer.image+=x", "expected a list to append to"),
        ("trainer.image.tag=x", "a plain value has no fields"),
        ("trainer.env.=x", "expected a key"),
        ("trainer.env.A=a\0b", "NUL"),
        ({"trainer.env.A": 1.10}, "expected a str, found 1.1; quote it"),
        ({"trainer.env.A": None}, "put ~ before"),
        ({"trainer.env": {"A=B": "1"}}, "without '='"),
        ("trainer.mounts+=/a:/b", "type=bind,src=/a,dst=/b"),
        ("trainer.nproc_per_node=2", "a role that runs torchrun"),
        ("trainer.name=reader", "two roles"),
        ("~*.env.MISSING", "no key 'MISSING'"),
        ("~trainer.image", "no default"),
        ("~trainer.env.A=1", "expected no value"),
        ("trainer.env.A = 1", "no space"),
        ("trainer.image", "expected ROLE.PATH=VALUE"),
        ("trainer=x", "expected a field"),
        ("prod.yaml", "as a Path"),
        (["trainer.image=x"], "unpack it"),
        ({None: 1}, "expected text as a key"),
    ],
)
def test_bad_input_names_its_cause(layer, message):
    with pytest.raises(OverrideError, match=message):
        apply(job(), layer)


@pytest.mark.parametrize("field", ["metadata", "env", "args"])
def test_a_value_that_holds_itself_is_refused(field):
    loop = {}
    loop["again"] = loop
    with pytest.raises(OverrideError, match="nested more than"):
        apply(job(), {"trainer": {field: loop}})


def test_an_error_carries_its_place_through_pickle_and_escapes_the_terminal():
    with pytest.raises(OverrideError) as caught:
        apply(job(), "trainer.image=x", "trainer.port_map.\x1b[2J=x")
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.role, error.field, error.source) == ("trainer", "port_map.\x1b[2J", "layer 2")
    assert str(error) == str(caught.value)
    assert "\x1b" not in str(error)


PIECES = ["$", "$$", "{", "}", "app_id", "replica_id", "${replica_id}", "x", " ", "é", "(", "'"]


@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_only_a_braced_macro_expands(text):
    nested = {"a": [text, {"b": text}, [text]]}
    role = trainer({"trainer": {"env.A": text, "args+": text, "metadata.m": nested}})
    seen = specs.macros.Values("", "ID", "7", "").apply(role)
    wanted = text.replace("${replica_id}", "7").replace("${app_id}", "ID")
    assert (seen.env["A"], seen.args, seen.metadata["m"]["a"][0]) == (wanted, [wanted], wanted)
    assert seen.metadata["m"]["a"][1]["b"] in (wanted, text)
    assert seen.metadata["m"]["a"][2] == [text]


def test_applying_again_escapes_nothing_twice_and_spares_the_components_macros():
    once = apply(job(env={"OWN": "$replica_id"}), "trainer.env.A=$$")
    seen = specs.macros.Values("", "", "7", "").apply(apply(once, "trainer.env.B=1").roles[0])
    assert seen.env == {"OWN": "7", "A": "$$", "B": "1"}
