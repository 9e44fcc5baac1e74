"""The data plane's pure rules."""

import hashlib
import json
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from slipway_operator.activities.dataplane import neighbours, runs
from slipway_operator.activities.dataplane.inventory import (
    Addresses,
    HostGroup,
    node_inventory,
    read_variables,
    role_inventory,
    to_yaml,
)
from slipway_operator.activities.dataplane.models import (
    PLANE,
    ROLE,
    Limits,
    NodeSpec,
    RoleSpec,
    Selection,
    ServiceSpec,
    crds,
)
from slipway_operator.activities.dataplane.plan import plane_spec, wanted_roles
from slipway_operator.activities.dataplane.playbooks import (
    LAST_TASK,
    HostResult,
    PlaybookReport,
    Tally,
    built_in_service,
    check_reportable,
    playbook_of,
)
from slipway_operator.activities.dataplane.runs import Order, Run, run_of
from slipway_operator.activities.dataplane.status import judge, plane_summary, run_summary
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Ref
from slipway_operator.core.objects import annotate, replacing
from slipway_operator.core.policy import Options
from slipway_operator.core.status import Phase, Summary, fingerprint
from tests.support import upstream
from tests.support.crds import assert_matches_upstream
from tests.support.dataplane import manifest

quick = settings(max_examples=60, derandomize=True, deadline=None)
names = st.sampled_from("abc")
leaves = (
    st.integers()
    | st.booleans()
    | st.text()
    | st.sampled_from(["no", "1:30", "0o7", "1e3", "09", "1.0e3", "<<", " a\nb", "\na", "a\n b\n\n", "a\x85\n"])
)
mappings = st.dictionaries(
    names, st.recursive(leaves, lambda inner: st.dictionaries(names, inner) | st.lists(inner, max_size=2), max_leaves=6)
)


def merge_patch(old, patch):
    if not isinstance(patch, dict):
        return patch
    old = old if isinstance(old, dict) else {}
    merged = old | {key: merge_patch(old.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in merged.items() if value is not None}


@pytest.mark.parametrize("crd", crds(), ids=lambda crd: crd["spec"]["names"]["kind"])
def test_the_crds_match_upstreams(crd):
    file = f"dataplane.openstack.org_{crd['spec']['names']['plural']}.yaml"
    assert_matches_upstream(crd, upstream("dataplane", "crds", file))


def test_the_built_in_services_run_what_upstreams_do():
    def essence(spec):
        parsed = ServiceSpec.model_validate(spec)
        tasks = [task.model_dump(exclude={"name"}) for task in parsed.role.tasks]
        return parsed.label, parsed.role.model_dump(exclude={"name", "tasks"}), tasks

    services = [yaml.safe_load(file.read_text()) for file in upstream("dataplane", "services").glob("*.yaml")]
    assert len(services) == 11
    for theirs in services:
        assert essence(built_in_service(theirs["metadata"]["name"], "default")["spec"]) == essence(theirs["spec"])


def test_inventories_are_upstreams_byte_for_byte():
    """The digests are of the ConfigMaps that upstream's dataplane-create-test expects of this sample."""
    sample = upstream("dataplane", "samples", "dataplane_v1beta1_openstackdataplane.yaml")
    spec = plane_spec(yaml.safe_load(sample.read_text()))
    ((name, role),) = spec.roles.items()
    written = [role_inventory(HostGroup(name, role, spec.nodes), Addresses())]
    written += [node_inventory(HostGroup(name, role, {key: node}), Addresses()) for key, node in spec.nodes.items()]
    digests = [hashlib.sha256(each["inventory"].encode()).hexdigest()[:16] for each in written]
    assert digests == ["9a6b0080d4fdba1f", "15aea431ae2dc18e", "5443ca4c43599f4c"]


def test_an_inventory_has_upstreams_quotes_indentation_and_order():
    given = "nic10: '24'\nnic2: 'no'\nnicB: '{{ x }}'\nnic_a: [{z: 1, a: [x]}]\ntext: |\n  one\n  two\n"
    role = RoleSpec.model_validate({"nodeTemplate": {"ansibleVars": given}})
    assert role_inventory(HostGroup("web", role, {}), Addresses())["inventory"].splitlines()[2:] == [
        "        nic_a:",
        "            - a:",
        "                - x",
        "              z: 1",
        '        nic2: "no"',
        '        nic10: "24"',
        "        nicB: '{{ x }}'",
        "        text: |",
        "            one",
        "            two",
    ]


@pytest.mark.parametrize(
    ("node", "role", "merged"),
    [
        ({"customServiceConfig": "a"}, {"cellName": "cell2", "deploy": False}, ("cell2", "a", False)),
        ({"customServiceConfig": "a"}, {"customServiceConfig": "b"}, ("cell1", "a", True)),
        ({"deploy": True}, {"deploy": False}, ("cell1", "", True)),
        ({"deploy": True}, {}, ("cell1", "", True)),
    ],
)
def test_upstreams_cases_of_a_nodes_nova_over_its_roles(node, role, merged):
    nodes = {"a": NodeSpec.model_validate({"node": {"nova": node}})}
    group = HostGroup("web", RoleSpec.model_validate({"nodeTemplate": {"nova": role}}), nodes)
    (compute,) = neighbours.nova_computes(Ref(kind=ROLE, name="web"), group, Addresses())
    assert tuple(compute["spec"][key] for key in ("cellName", "customServiceConfig", "deploy")) == merged


@pytest.mark.parametrize(
    ("listed", "present", "wanted"), [(True, None, None), (True, True, True), (None, True, None), (None, None, None)]
)
def test_pre_provisioned_stays_only_on_a_role_that_has_it_already(listed, present, wanted):
    """A Role that has the flag gives up its CtlPlane addresses. The release copied it, which must not flip either."""
    plane = manifest("plane", "site", roles={"web": {"preProvisioned": True} if listed else {}})
    existing = {"web": manifest("role", "web", preProvisioned=present)}
    (role,) = wanted_roles(Ref(kind=PLANE, name="site"), plane, existing, [manifest("node", "a", role="web")])
    assert role["spec"].get("preProvisioned") == wanted
    assert ("baremetalSetTemplate" in role["spec"]) == (not listed)


@pytest.mark.e2e
def test_ansible_reads_the_same_host_from_a_roles_inventory_and_a_nodes(tmp_path):
    shared = {"ansibleUser": "core", "ansibleVars": "zone: east\nansible_port: 22\nmac: 52:54:00:12:34:56\nipv6: no"}
    shared |= {"managementNetwork": "ctl", "networks": [{"name": "InternalApi", "subnetName": "one"}]}
    own = {"hostName": "a.example.com", "node": {"ansiblePort": 2222, "ansibleVars": "zone: west"}}
    group = HostGroup("web", RoleSpec.model_validate({"nodeTemplate": shared}), {"a": NodeSpec.model_validate(own)})
    addresses = Addresses({"a": [{"network": "InternalApi", "address": "192.0.2.7", "cidr": "192.0.2.0/24"}]})

    def host(inventory):
        (tmp_path / "hosts").write_text(inventory["inventory"])
        argv = [Path(sys.executable).with_name("ansible-inventory"), "-i", tmp_path / "hosts", "--host", "a"]
        return json.loads(subprocess.run(argv, input="", capture_output=True, text=True, check=True).stdout)

    of_role = host(role_inventory(group, addresses))
    of_node = host(node_inventory(group, addresses))
    assert of_node == of_role | {"ansible_port": "2222"}
    expected = {"ansible_host": "a.example.com", "ansible_user": "core", "ansible_port": 2222, "zone": "west"}
    expected |= {"mac": "52:54:00:12:34:56", "ipv6": "no", "internal_api_ip": "192.0.2.7", "internal_api_cidr": 24}
    expected["networks"] = [{"name": "InternalApi", "subnetname": "one", "fixedip": None, "defaultroute": None}]
    assert of_role.items() >= expected.items()


@quick
@given(mappings)
@pytest.mark.e2e
def test_variables_reach_ansible_unchanged(variables):
    written = yaml.safe_dump(variables, default_style='"')
    assert yaml.safe_load(to_yaml(read_variables(written, "vars"))) == variables


@quick
@given(mappings, mappings)
def test_a_childs_spec_becomes_exactly_the_wanted_one(old, new):
    assert merge_patch(old, replacing(old, new)) == new


BOMB = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))
KEYED = {"nodeTemplate": {"ansibleSSHPrivateKeySecret": "key"}}


@pytest.mark.parametrize(
    ("spec", "advice"),
    [
        ({"roles": {"Web": {}}}, "spec.roles.Web: this becomes an object's name"),
        ({"roles": {"web": {}}, "nodes": {"a": {"role": "web"}}}, "SSH key not provided for Node a"),
        ({"nodes": {"a": {}}}, "SSH key not provided for Node a"),
        ({"roles": {"web": {"nodeTemplate": {"ansibleVars": "- a"}}}}, "of role web: should be a mapping"),
        ({"roles": {"web": {"nodeTemplate": {"ansibleVars": "a: !vault x"}}}}, "the tag !vault is not supported"),
        ({"roles": {"web": {"nodeTemplate": {"ansibleVars": "a: &a [*a]"}}}}, "a circular alias"),
        ({"roles": {"web": {"nodeTemplate": {"ansibleVars": BOMB}}}}, "passes 1 MiB, 50,000 values"),
        ({"roles": {"web": {"nodeTemplate": {"ansibleVars": "a: 1\nb: [x"}}}}, "line 2 is not valid YAML"),
        ({"roles": {"web": {"services": ["a", "a"]}}}, "spec.roles.web.services: a is listed twice"),
        (
            {
                "roles": {"web": KEYED | {"networkAttachments": ["x"]}},
                "nodes": {"a": {"role": "web", "networkAttachments": ["y"]}},
            },
            "networkAttachments differ between role web and node a",
        ),
    ],
)
def test_a_wrong_data_plane_is_refused_with_advice(spec, advice):
    with pytest.raises(BadInput, match=advice):
        plane_spec(manifest("plane", "site", **spec))


def test_a_service_with_nothing_to_run_is_named():
    with pytest.raises(BadInput, match="Service empty has nothing to run"):
        playbook_of("empty", ServiceSpec())


def role_object(**spec):
    return merge_patch(manifest("role", "web", **spec), {"metadata": {"uid": "u", "resourceVersion": "1"}})


def test_a_flag_and_an_order_each_count_once():
    flagged = role_object(deployStrategy={"deploy": True})
    ordered = merge_patch(role_object(), Order(id="o", selection=Selection(ansible_limit="a")).patch())
    for obj, limit in ((flagged, "b"), (ordered, "a")):
        assert runs.is_wanted(obj)
        taken = merge_patch(obj, runs.beginning(obj, Selection(ansible_limit="b", ansible_tags="t"), {"one": "1"}))
        assert not runs.is_wanted(taken)
        assert (run_of(taken).service, run_of(taken).limit, run_of(taken).selection.ansible_tags) == (
            "one",
            [limit],
            "t",
        )
        copied = merge_patch(taken, {"metadata": {"uid": "another"}})
        assert (run_of(copied).state, runs.is_wanted(copied)) == ("none", False)


@pytest.mark.parametrize(
    ("listed", "service", "limit"),
    [(["one", "two"], "two", ["web[0:2]", "&east", "!a"]), (["one", "mend", "two"], "mend", ["web[0:2]", "&east"])],
)
def test_a_retry_counts_once_and_leaves_out_what_is_done(listed, service, limit):
    run = Run(uid="u", id="r", state="running", services=["one", "two"], results=["done"])
    hosts = {"a": HostResult(finished=True), "b": HostResult(failure="no"), "stopped-by-b": HostResult(ok=1)}
    failed = run.but(selection=Selection(ansible_limit="web[0:2]:&east")).after(
        PlaybookReport(state="failed", hosts=hosts)
    )
    obj = merge_patch(role_object(), failed.patch())
    assert not runs.is_wanted(obj)
    obj["metadata"]["annotations"][runs.RETRY] = f"old,{failed.token}"
    again = run_of(merge_patch(obj, runs.beginning(obj, Selection(), dict.fromkeys(listed, "1"))))
    assert (again.service, again.limit) == (service, limit)
    assert not runs.is_wanted(merge_patch(obj, again.after(PlaybookReport(state="failed")).patch()))


def test_an_answer_is_for_one_failure_of_one_object():
    running = merge_patch(role_object(), Run(uid="u", id="r", state="running", services=["one"]).patch())
    early = merge_patch(running, annotate({runs.RETRY: run_of(running).token}))
    failed = merge_patch(early, runs.ending(early, run_of(early).token, PlaybookReport(state="failed"), stopped=False))
    assert (run_of(failed).state, runs.is_wanted(failed)) == ("failed", False)
    (question,) = run_summary(Ref(kind=ROLE, name="web"), run_of(failed)).questions
    answered = merge_patch(failed, annotate({runs.RETRY: question.token}))
    ordered = merge_patch(role_object(), Order(id="o", uid="u").patch())
    for obj in (answered, ordered):
        assert runs.is_wanted(obj)
        assert not runs.is_wanted(merge_patch(obj, {"metadata": {"uid": "exported-and-applied"}}))


def test_a_data_planes_status_fits_however_many_roles_fail():
    def failed(name):
        role = merge_patch(role_object(), {"metadata": {"name": name}})
        summary = Summary(phase=Phase.FAILED, message="no\n" + f"  {'x' * 900}\n" * 12, workflow_id="u", settled=True)
        status = {"status": {"conditions": [{"type": "Ready", "message": "x" * 900}]}}
        return merge_patch(role, summary.but(observed=fingerprint(role)).patch() | status)

    roles = [failed(f"role-{number}") for number in range(400)]
    plane = merge_patch(role_object(), judge(Run(uid="u", state="running"), roles, []).patch())
    summary = plane_summary(Ref(kind=PLANE, name="site"), plane, roles, [])
    assert summary.phase == Phase.FAILED
    assert len(json.dumps(merge_patch(plane, summary.patch())["metadata"]["annotations"])) < 100_000


def test_the_report_of_the_largest_role_fits_into_annotations():
    addresses = {f"{number:040}": "192.0.200.200:22" for number in range(2100)}
    check_reportable(addresses)
    hosts = dict.fromkeys(addresses, HostResult(ok=999, changed=999, finished=True))
    hosts |= dict.fromkeys(list(addresses)[:12], HostResult(failure="x" * 850))
    assert (
        len(PlaybookReport(hosts=hosts).model_dump_json(exclude_defaults=True) + " ".join(addresses.values()))
        < 250 * 1024
    )
    with pytest.raises(BadInput, match="2,300 hosts would not fit"):
        check_reportable({f"{number:040}": "192.0.200.200:22" for number in range(2300)})


def test_limits_are_an_objects_own_over_its_data_planes():
    plane = annotate({"slipway.dev/ready-timeout": "1m", "slipway.dev/lock-timeout": "0"})
    limits = Limits.of(plane, annotate({"slipway.dev/ready-timeout": "5m"}))
    assert (limits.ready_timeout, limits.lock_timeout.days) == (timedelta(minutes=5), 365)
    with pytest.raises(BadInput, match=r"slipway\.dev/command-timeout: 'soon' is not a duration"):
        plane_spec(annotate({"slipway.dev/command-timeout": "soon"}))


def test_a_rescued_or_ignored_failure_is_none_and_a_loops_failure_is_found():
    tally = Tally(["hunter2"])
    for kind, host, task, details in [
        ("failed", "rescued", "Try", {"res": {"msg": "no"}}),
        ("ok", "rescued", LAST_TASK, {}),
        ("failed", "ignored", "Try", {"ignore_errors": True}),
        ("failed", "looping", "Each", {"res": {"results": [{}, {"failed": True, "msg": "bad \x1b[31mhunter2"}]}}),
        ("unreachable", "away", "Try", {"res": {"msg": "timed out"}}),
    ]:
        tally.add({"event": f"runner_on_{kind}", "event_data": {"host": host, "task": task, **details}})
    assert tally.report("failed").lines() == [
        'away: ok=0 changed=0, unreachable in task "Try": timed out',
        'looping: ok=0 changed=0, failed in task "Each": bad ***',
        "ignored: ok=1 changed=0, not finished",
        "rescued: ok=0 changed=0",
    ]


@pytest.mark.parametrize(("before", "complete"), [("succeeded", True), ("failed", False), ("cancelled", False)])
def test_a_role_that_a_limit_skips_is_as_deployed_as_it_was(before, complete):
    run = Run(state=before).successor(role_object(), Selection(ansible_limit="elsewhere"), {"one": "1"})
    skipped = run.but(shares_limit=True).after(PlaybookReport(state="no-hosts"))
    assert (skipped.state, skipped.is_complete) == ("skipped", complete)
    assert run.after(PlaybookReport(state="no-hosts")).state == "failed"


@pytest.mark.parametrize("text", ["true", "True", "yes", "on", "y", "1", "false", "no", "off", "0"])
def test_pause_and_cancel_take_the_spellings_that_a_rollout_does(text):
    obj = merge_patch(role_object(), annotate({"slipway.dev/paused": text, "slipway.dev/cancel": text}))
    assert (runs.is_paused(obj), runs.is_cancelled(obj)) == (Options.of(obj).paused, Options.of(obj).cancel)
