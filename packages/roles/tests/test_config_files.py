import json
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from packages.roles.tests.helper import job, pods
from torchkeel.roles import OverrideError, apply
from torchkeel.roles._config_files import READERS
from torchkeel.roles._values.convert import convert
from torchkeel.roles._values.kinds import ANY

SAMPLES = {
    "yaml": """\
# for production
trainer:
  num_replicas: 2
  env: {A: false, B: 1.10, C: "é"}
  args+: [--lr, 1e-3]
  mounts:
    - {type: bind, src: /a, dst: /b}
""",
    "json": """{"trainer": {
\t"num_replicas": 2, "env": {"A": false, "B": 1.10, "C": "é"}, "args+": ["--lr", 1e-3],
\t"mounts": [{"type": "bind", "src": "/a", "dst": "/b"}]}}
""",
    "toml": """\
[trainer]  # for production
num_replicas = 2
env = {A = false, B = 1.10, C = "é"}
"args+" = ["--lr",
  1e-3]
[[trainer.mounts]]
type = "bind"
src = '/a'
dst = "/b"
""",
}


def load(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return apply(job(), tmp_path / name)


@pytest.mark.parametrize("kind", SAMPLES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved_or_says_why_not(
    tmp_path, kind, encoding, newline
):
    content = SAMPLES[kind].replace("\n", newline).encode(encoding)
    unreadable = {"toml": ("utf-16", "utf-16-be", "utf-32"), "yaml": ("utf-16-be", "utf-32")}
    if encoding in unreadable.get(kind, ()):
        with pytest.raises(OverrideError, match="save the file as UTF-8"):
            load(tmp_path, f"prod.{kind}", content)
        return
    assert load(tmp_path, f"prod.{kind.upper()}", content) == apply(
        job(),
        {"trainer": {"num_replicas": 2, "env": {"A": "false", "B": "1.10", "C": "é"}}},
        {"trainer": {"args": ["--lr", "1e-3"], "mounts": ["type=bind,src=/a,dst=/b"]}},
    )


@pytest.mark.parametrize("text", ["no", "1.10", "0755", "a=b", "0,1", "1:30", "None", "2024-01-01"])
def test_yaml_keeps_a_variable_as_typed(tmp_path, text):
    app = load(tmp_path, "a.yml", f"trainer:\n  env:\n    ON: {text}\n")
    assert app.roles[0].env == {"ON": text}


def test_toml_keeps_the_spelling_of_floats_and_dates(tmp_path):
    text = "[trainer]\nmax_retries = 0x10\nenv = {A = 1.10, B = 2024-01-01, C = 7}"
    role = load(tmp_path, "a.toml", text).roles[0]
    assert (role.env, role.max_retries) == ({"A": "1.10", "B": "2024-01-01", "C": "7"}, 16)


@pytest.mark.parametrize("number", ["0o755", "0xFf", "0b10", "+5", "1_000", "-0", "-1_0"])
def test_toml_keeps_the_spelling_of_integers(tmp_path, number):
    text = (
        f"[trainer]\nargs = [{number},\n{number} # a\n, 0e0, 493, 'x = {number}, y']\n"
        f"[trainer.env]\n1_000 = 1\nA={number}"
    )
    role = load(tmp_path, "a.toml", text).roles[0]
    assert role.args == [number, number, "0e0", "493", f"x = {number}, y"]
    assert role.env == {"1_000": "1", "A": number}


@pytest.mark.parametrize("mode", ["0400", "0o400", "256"])
def test_a_pods_number_with_a_leading_zero_is_octal(tmp_path, mode):
    volume = f"{{name: k, secret: {{secretName: k, defaultMode: {mode}}}}}"
    from_file = load(tmp_path, "a.yaml", f"trainer.pod.volumes+: {volume}")
    for app in (from_file, apply(job(), f"trainer.pod.volumes+={volume}")):
        assert pods(app)[0]["spec"]["volumes"][1]["secret"]["defaultMode"] == 0o400


def test_an_x_key_holds_anchors_unless_it_names_a_role(tmp_path):
    (tmp_path / "a.yaml").write_text("x-env: &e {env: {A: 1}}\nx-ray: {<<: *e}\nx-list: [1]")
    app = apply(apply(job(), "trainer.name=x-ray"), tmp_path / "a.yaml")
    assert [role.env for role in app.roles] == [{"A": "1"}, {}]


def test_commas_and_empty_text_that_are_meant_pass(tmp_path):
    text = 'trainer: {args: [a,1,2], env: {A: "0,1", B: "", C: "null"}, ~max_retries}'
    role = load(tmp_path, "a.yaml", text).roles[0]
    assert (role.args, role.env) == (["a", "1", "2"], {"A": "0,1", "B": "", "C": "null"})


def test_anchors_and_merge_keys_work(tmp_path):
    text = "trainer: &t {image: a, max_retries: 1}\nreader: {<<: *t, image: b}"
    found = [(role.image, role.max_retries) for role in load(tmp_path, "a.yaml", text).roles]
    assert found == [("a", 1), ("b", 1)]


@pytest.mark.parametrize("kind", SAMPLES)
def test_an_empty_file_changes_nothing(tmp_path, kind):
    assert load(tmp_path, f"a.{kind}", "\n") == job()


def test_a_section_that_is_commented_out_changes_nothing(tmp_path):
    assert load(tmp_path, "a.yaml", "trainer:\n  env:\n    # A: 1\nreader:\n") == job()


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
BAD = [
    ("a.yaml", "trainer:\n  image: a\n  imag: b\n", "line 3: trainer.imag: .*'image'"),
    (
        "a.json",
        '{"trainer": {\n"resource": {\n"gpu": "x"}}}',
        "trainer.resource.gpu: expected an int",
    ),
    ("a.toml", "[trainer]\nimage = '''\n'''\n[trainer.envv]\nA = 1", "trainer.envv: .*'env'"),
    ("a.yaml", "\ntraner: {image: a}", "line 2: no role matches"),
    ("a.yaml", "trainer:\n  image: a\n  image: b\n", "line 3: duplicate key 'image'"),
    ("a.json", '{"trainer": {"image": "a",\n"image": "b"}}', "duplicate key 'trainer.image'"),
    ("a.toml", "[trainer]\nimage = 'a'\nimage = 'b'\n", "line 3: .*duplicate key"),
    ("a.yaml", "trainer:\n  image: a\n image: b", "line 3: invalid YAML"),
    ("a.yaml", "trainer:\n  env.A: a\n  env: {A: b}", "line 3: .*duplicate key, first on line 2"),
    ("a.yaml", "trainer:\n  mounts:\n  - type: bind\n    srcc: /a", "line 4: .*no field 'srcc'"),
    ("a.yaml", "\ntrainer:\n  resource: '{gpu: x}'", "line 3: .*expected an int"),
    ("a.yaml", "trainer:\n\timage: a", "line 2: .*not tabs"),
    ("a.yaml", "trainer:\n  image:", "line 2: .*found nothing"),
    ("a.yaml", "*:\n  image: a", "line 1: .*quote a glob"),
    ("a.yaml", "trainer: {}\n---\nreader: {}", "line 3: a second document"),
    ("a.yaml", "trainer: !!python/object/apply:os.getcwd []", "unsupported tag"),
    ("a.yaml", "trainer:\n  image: \x01", "line 2: .*control character"),
    ("a.yaml", "- trainer", "expected a mapping"),
    ("a.json", '{\n"trainer": }', "line 2: invalid JSON"),
    ("a.yaml", "```yaml\ntrainer: {}\n```", "line 1: .*Markdown fence"),
    ("a.toml", "[trainer]\nimage =\xa0'a'", "line 2: .*no-break space"),
    ("a.json", '// a\n{"trainer": {}}', "line 1: .*no comment"),
    ("a.toml", "\n[trainer", "line 2: invalid TOML"),
    ("a.yaml", b"\ntrainer: {image: caf\xe9}", "line 2: .*save the file as UTF-8"),
    ("a.ini", "", "ends in .yaml"),
    ("a.yaml", LAUGHS, "aliases are expanded"),
    ("a.yaml", "a: &a [*a]", "nested more than"),
    ("a.yaml", "trainer:\n  env:\n    A:", "line 3: .*found nothing"),
    ("a.yaml", "trainer:\n  env: {A: null}", "line 2: .*found null"),
    ("a.yaml", "trainer:\n  args: [--x, ~]", "line 2: .*found ~"),
    ("a.json", '{"trainer": {"env": {"A": null}}}', "trainer.env.A: .*found None"),
    ("a.yaml", "trainer:\n  env: {CUDA_VISIBLE_DEVICES: 0,1}", "line 2: .*quote a value"),
    ("a.yaml", "trainer:\n  metadata: {a: x,y, b: 2}", "line 2: .*quote a value"),
    ("a.yaml", "trainer:\n  args: [--gpus, 0,1]", "line 2: .*quote a value"),
    ("a.yaml", "trainer:\n  args: [--tags=a,b]", "line 2: .*quote a value"),
    ("a.yaml", "trainer.pod.priority: 09", "line 1: .*octal digits"),
    ("a.yaml", "[" * 100_000, "nest"),
    ("a.json", "[" * 100_000, "nested more than"),
    ("a.toml", "a = " + "[" * 100_000, "nested more than"),
    ("a.toml", "a." * 100_000 + "a = 1", "nested more than"),
    ("a.toml", '"a".' * 100_000 + "a = 1", "nested more than"),
    ("a.json", " " * 2_000_000, "limit of 1 MiB"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD, ids=[case[2] for case in BAD])
def test_a_files_error_gives_its_place(tmp_path, name, content, message):
    with pytest.raises(OverrideError, match=f"{name}.*{message}"):
        load(tmp_path, name, content)


def test_a_missing_file_or_a_folder_is_named(tmp_path):
    with pytest.raises(OverrideError, match=r"a\.yaml: cannot be read: no such file"):
        apply(job(), tmp_path / "a.yaml")
    (tmp_path / "a.yaml").mkdir()
    with pytest.raises(OverrideError, match="regular file"):
        apply(job(), tmp_path / "a.yaml")


TEXT = st.text("a\"'#\\\n{[:,= .é", max_size=6)
DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
)


@given(DATA, st.sampled_from([None, 1]))
def test_json_reads_as_the_standard_parser_does(data, indent):
    assert convert(ANY, READERS[".json"](json.dumps(data, indent=indent).encode())) == data


def test_toml_reads_as_the_standard_parser_does():
    text = """
    a . "b.c".d = 1979-05-27 07:32:00Z # it's [odd
    s = \"\"\"x "" \\\"\"\" # y\"\"\"\"
    t = ['''a''b'''', '', "", 'c\\', [1_0, -inf], {u.v = 1.5},]
    [[x.y]]
    [x.y.z]
    1.2 = true
    [[x.y]]
    [x]
    w = 07:32:00
    """
    assert convert(ANY, READERS[".toml"](text.encode())) == tomllib.loads(text)


def test_a_bare_macro_inside_brackets_is_told_to_be_quoted(tmp_path):
    (tmp_path / "a.yaml").write_text("trainer:\n  args: [--id, ${app_id}]")
    with pytest.raises(OverrideError, match=r"line 2: .*quote a macro"):
        apply(job(), tmp_path / "a.yaml")
