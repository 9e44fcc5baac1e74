"""A manifest's way onto trial and back."""

from contextlib import nullcontext

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from slipway_operator.agent import trial
from slipway_operator.agent.host import Host
from slipway_operator.agent.static_pods import manifest_of
from slipway_operator.agent.work import ActionFailed
from slipway_operator.core.trial import emulated
from slipway_operator.core.versions import Version

NAME, NEW = "kube-scheduler", "registry:5000/kube-scheduler:v1.34.3"
HELP = """Generic flags:

  -v, --v Level            number for the log level verbosity
      --leader-elect       Start a leader election client. See also --mentioned-in-passing.
"""


def pod(command=(NAME,), image="registry:5000/kube-scheduler:v1.33.4", **metadata):
    return {"metadata": {"name": NAME, **metadata}, "spec": {"containers": [{"image": image, "command": [*command]}]}}


@settings(derandomize=True, deadline=None, database=None)
@given(
    flags=st.lists(st.from_regex(r"--[a-d]{1,3}(=[ -~]{0,5})?", fullmatch=True), max_size=4),
    annotations=st.dictionaries(st.text("ab", min_size=1), st.text(), max_size=2),
    suffix=st.sampled_from(["", "@sha256:" + "0" * 64]),
)
def test_a_trial_can_be_undone_from_the_manifest_alone(flags, annotations, suffix):
    metadata = {"annotations": annotations} if annotations else {}
    plain = pod([f"/usr/local/bin/{NAME}", *flags], f"registry:5000/{NAME}:v1.33.4{suffix}", **metadata)
    tried = trial.on_trial(plain, NEW)
    assert (emulated(tried), trial.image_of(tried)) == (Version(1, 33, 4), NEW)
    assert tried["spec"]["containers"][0]["command"][-1] == "--emulated-version=1.33"
    assert trial.off_trial(tried) == plain == trial.off_trial(plain)


@pytest.mark.parametrize(
    "unfit",
    [
        pod(["sh", "-c", f"exec {NAME}"]),
        pod([NAME, "--"]),
        pod([NAME, "--emulated-version=1.32"]),
        pod([]),
        pod(image=f"{NAME}:latest"),
    ],
)
def test_a_manifest_in_which_the_flag_might_not_take_effect_is_refused(unfit):
    with pytest.raises(ActionFailed, match=f"{NAME}.yaml must"):
        trial.on_trial(unfit, NEW)


@pytest.mark.parametrize(("flag", "is_known"), [("--v=2", True), ("--mentioned-in-passing", False)])
def test_a_reconfiguration_on_trial_may_add_only_what_the_old_release_knows(tmp_path, flag, is_known):
    host = Host(tmp_path, None)
    host.write(manifest_of(NAME), yaml.safe_dump(trial.on_trial(pod(), NEW)).encode())
    trial.keep_flags(host, NAME, HELP)
    with nullcontext() if is_known else pytest.raises(ActionFailed, match=f"v1.33.4, which has no {flag}"):
        assert trial.still_on_trial(host, NAME, pod([NAME, flag])) == trial.on_trial(pod([NAME, flag]), NEW)
