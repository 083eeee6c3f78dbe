import re
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from packages.roles.tests.helper import ddp, request, single
from torchkeel.roles import OverrideError, apply

COUNT = st.integers(1, 4)
ARGS = st.lists(st.sampled_from(["--nnodes", "3", "a b", "it's", "", "-c", "${app_id}", ";"]))


def script(app):
    return app.roles[0].args[-1]


@given(COUNT, COUNT, COUNT, ARGS, ARGS, st.sampled_from(["c10d", "static"]), st.booleans())
def test_overrides_give_what_the_component_builds(old, new, nproc, args, more, backend, module):
    options = {"rdzv_backend": backend, "rdzv_port": 1234}
    options |= {"m": "pkg.train"} if module else {"script": "train.py"}
    layers = [f"train.num_replicas={new}", f"*.nproc_per_node={nproc}"]
    found = apply(ddp(*args, j=f"{old}x2", **options), *layers, *(f"*.args+={a}" for a in more))
    assert found == ddp(*args, *more, j=f"{new}x{nproc}", **options)


@pytest.mark.parametrize(
    ("before", "layer", "after"),
    [
        ("2:4x1", {"num_replicas": 8}, "2:8x1"),
        ("1:4x1", {"num_replicas": 1}, "1:1x1"),
        ("2:4x1", {"min_replicas": 3}, "3:4x1"),
        ("1x1", {"min_replicas": 2, "num_replicas": 4}, "2:4x1"),
        ("2:4x1", {"min_replicas": 1, "num_replicas": 1}, "1x1"),
        ("4x1", {"num_replicas": lambda: 2}, "2x1"),
        ("1x1", {"min_replicas": 2, "num_replicas": lambda: 3}, "2:3x1"),
    ],
)
def test_an_elastic_role_keeps_its_minimum(before, layer, after):
    assert apply(ddp(script="t.py", j=before), {"t": layer}) == ddp(script="t.py", j=after)


def test_shrinking_below_the_minimum_is_refused():
    with pytest.raises(OverrideError, match=r"t\.num_replicas: .*min_replicas \(2\)"):
        apply(ddp(script="t.py", j="2:4x1"), "t.num_replicas=1")


@pytest.mark.parametrize("name", ["torchkeel-run", "/opt/bin/launch"])
def test_a_launcher_replaces_torchrun_and_later_layers_still_reach_it(name):
    app = apply(apply(ddp(script="t.py"), f"t.launcher={name}"), "t.num_replicas=2", "t.args+=x")
    expected = script(ddp("x", script="t.py", j="2x2"))
    assert script(app) == expected.replace("torchrun", name, 1)
    assert script(apply(app, "~t.launcher")) == expected
    assert apply(single("torchrun", "t.py"), f"*.launcher={name}") == single(name, "t.py")


def test_a_launcher_is_one_name_for_a_torchrun_role():
    with pytest.raises(OverrideError, match="expected a command's name"):
        apply(ddp(script="t.py"), "t.launcher=a; b")
    with pytest.raises(OverrideError, match="a role that runs torchrun"):
        apply(single("python", "t.py"), "*.launcher=torchkeel-run")


@pytest.mark.parametrize(
    "app",
    [
        ddp(script="t.py", j="2x1"),
        single("torchrun", "--nnodes=2", "--master-port=29500", "t.py", num_replicas=2),
        single("sh", "-c", "torchrun --nnodes 2 --rdzv-backend c10d t.py", num_replicas=2),
    ],
)
def test_each_local_job_gets_a_port_of_its_own_for_all_its_replicas(app):
    applied, ports = apply(app), []
    for _ in range(2):
        (replicas,) = request(applied, "local_cwd").role_params.values()
        ports += {re.search(r"[:= ](\d{4,5}) ", " ".join(each.args))[1] for each in replicas}
    assert len(ports) == len({*ports} - {"29500"}) == 2


def test_a_chosen_port_is_kept_or_refused_while_it_is_in_use():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        app = apply(ddp(script="t.py", j="2x1"), f"t.port_map.c10d={port}")
        with pytest.raises(OverrideError, match=f"port {port} is in use"):
            request(app, "local_cwd")
    assert f":{port} " in request(app, "local_cwd").role_params["t"][0].args[2]


def test_args_means_the_scripts_arguments():
    app = ddp("--lr", "1", "x y", script="t.py")
    assert apply(app, "t.args=[-c, a.yaml]") == ddp("-c", "a.yaml", script="t.py")
    assert apply(app, "t.args.1=2") == ddp("--lr", "2", "x y", script="t.py")
    assert apply(app, "~t.args.0") == ddp("1", "x y", script="t.py")
    assert apply(app, "~t.args") == ddp(script="t.py")
    assert apply(app, "t.args=[--nnodes, 3]") == ddp("--nnodes", "3", script="t.py")


def test_a_whole_new_command_replaces_torchrun():
    app = ddp(script="t.py")
    assert apply(app, "t.entrypoint=bash", "t.args=[-c, env]").roles[0].args == ["-c", "env"]
    assert script(apply(app, "t.args=[-c, torchrun u.py]")) == "torchrun u.py"


def test_another_shell_still_leads_to_the_script():
    found = apply(ddp(script="t.py"), "t.entrypoint=/bin/bash", "t.args+=x")
    assert script(found).endswith("t.py x")


def test_the_rendezvous_follows_its_port():
    found = apply(ddp(script="t.py", j="2x1"), "t.port_map.c10d=1234")
    assert found == ddp(script="t.py", j="2x1", rdzv_port=1234)


def test_restarts_go_to_torchrun_and_not_to_the_script():
    found = apply(
        apply(ddp("--max_restarts", "9", script="t.py"), "t.max_restarts=1"), "t.max_restarts=3"
    )
    assert script(found).startswith("torchrun --max_restarts 3 --rdzv_backend")
    assert script(found).endswith("t.py --max_restarts 9")


def test_a_glob_gives_torchrun_fields_to_the_roles_that_have_them():
    app = ddp(script="t.py", j="1x1")
    app.roles += single("python", "x.py").roles
    assert apply(app, "*.nproc_per_node=3").roles == [
        *ddp(script="t.py", j="1x3").roles,
        app.roles[1],
    ]


def test_a_glob_that_misses_the_scripts_name_lists_the_roles():
    with pytest.raises(OverrideError, match="the app's roles: 'finetune'"):
        apply(ddp(script="src/finetune.py"), "train*.num_replicas=2")


@pytest.mark.parametrize(
    "template",
    [
        ["torchrun", "--nnodes={n}", "--nproc-per-node", "{p}", "t.py", "--nnodes=2", "{more}"],
        [
            "python",
            "-m",
            "torch.distributed.run",
            "--nnode",
            "{n}",
            "--nproc={p}",
            "-m",
            "t",
            "{more}",
        ],
        [
            "sh",
            "-ec",
            "cd /x && A=$(a b) exec torchrun \\\n --nnodes {n} "
            "--nproc_per_node={p} t.py {more} >log 2>&1 | cat # torchrun",
        ],
        [
            "env",
            "A=1",
            "bash",
            "-c",
            'echo torchrun; /opt/torchrun --nnodes {n} --nproc_per_node {p} "$D/t.py" {more}; ls',
        ],
    ],
)
def test_a_hand_written_command_is_edited_in_place(template):
    def app(n, p, more):
        words = [w.replace(" {more}", f" {more}".rstrip()) for w in template]
        return single(*filter(None, (w.format(n=n, p=p, more=more) for w in words)), num_replicas=n)

    layers = ("main.num_replicas=3", "main.nproc_per_node=gpu", "main.args+=x")
    assert apply(app(2, 1, ""), *layers) == app(3, "gpu", "x")


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (["torchrun", "--standalone", "t.py"], "--standalone"),
        (["torchrun", "--nnodes=1", "t.py"], "same --node_rank"),
        (
            ["torchrun", "--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0", "t.py"],
            "only a shell",
        ),
        (["torchrun", "--nnodes=5", "t.py"], "unclear"),
        (["bash", "-c", "torchrun --nnodes $N t.py"], "expected a number"),
        (["bash", "-c", "torchrun $OPTIONS t.py"], "own options end"),
        (["bash", "-c", "torchrun a.py && torchrun b.py"], "2 calls"),
        (["bash", "-c", "ssh a 'torchrun --nnodes 1 t.py'"], "cannot be edited safely"),
        (["bash", "-c", "torchrun --nnodes 1 t.py <<E\nx\nE"], "cannot be edited safely"),
    ],
)
def test_a_resize_that_would_hang_is_refused_and_the_remedy_works(command, reason):
    with pytest.raises(OverrideError, match=f"{reason}.*set entrypoint and args"):
        apply(single(*command), "main.num_replicas=2")
    by_hand = {"num_replicas": 2, "entrypoint": command[0], "args": command[1:]}
    assert apply(single(*command), {"main": by_hand}).roles[0].args == command[1:]


def test_torchrun_as_another_programs_argument_is_left_alone():
    app = single("python", "main.py", "--launcher", "torchrun")
    role = apply(app, "*.num_replicas=2", "*.args+=x").roles[0]
    assert role.args == ["main.py", "--launcher", "torchrun", "x"]


def test_appending_reaches_the_program_behind_a_shell():
    assert script(apply(single("sh", "-c", "python t.py"), "*.args+=a b")) == "python t.py 'a b'"
    assert script(apply(single("sh", "-c", 'python t.py "$@"', "sh"), "*.args+=a b")) == "a b"
    with pytest.raises(OverrideError, match="which command"):
        apply(single("sh", "-c", "make && make test"), "*.args+=x")


@pytest.mark.parametrize(
    "flags", ["-c --", "-c -e", "-O extglob -c", "-euo pipefail -c", "-o errexit +x -Ec"]
)
def test_the_script_is_found_among_a_shells_options(flags):
    app = single("bash", *flags.split(), "torchrun --nnodes 2 t.py", num_replicas=2)
    (role,) = apply(app, "*.num_replicas=3", "*.args+=a b").roles
    assert role.args == [*flags.split(), "torchrun --nnodes 3 t.py 'a b'"]
