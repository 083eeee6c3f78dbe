import asyncio
import concurrent.futures
import contextvars
import copy
import dataclasses
import sys
import threading

import pytest
from torchx import specs

from packages.roles.tests.helper import NIGHTLY, job, request
from torchkeel.roles import OverrideError, apply, apply_async, defer, diff

PATIENCE = 60


async def later(value):
    await asyncio.sleep(0)
    return value


def never():
    raise AssertionError("a replaced value was computed")


def image(*layers, **options):
    return apply(job(), *layers, **options).roles[0].image


def image_async(*layers, **options):
    return asyncio.run(apply_async(job(), *layers, **options)).roles[0].image


each_form = pytest.mark.parametrize("resolve", [image, image_async])


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


@each_form
def test_every_kind_of_lazy_value_resolves(resolve):
    async def function():
        return "x"

    with concurrent.futures.ThreadPoolExecutor() as pool:
        for value in (lambda: "x", function, later("x"), lambda: later("x"), pool.submit(str, "x")):
            assert resolve({"*": {"image": value}}) == "x"


@each_form
def test_values_resolve_side_by_side(resolve):
    everyone = threading.Barrier(41, timeout=PATIENCE)

    async def meet():
        return str(await asyncio.to_thread(everyone.wait) >= 0)

    env = {f"V{n}": lambda: everyone.wait() for n in range(40)}
    assert resolve({"*": {"env": env, "image": meet}}) == "True"


def test_a_shared_value_is_computed_once_and_a_replaced_one_never():
    class Builder:
        calls = 0

        def build(self):
            self.calls += 1
            return "built"

    builder = Builder()
    app = apply(
        job(),
        {"*": {"image": never, "env.A": never, "args": [later("x")], "resource.gpu": never}},
        {"trainer.image": builder.build, "reader": {"image": builder.build}},
        {"*": {"~env.A": None, "args": ["--tag", builder.build], "resource": "cpu.small"}},
    )
    assert builder.calls == 1
    assert [(r.image, r.env, r.args) for r in app.roles] == [("built", {}, ["--tag", "built"])] * 2


def test_a_lazy_mapping_merges_in_its_layers_turn():
    layers = ({"trainer.env": lambda: {"A": "1", "B": "$$", "C": "1"}}, "*.env.A=2", "~*.env.C")
    env = apply(job(env={"OWN": "1"}), *layers).roles[0].env
    assert specs.macros.Values("", "", "", "").substitute(env.pop("B")) == "$$"
    assert env == {"OWN": "1", "A": "2"}


def test_bad_plain_input_is_found_before_anything_starts():
    with pytest.raises(OverrideError, match="1 or more"):
        apply(job(), {"*": {"image": never, "env.A": later("x")}}, "trainer.num_replicas=0")
    with pytest.raises(OverrideError, match="no arguments"):
        apply(job(), {"*": {"image": never, "env.A": lambda role: ""}})


@each_form
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: sys.exit(3), "SystemExit"),
        (lambda: next(iter(())), "StopIteration"),
        (lambda: "many", "expected an int"),
    ],
)
def test_a_failure_names_its_place_and_cancels_the_rest(resolve, bad, message, release):
    states, future = [], concurrent.futures.Future()
    slow = {"env.A": asyncio.sleep(3600), "env.B": future, "env.C": release.wait}
    with pytest.raises(OverrideError, match=rf"reader\.num_replicas: .*{message}"):
        resolve(
            {"trainer": slow, "reader.num_replicas": bad},
            progress=lambda *event: states.append(event),
        )
    assert future.cancelled()
    assert dict(states) == {
        **{f"trainer.{field}": "cancelled" for field in slow},
        "reader.num_replicas": "failed",
    }


@each_form
def test_a_timeout_names_all_that_is_late(resolve, release):
    layer = {"trainer": {"image": release.wait, "env.A": asyncio.sleep(3600)}}
    with pytest.raises(OverrideError, match=r"trainer\.image: timed out.*trainer\.env\.A"):
        resolve(layer, timeout=0.05)


def test_a_coroutine_that_blocks_its_loop_still_times_out(release):
    async def blocks():
        release.wait()

    with pytest.raises(OverrideError, match="timed out"):
        image({"*.image": blocks}, timeout=0.05)


def test_apply_works_from_many_threads_and_sees_the_callers_context():
    variable = contextvars.ContextVar("tag")

    def submit(number):
        variable.set(str(number))
        return image({"*.image": lambda: variable.get()})

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(submit, range(16))) == [str(number) for number in range(16)]


def test_inside_a_running_loop_only_its_own_pending_task_needs_apply_async():
    async def main():
        assert image({"*.image": later("x")}) == "x"
        task = asyncio.create_task(later("y"))

        async def indirect():
            return await task

        for value in (task, lambda: task, indirect):
            with pytest.raises(OverrideError, match="apply_async"):
                image({"*.image": value})
        assert (await apply_async(job(), {"*.image": task})).roles[0].image == "y"
        assert image({"*.image": task}) == "y"
        elsewhere = asyncio.create_task(asyncio.sleep(0.05, "z"))
        assert await asyncio.to_thread(image, {"*.image": elsewhere}) == "z"

    asyncio.run(main())


def test_tasks_of_a_loop_that_nobody_runs_are_driven():
    loop = asyncio.new_event_loop()
    first, second = (loop.create_task(asyncio.sleep(0.01 * n, str(n))) for n in (1, 2))
    app = apply(job(), {"trainer.image": first, "reader.image": second}, timeout=PATIENCE)
    loop.close()
    assert [role.image for role in app.roles] == ["1", "2"]


def test_cancelling_apply_async_cancels_its_values():
    async def main():
        started, value = asyncio.Event(), asyncio.create_task(asyncio.sleep(3600))
        call = asyncio.create_task(
            apply_async(job(), {"*.image": value}, progress=lambda *_: started.set())
        )
        await started.wait()
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call
        assert value.cancelled()

    asyncio.run(main())


def deferred(overrides):
    return specs.AppDef("job", [defer(job().roles[0], overrides)])


def test_deferred_values_are_the_lowest_layer_and_leave_a_plain_role():
    app = deferred({"image": later("built"), "env": {"A": never}})
    assert diff(app, "*.env.A=1")[0].source == "defer"
    for each in (app, copy.deepcopy(app)):
        (role,) = apply(each, "*.env.A=1").roles
        assert (type(role), role.image, role.env) == (specs.Role, "built", {"A": "1"})
    assert request(apply(app, "*.env.A=1"), "local_cwd").role_params["trainer"]


@pytest.mark.parametrize("change", [lambda role: role, copy.deepcopy, dataclasses.replace])
def test_a_deferred_role_cannot_be_submitted_unresolved(change):
    for base in (job(), apply(job(), "*.slurm.qos=a")):
        role = defer(base.roles[0], {"image": concurrent.futures.Future()})
        with pytest.raises(OverrideError, match=r"deferred values \(image\).*apply"):
            request(specs.AppDef("job", [change(role)]), "local_cwd")


def test_a_deferred_function_runs_once_for_all_applies_and_roles_unless_it_failed():
    calls = []

    def build():
        calls.append(1)
        return f"built:{len(calls) // (len(calls) - 1)}"

    app = specs.AppDef("job", [defer(role, {"image": build}) for role in job().roles])
    with pytest.raises(OverrideError, match="ZeroDivisionError"):
        apply(app)
    images = [apply(app, *layers).roles[1].image for layers in ([], [], ["trainer.image=x"])]
    assert (images, len(calls)) == (["built:2"] * 3, 2)


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda role: role.entrypoint, "reads entrypoint"),
        (lambda role: role.env.get("A", ""), "reads env.A"),
        (lambda role: str(role.resource.gpu), "reads resource.gpu"),
        (lambda role: vars(role)["entrypoint"], "holds <MISSING>"),
    ],
)
def test_a_lazy_value_may_not_read_anothers_placeholder(read, message):
    values = {"entrypoint": lambda: "main", "env.A": lambda: "1", "resource.gpu": 1}
    role = defer(specs.Role("r", "base"), values | {"image": lambda: read(role)})
    with pytest.raises(OverrideError, match=f"r.image: {message}"):
        apply(specs.AppDef("job", [role]))


def test_a_lazy_value_may_read_what_is_not_deferred_and_its_own_old_value():
    values = {"image": lambda: f"{role.image}:{role.env['B']}", "env.A": lambda: role.name}
    role = defer(specs.Role("r", "base", env={"B": "2"}), values)
    (found,) = apply(specs.AppDef("job", [role])).roles
    assert (found.image, found.env) == ("base:2", {"A": "r", "B": "2"})


def test_defer_checks_its_paths_at_once():
    with pytest.raises(OverrideError, match="did you mean 'image'"):
        deferred({"imag": never})


@pytest.mark.skipif(not NIGHTLY, reason="only the nightly has Role.overrides")
def test_the_nightlys_overrides_are_adopted():
    app = job(
        overrides={"image": never, "args": lambda: ["${replica_id}"], "max_retries": later(2)}
    )
    assert app.roles[0].args == ["${replica_id}"]  # which leaves TorchX's lock among the entries
    role = apply(app, "*.image=x").roles[0]
    assert (role.image, role.max_retries, role.overrides) == ("x", 2, {})
    assert specs.macros.Values("", "", "7", "").apply(role).args == ["7"]


def test_calls_at_the_same_time_share_one_coroutine():
    started = threading.Barrier(3)

    async def build():
        await asyncio.sleep(0.05)
        return "built"

    app = specs.AppDef("job", [defer(specs.Role("a", ""), {"image": build()})])

    def progress(place, state):
        if state == "started":
            started.wait(PATIENCE)

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        apps = pool.map(lambda _: apply(app, progress=progress), range(3))
    assert [each.roles[0].image for each in apps] == ["built"] * 3
