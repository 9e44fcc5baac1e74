"""Every way to write a manifest gives the same documents, and every wrong one says where and how to fix it."""

import io
import json
import sys

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from slipway_operator.activities.kubeadm.models import OPERATION
from slipway_operator.core.documents import DEEPEST, MOST_BYTES, MOST_VALUES
from slipway_operator.core.errors import BadInput
from slipway_operator.starter.drafts import checked, cleaned, served_for
from slipway_operator.starter.manifests import parse, read_manifests

ONE = OPERATION.new("one") | {"spec": {"upgrade": {"kubernetesVersion": "1.34.3"}}}
TWO = OPERATION.new("two") | {"spec": {"renewCertificates": {}}}
YAML = yaml.safe_dump_all([ONE, TWO])
FORMS = {
    "documents": YAML.encode(),
    "empty documents": f"---\n# nothing\n---\n{YAML}---\n{{}}\n---\n".encode(),
    "BOM and CRLF": YAML.replace("\n", "\r\n").encode("utf-8-sig"),
    "joined files with BOMs": b"---\n".join(yaml.safe_dump(each).encode("utf-8-sig") for each in (ONE, TWO)),
    "UTF-16": YAML.encode("utf-16"),
    "List": yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": [ONE, TWO]}).encode(),
    "JSON List with tabs": json.dumps({"kind": "OperationList", "items": [ONE, TWO]}, indent="\t").encode(),
    "JSON array": json.dumps([ONE, TWO]).encode(),
    "JSON lines": f"{json.dumps(ONE)}\n{json.dumps(TWO)}\n".encode(),
}


def bodies(data):
    return [document.body for document in parse([("f.yaml", data)])]


def accepted(body, flags=None):
    return checked(cleaned(body, OPERATION, None, "default"), served_for(body), flags or {})


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_documents(form):
    assert bodies(FORMS[form]) == [ONE, TWO]


def test_scalars_are_read_as_kubectl_reads_them():
    text = b"at: 22:30\nday: 2026-01-02\nsign: =\n1: 0x10\non: yes\nbase: &b {x: 1}\nmerged: {<<: *b, x: 2}\n"
    wanted = {"at": "22:30", "day": "2026-01-02", "sign": "=", "1": 16, "on": True}
    assert bodies(text) == [wanted | {"base": {"x": 1}, "merged": {"x": 2}}]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"kind: A\nspec: {}\nkind: B\n", "line 3.*kind appears twice"),
        (b'{"kind": "A", "kind": "B"}', "kind appears twice"),
        (b"spec:\n\tpaused: true\n", "line 2.*spaces, not tabs"),
        (b"```yaml\nkind: A\n```\n", "Remove the ```"),
        ("kind:\xa0A\nspec: {}\n".encode(), "no-break space"),
        (b'// note\n{\n"kind": "A"\n}', "JSON allows no comments"),
        (b"kind: A\nname: caf\xe9\n", "line 2.*UTF-8"),
        (b"kind: A\n---\njust text\n", "document 2: should be a mapping"),
        (b"a: &a [*a]\n", "not a valid manifest"),
        (b"a: !!binary aGk=\n", "not a valid manifest"),
        (b"a: !custom b\n", "line 1"),
    ],
)
def test_what_cannot_be_read_is_placed_and_explained(data, words):
    with pytest.raises(BadInput, match=f"^f.yaml.*{words}"):
        parse([("f.yaml", data)])


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.integers(0, len(YAML)), st.integers(0, 30), st.text(" \n\t-:[]{}&*!|>'\"#?,.01aé", max_size=6))
def test_a_damaged_manifest_is_accepted_or_refused_but_never_crashes(start, length, insert):
    try:
        for body in bodies((YAML[:start] + insert + YAML[start + length :]).encode()):
            assert served_for(body) is None or accepted(body)["metadata"]["name"]
    except BadInput as error:
        assert str(error)


def test_a_folder_is_read_in_order_and_a_missing_or_empty_file_is_named(tmp_path):
    (tmp_path / "b.json").write_text(json.dumps(TWO))
    (tmp_path / "a.yml").write_text(yaml.safe_dump(ONE))
    (tmp_path / "notes.txt").write_text("# not a manifest")
    assert [document.body for document in read_manifests([str(tmp_path)])] == [ONE, TWO]
    for name, words in (("notes.txt", "holds no resource"), ("absent.yaml", "No such file")):
        with pytest.raises(BadInput, match=f"{name}.*{words}"):
            read_manifests([str(tmp_path / name)])


def aliases(first, shape):
    return f"a0: &a0 {first}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {shape.format(','.join([f'*a{n}'] * 9))}\n" for n in range(9)
    )


TOO_BIG = {
    "nested aliases": (aliases("[lol]", "[{}]"), "250,000 values"),
    "nested merges": (aliases("{a: b}", "{{<<: [{}]}}"), "250,000 values"),
    "aliases of a long text": (aliases("x" * 10_000, "[{}]"), "8 MiB"),
    "depth by aliases": ("a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(101)), "100 levels"),
    "deep JSON": ('{"a":' * 600 + "1" + "}" * 600, "100 levels"),
    "deep YAML": ("- " * 100_000, "100 levels"),
    "wide JSON": ("[" + "[]," * MOST_VALUES + "1]", "250,000 values"),
    "long": ("#" * (MOST_BYTES + 1), "8 MiB"),
}


@pytest.mark.parametrize("case", TOO_BIG)
def test_input_past_a_limit_exits_2_and_names_the_limit(case, cli, monkeypatch):
    text, limit = TOO_BIG[case]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    refusal = cli()("plan", "-f", "-", code=2).stderr
    assert refusal.startswith("error: standard input: ") and f"limit of {limit}" in refusal


def test_the_limits_are_for_a_whole_folder_and_what_is_within_them_is_read(tmp_path):
    deepest = '{"a":' * DEEPEST + '"[[{{"' + "}" * DEEPEST
    assert bodies(deepest.encode()) == bodies(f"# YAML\n{deepest}".encode()) == [json.loads(deepest)]
    for name in ("a.json", "b.json"):
        (tmp_path / name).write_text(json.dumps({"list": [0] * (MOST_VALUES // 2)}))
    assert len(read_manifests([str(tmp_path / "b.json")])) == 1
    with pytest.raises(BadInput, match=r"b\.json.*250,000 values"):
        read_manifests([str(tmp_path)])


def test_an_exported_object_loses_what_described_the_old_one_and_flags_win():
    annotations = {"slipway.dev/status": '{"finished":true}', "slipway.dev/canary": "1", "team": "a"}
    meta = {"name": "one", "uid": "u", "resourceVersion": "7", "creationTimestamp": None, "annotations": annotations}
    manifest = accepted(ONE | {"metadata": meta, "status": {"phase": "Succeeded"}}, {"slipway.dev/canary": "2"})
    assert manifest == ONE | {"metadata": {"name": "one", "annotations": {"slipway.dev/canary": "2", "team": "a"}}}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"kind": None}, "^kind: this field is required"),
        ({"apiVersion": "v1"}, "^apiVersion: Slipway serves Operation as operator.kubeadm"),
        ({"metadata": None}, "^metadata.name: this field is required"),
        ({"metadata": {"name": "a", "anotations": {}}}, r"^metadata.anotations: unknown.*annotations\?"),
        ({"metadata": {"name": "a", "annotations": {"slipway.dev/canary": 1}}}, "canary: should be text"),
        ({"metadata": {"name": "a", "annotations": {"slipway.dev/canry": "1"}}}, r"canry: unknown.*canary\?"),
        ({"sepc": {}}, r"^sepc: unknown field. Did you mean spec\?"),
        ({"spec": {"upgrade": {"kubernetesVersion": "1.x"}}}, "^spec.upgrade.kubernetesVersion: '1.x' is not"),
        ({"spec": ONE["spec"] | {"executionMode": "Dryrun"}}, r"Did you mean DryRun\?"),
    ],
)
def test_a_wrong_field_is_named(change, words):
    with pytest.raises(BadInput, match=words):
        accepted(ONE | change)
