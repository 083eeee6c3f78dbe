"""Judged by the dry runs of TorchX's own schedulers, which contact nothing."""

import copy
import dataclasses
import pickle
import re
import shlex
from pathlib import Path

import pytest
from torchx import specs
from torchx.runner import Runner
from torchx.schedulers.kubernetes_scheduler import KubernetesScheduler

from packages.roles.tests.helper import (
    AWKWARD,
    KUBERNETES,
    NIGHTLY,
    ddp,
    job,
    pods,
    read_tree,
    request,
    single,
    write_tree,
)
from torchkeel.roles import OverrideError, apply, package, run


def test_pod_fields_reach_every_pod_of_their_role_alone():
    toleration = {"key": "gpu", "operator": "Exists", "toleration_seconds": "30"}
    app = apply(
        job(num_replicas=2),
        "trainer.pod.spec.nodeSelector.nvidia.com/gpu.product=H100",
        "trainer.pod.metadata.labels.app.kubernetes.io/part-of=1.10",
        "trainer.pod.spec.containers.0.imagePullPolicy=Always",
        "trainer.pod.host_network=true",
        "trainer.pod.volumes+={name: scratch, emptyDir: {}}",
        "~trainer.pod.annotations.sidecar.istio.io/inject",
        {"trainer": {"pod": {"spec": {"tolerations": lambda: [toleration]}}}},
    )
    *trainers, reader = pods(pickle.loads(pickle.dumps(copy.deepcopy(app))))
    for pod in trainers:
        spec, metadata = pod["spec"], pod["metadata"]
        assert spec["nodeSelector"] == {"nvidia.com/gpu.product": "H100"}
        assert spec["tolerations"] == [
            {"key": "gpu", "operator": "Exists", "tolerationSeconds": 30}
        ]
        assert spec["hostNetwork"] is True
        assert [volume["name"] for volume in spec["volumes"]] == ["dshm", "scratch"]
        assert spec["containers"][0]["imagePullPolicy"] == "Always"
        assert spec["containers"][0]["command"] == ["python"]
        assert metadata["labels"]["app.kubernetes.io/part-of"] == "1.10"
        assert metadata["labels"]["torchx.pytorch.org/role-name"] == "trainer"
        assert metadata["annotations"] == {}
    assert len(trainers) == 2
    assert "tolerations" not in reader["spec"]


def test_nested_models_are_built_whole():
    terms = [{"matchExpressions": [{"key": "zone", "operator": "In", "values": ["a"]}]}]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    app = apply(job(), {"*.pod.affinity": {"nodeAffinity": required}})
    assert pods(app)[0]["spec"]["affinity"] == {"nodeAffinity": required}
    with pytest.raises(OverrideError, match=r"pod\.spec\.volumes\.1 is not a valid V1Volume.*name"):
        pods(apply(job(), "*.pod.volumes+={emptyDir: {}}"))


def kubelet(text, variables):
    """The expansion that the Kubernetes API documents for a container's command and env."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", text)


def test_values_survive_the_kubelets_expansion_and_the_components_own_still_expand():
    values = [*AWKWARD, "$(A)", "$$(A)"]
    env = {f"V{n}": value for n, value in enumerate(values)}
    app = apply(
        single("run", "own=$(A)", env={"A": "1"}), {"*": {"env": env, "args+": values[:-2]}}
    )
    (container,) = pods(app)[0]["spec"]["containers"]
    seen = {each["name"]: kubelet(each["value"], {"A": "1"}) for each in container["env"]}
    assert {name: seen[name] for name in env} == env
    assert [kubelet(word, {"A": "1"}) for word in container["command"]] == [
        "run",
        "own=1",
        *AWKWARD,
    ]


def test_sbatch_flags_reach_their_roles_directives():
    app = apply(
        job(resource=specs.Resource(2, 0, 4000)),
        {"trainer.slurm": {"qos": "high", "exclusive": True, "mem_per_cpu": "1G", "nice": 5}},
        "trainer.slurm.comment=two words",
        "trainer.slurm.time=10",
        "~trainer.slurm.requeue",
    )
    found = request(app, "slurm", time="99", comment="old")
    trainer, reader = re.findall(r"#SBATCH (--job-name.*)", found.materialize())
    assert trainer == (
        "--job-name=trainer-0 --time=10 --ntasks-per-node=1 --cpus-per-task=2 --qos=high "
        '--exclusive --mem-per-cpu=1G --nice=5 --comment="two words"'
    )
    assert reader == "--job-name=reader-0 --requeue --time=99 --ntasks-per-node=1"
    assert found.cmd == ["sbatch", "--parsable"]


def test_a_variable_with_a_comma_avoids_sruns_export():
    replica = request(apply(single("run", env={"A": "0,1"}), "*.env.B=2"), "slurm").replicas[
        "main-0"
    ]
    assert [replica.entrypoint, *replica.args] == ["env", "A=0,1", "run"]
    assert (replica.env["B"], "A" in replica.env) == ("2", False)


@pytest.mark.parametrize("scheduler", ["slurm", "local_cwd"])
def test_a_mount_that_would_be_dropped_is_refused(scheduler):
    with pytest.raises(OverrideError, match=r"main\.mounts: .* would drop the mount at /b"):
        request(apply(single("run"), "*.mounts+=type=bind,src=/a,dst=/b"), scheduler)
    assert request(apply(single("run"), "*.mounts+=type=bind,src=/a,dst=/a"), scheduler)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ("containers=[{name: x, image: y}]", "lost its command"),
        ("containers=[]", "containers is empty"),
        ("containers+={name: side}", "'side' has no image"),
        ("containers.0.env=[{name: B, value: b}]", r"lost the env A, .*\+="),
        ("containers.0.volumeMounts=[]", "lost the volumeMounts /dev/shm"),
        ("containers.0.volumeMounts+={name: x, mountPath: /x}", "mounts 'x', which is not in"),
        ("volumes=[{name: x, emptyDir: {}}]", r"mounts 'dshm'.*\+="),
        ("volumes+={name: dshm, emptyDir: {}}", "2 volumes are called 'dshm'"),
        ("volumes+={name: k, secret: {secretName: k, defaultMode: 644}}", "up to 0777"),
        ("containers.0.resources.limits.memory=1Gi", "memory with a limit of 1Gi"),
        ("containers.0.resources.limits.nvidia.com/gpu=4", "requests 2 of nvidia.com/gpu"),
        ("~containers.0.resources", "lost its limit of nvidia.com/gpu"),
        ("~labels", "TorchX needs the label"),
        ("~restartPolicy", "starts again"),
    ],
)
def test_a_pod_that_has_lost_what_it_needs_is_refused(layer, message):
    app = single("run", env={"A": "1"}, resource=specs.Resource(2, 2, 8000))
    with pytest.raises(OverrideError, match=f"main.pod: .*{message}"):
        pods(apply(app, re.sub("^~?", r"\g<0>main.pod.", layer)))


def test_a_pod_whose_image_was_emptied_is_refused():
    with pytest.raises(OverrideError, match="a pod needs an image"):
        pods(apply(single("run"), "main.image="))


def test_an_elastic_role_is_refused_on_slurm_and_the_remedy_works():
    app = ddp(script="t.py", j="1:2x1")
    with pytest.raises(OverrideError, match=r"Slurm would drop it.*set t\.min_replicas=2"):
        request(apply(app), "slurm")
    assert len(request(apply(app, "t.min_replicas=2"), "slurm").replicas) == 2


@pytest.mark.parametrize("scheduler", ["ray", "gcp_batch", "aws_sagemaker"])
def test_a_mount_is_refused_on_the_other_schedulers_that_have_none(scheduler):
    (role,) = apply(single("run"), "*.mounts+=type=bind,src=/a,dst=/b").roles
    with pytest.raises(OverrideError, match="would drop the mount at /b"):
        role.pre_proc(scheduler, specs.AppDryRunInfo(None, str))


def test_a_pod_may_lose_its_limits_of_cpu_and_memory_but_not_its_requests_too():
    app = single("run", resource=specs.Resource(2, 0, 8000))
    assert pods(apply(app, "~main.pod.containers.0.resources.limits"))
    with pytest.raises(OverrideError, match="lost its limit of memory, cpu"):
        pods(apply(app, "~main.pod.containers.0.resources"))


def test_a_sites_own_flag_passes():
    app = apply(single("run"), "*.slurm.gpu-mode=x", "*.slurm.--qos2=y")
    assert "--gpu-mode=x --qos2=y" in request(app, "slurm").materialize()


def test_settings_for_another_scheduler_are_named(caplog):
    request(apply(single("run"), "*.slurm.qos=a"), "local_cwd")
    assert "main.slurm has no effect on local" in caplog.text


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ("*.pod.spec.nodeSelecter.a=b", "did you mean 'nodeSelector'"),
        ("*.pod.tolerations+={kee: a}", "did you mean 'key'"),
        ("*.pod.hostNetwork=maybe", "expected a bool"),
        ("*.slurm.partion=a", "did you mean 'partition'"),
        ("*.slurm.comment=a\nrm x", "one line"),
        ("*.slurm.a b=c", "long name"),
    ],
)
def test_a_bad_scheduler_field_is_refused_by_apply(layer, message):
    with pytest.raises(OverrideError, match=message):
        apply(job(), layer)


def test_a_roles_own_pre_proc_still_runs_once_after_two_applies():
    class Own(specs.Role):
        def pre_proc(self, scheduler, dryrun_info):
            dryrun_info.request.cmd.append("--own")
            return dryrun_info

    app = specs.AppDef("job", [Own("a", "", entrypoint="run")])
    first = apply(app, "a.slurm.qos=x")
    found = request(apply(first, "a.slurm.account=y", "a.num_replicas=2"), "slurm")
    assert found.cmd.count("--own") == 1
    assert found.materialize().count("--qos=x --account=y") == 2
    assert "account" not in request(first, "slurm").materialize()


def test_a_role_made_by_replace_keeps_its_flags_and_package_through_apply(tmp_path):
    layers = ["*.slurm.qos=x", "*.metadata.a=$$", package(write_tree(tmp_path, {"t.py": ""}))]
    app = pickle.loads(pickle.dumps(apply(single("run"), *layers)))
    app.roles.append(dataclasses.replace(app.roles[0], name="twin", num_replicas=2))
    again = apply(app, "twin.slurm.account=y")
    script = request(again, "slurm").materialize()
    assert [script.count(text) for text in ("--qos=x", "--account=y", "store-jobs")] == [3, 2, 3]
    assert [role.metadata for role in again.roles] == [app.roles[0].metadata] * 2


class Recorded(KubernetesScheduler):
    """The real scheduler, less the two steps that need a daemon and a cluster."""

    def build_workspace_and_update_role(self, role, workspace, cfg):
        role.image = workspace

    def caching_build_workspace_and_update_role(self, role, cfg, build_cache):
        role.image = str(role.workspace)

    def schedule(self, dryrun_info):
        self.tasks = dryrun_info.request.resource["spec"]["tasks"]
        return "recorded"


def test_a_container_gets_the_snapshot_as_its_workspace_or_a_refusal(tmp_path):
    code = package(write_tree(tmp_path, {"t.py": "1", ".env": "secret"}))
    with pytest.raises(OverrideError, match=r"cannot see the snapshot.*run"):
        pods(apply(single("run"), code))
    scheduler = Recorded("test")
    options = {"scheduler": "kubernetes", "cfg": KUBERNETES}
    options["runner"] = Runner("test", {"kubernetes": lambda *_, **__: scheduler})

    def workspaces(app):
        run(app, code, **options)
        images = [task["template"].spec.containers[0].image for task in scheduler.tasks]
        return [read_tree(tmp_path / image) for image in images]

    assert workspaces(single("run")) == [{"t.py": "1"}]
    if NIGHTLY:
        assert workspaces(job()) == [{"t.py": "1"}] * 2
    else:
        with pytest.raises(OverrideError, match="first role's image only"):
            workspaces(job())


@pytest.mark.parametrize("layer", ["*.slurm.qos=x", "*.pod.hostNetwork=true", None])
@pytest.mark.parametrize("scheduler", ["slurm", "local_cwd", "kubernetes"])
def test_a_plain_runner_refuses_a_replaced_role_that_would_lose_values(layer, scheduler, tmp_path):
    cfg = KUBERNETES if scheduler == "kubernetes" else {}
    app = apply(single("run"), layer or package(write_tree(tmp_path, {"t.py": ""})))
    app.roles[0] = dataclasses.replace(app.roles[0], num_replicas=2)
    assert dataclasses.asdict(copy.deepcopy(app))["roles"][0]["metadata"] == {}
    with pytest.raises(OverrideError, match=r"main: .*would lose.*apply again"):
        request(app, scheduler, **cfg)


def test_a_copied_role_and_a_replaced_one_with_nothing_to_lose_are_submitted():
    app = apply(single("run"), "*.slurm.qos=x")
    app.roles[0] = copy.copy(app.roles[0])
    assert "--qos=x" in request(app, "slurm").materialize()
    app = apply(ddp(script="t.py"), "t.launcher=torchkeel-run")
    app.roles[0] = dataclasses.replace(app.roles[0], max_retries=1)
    assert "torchkeel-run" in request(app, "slurm").materialize()


@pytest.mark.parametrize(
    ("scheduler", "layer", "message"),
    [
        ("slurm", "t.args+=--hub_token=s3cr3t-00", r"t\.args: .*after .*--hub_token.*with ps"),
        ("kubernetes", "t.args=[--password, s3cr3t-00]", r"t\.args: .*with ps"),
        ("kubernetes", "t.env.HF_TOKEN=s3cr3t-00", r"t\.env\.HF_TOKEN: .*envFrom"),
        ("kubernetes", "t.pod.containers.0.env+={name: DB_PW, value: s3cr3t-00}", "env.DB_PW"),
    ],
)
def test_a_secret_that_a_cluster_would_show_is_refused_unless_allowed(scheduler, layer, message):
    cfg = KUBERNETES if scheduler == "kubernetes" else {}
    app = apply(ddp(script="t.py"), layer)
    with pytest.raises(OverrideError, match=message) as refusal:
        request(app, scheduler, **cfg)
    assert "s3cr3t" not in str(refusal.value)
    assert request(apply(app, str(refusal.value).rpartition(" set ")[2]), scheduler, **cfg)


@pytest.mark.parametrize(
    ("name", "value", "is_refused"),
    [
        ("moe-token-dispatcher-type", "alltoall_seq", False),
        ("json-keys", "text_document", False),
        ("eot_token", "<|endoftext|>", False),
        ("token_budget", "10000000000", False),
        ("data_key", "llama3_8b_fp16_v2", False),
        ("s3_key", "runs/3f2a9c1d7e5b4a60/train.parquet", False),
        ("hf_token_env", "HUGGING_FACE_HUB_TOKEN", False),
        ("private_key", "keys/id_ed25519", False),
        ("api_key", "openai_api.txt", False),
        ("password", "correct-horse-battery", True),
        ("secret_access_key", "wJalr/K7MDENG/bPxRfiCY3a9Kq", True),
        ("wandb_key", "3f2a9c1d7e5b4a603f2a9c1d7e5b4a60", True),
        ("token", "123e4567-e89b-12d3-a456-426614174000", True),
        ("model", "hf_abcdefghijklmnopqrst", True),
        ("db", "postgres://me:correct-horse@db/a.main", True),
    ],
)
def test_only_a_clear_sign_of_a_secret_refuses_a_job(name, value, is_refused):
    in_variable = single("run")
    in_variable.roles[0].env[name.upper().replace("-", "_")] = value
    words = ["--sep_key", "observations", f"--{name}", value]
    in_script = single("sh", "-c", shlex.join(["run", *words]))
    for app in (single("run", *words), single("run", f"{name}={value}"), in_script, in_variable):
        if is_refused:
            with pytest.raises(OverrideError, match=f"(?i){name}.*allow_visible_secrets") as error:
                pods(apply(app))
            assert "horse" not in str(error.value)
        else:
            assert value in str(pods(apply(app)))


def test_a_pod_may_refer_to_a_secret():
    layers = ["t.pod.containers.0.envFrom+={secretRef: {name: hugging-face-1}}"]
    layers += ["t.args=[--max_tokens, '100000000', --sort_key, length_in_tokens]"]
    (container,) = pods(apply(ddp(script="t.py"), *layers))[0]["spec"]["containers"]
    assert container["envFrom"] == [{"secretRef": {"name": "hugging-face-1"}}]


@pytest.mark.parametrize(
    "layer",
    [
        "*.slurm.comment=${app_id}",
        "*.slurm.setup+=mkdir ${replica_id}",
        "*.pod.volumes+={name: a, hostPath: {path: '/${app_id}'}}",
    ],
)
def test_a_macro_that_would_not_expand_is_refused(layer):
    with pytest.raises(OverrideError, match=r"is not expanded in .*env\.NAME"):
        apply(job(), layer)


@pytest.mark.parametrize(
    ("script", "fits"),
    [
        ("torchrun --nnodes=2 \\\n  t.py", False),
        ("cat <<EOF\nhi\nEOF\ntorchrun t.py", False),
        ("torchrun --standalone t.py --shard $SHARD", True),
        ("if [ $N = 1 ]; then torchrun --standalone t.py; else bash inner.sh; fi", False),
        ("python -m torch.distributed.run --nproc_per_node 8 t.py", False),
        ("bash inner.sh", False),
        ("# bash inner.sh\necho torchrun", True),
        ("torchrun --nnodes 2:4 t.py", True),
        ("torchrun --nnodes $N t.py", True),
        ("torchrun $OPTIONS t.py", True),
        ("PET_NNODES=$N torchrun t.py", True),
        ("if [ $N = 1 ]; then torchrun t.py; else torchrun --nnodes=$N t.py; fi", True),
    ],
)
@pytest.mark.parametrize("packaged", [False, True])
def test_a_script_file_with_torchrun_for_another_size_is_refused(script, fits, packaged, tmp_path):
    files = {"go.sh": script, "inner.sh": "torchrun --nnodes 1 t.py", "t.py": ""}
    folder = write_tree(tmp_path if packaged else Path.cwd(), files)
    app = apply(single("bash", "go.sh"), "*.num_replicas=3", package(folder) if packaged else {})
    if fits:
        assert len(request(app, "slurm").replicas) == 3
    else:
        with pytest.raises(OverrideError, match=r"num_replicas: \w+\.sh starts torchrun for ano"):
            request(app, "slurm")
