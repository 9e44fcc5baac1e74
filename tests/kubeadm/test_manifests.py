"""One value of a manifest changes, and every other character stays."""

import json

import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from slipway_operator.agent.static_pods import with_value

MARK, IMAGE = ("metadata", "annotations", "slipway.dev/certificates"), ("spec", "containers", 0, "image")
STYLES = {
    "block": lambda pod: "# Ours\n" + yaml.safe_dump(pod).replace("kind: Pod", "kind: Pod  # Théirs"),
    "windows": lambda pod: "\ufeff---\r\n# Ours\r\n" + yaml.safe_dump(pod, indent=4).replace("\n", "\r\n"),
    "flow": lambda pod: "# Ours\n" + yaml.safe_dump(pod, default_flow_style=True),
    "quoted": lambda pod: "# Ours\n" + yaml.safe_dump(pod, default_style="'"),
    "empty": lambda pod: "# Ours\n" + yaml.safe_dump(pod).replace(" null", ""),
    "json": lambda pod: json.dumps(pod, indent=2),
}


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.sampled_from(sorted(STYLES)),
    st.sampled_from([{}, *({"annotations": each} for each in (None, {}, {"a": "b"}, {MARK[-1]: "old"}))]),
    st.sampled_from(["0123456789", "1e10", "abc"]),
)
def test_comments_and_layout_stay(style, metadata, mark):
    pod = {"kind": "Pod", "metadata": {"name": "etcd", **metadata}, "spec": {"containers": [{"image": "r/etcd:1"}]}}
    text = STYLES[style](pod)
    edited = with_value(with_value(text, MARK, mark), IMAGE, "r/etcd:2")

    pod["metadata"]["annotations"] = (metadata.get("annotations") or {}) | {MARK[-1]: mark}
    pod["spec"]["containers"][0]["image"] = "r/etcd:2"
    assert (json.loads if style == "json" else yaml.safe_load)(edited) == pod
    assert [edited.count(each) for each in ("# Ours", "# Théirs")] == [
        text.count(each) for each in ("# Ours", "# Théirs")
    ]
    assert edited.count("\n") == edited.count("\r\n") or style != "windows"
    assert with_value(edited, MARK, mark) == edited


def test_a_mapping_that_is_shared_by_an_alias_changes_in_one_place():
    edited = yaml.safe_load(with_value("metadata:\n  labels: &both {a: b}\n  annotations: *both\n", MARK, "new"))
    assert edited["metadata"] == {"labels": {"a": "b"}, "annotations": {"a": "b", MARK[-1]: "new"}}
