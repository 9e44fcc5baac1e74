"""The plan names the Helm releases whose charts rule the target out. The real helm is the judge."""

import base64
import gzip
import json
import subprocess
from random import Random

import pytest

from slipway_operator.core.kinds import SECRET
from slipway_operator.core.versions import Version
from slipway_operator.lab.install import install
from slipway_operator.starter.helm_releases import allows, constraint_against
from tests.deploy.helm import TOOLS
from tests.support import wait_until
from tests.support.rollouts import TARGET

PASSWORD = "hunter2"
CHART = {"apiVersion": "v2", "name": "c", "version": "1.0.0"}


@pytest.fixture
def helm(tmp_path):
    """`helm(*args, template=, **chart)` runs it on a chart made of those."""

    def run(*args, template="", **chart):
        (tmp_path / "chart/templates").mkdir(parents=True, exist_ok=True)
        (tmp_path / "chart/templates/all.yaml").write_text(template)
        (tmp_path / "chart/Chart.yaml").write_text(json.dumps(CHART | chart))
        argv = [install(TOOLS) / "helm", *args, tmp_path / "chart"]
        return subprocess.run(argv, capture_output=True, text=True, env={"HOME": str(tmp_path)})

    return run


def stored(content):
    return {"data": {"release": base64.b64encode(base64.b64encode(gzip.compress(content, 1))).decode()}}


def charted(constraint):
    return json.dumps({"chart": {"metadata": {"kubeVersion": constraint}}}).encode()


@pytest.mark.e2e
def test_constraints_mean_what_they_mean_to_helm(helm):
    chance = Random(0)

    def version():
        parts = [chance.choice(each) for each in (["1"] * 6 + ["0", "2", "*"], ["0", "33", "34", "x"], "034X")]
        suffix = chance.choice(["", "", "", "-0", "-rc.1", "+eks"])
        return chance.choice(["", "v"]) + ".".join(parts[: chance.randint(1, 3)]) + suffix

    def comparison():
        operator = chance.choice(["", "=", "!=", ">", "<", ">=", "=>", "<=", "=<", "~", "~>", "^"])
        return operator + chance.choice(["", " "]) + version()

    def choice():
        both = chance.choice([" ", ",", ", "]).join([comparison(), comparison()])
        return chance.choice([comparison(), comparison(), both, f"{version()} - {version()}"])

    constraints = [" || ".join(choice() for _ in range(1 + n % 4 // 3)) for n in range(800)]
    constraints += ["1.33.x||1.35.x", ">=1.21.0-0  <1.34.0-0"]
    cases = [(each, Version(1, *rest)) for each in constraints for rest in ((33, 0), (34, 0), (34, 3), (35, 1))]
    answers = ", ".join(f'{{{{ semverCompare "{each}" "{at}" }}}}' for each, at in cases)
    rendered = helm("template", "x", template=f"answers: [{answers}]")
    assert rendered.returncode == 0, rendered.stderr
    expected = json.loads(rendered.stdout.partition("answers:")[2])
    assert [case for case, answer in zip(cases, expected, strict=True) if allows(*case) != answer] == []


@pytest.mark.parametrize(
    "secret",
    [
        {},
        {"data": {"release": "bm90IGd6aXA="}},
        stored(b"[" * 100_000),
        stored(charted("<1.0")[:-1] + b" " * 2**24 + b"}"),
        *(
            stored(charted(each))
            for each in (7, ["<1.0"], f"<1.0 {PASSWORD}", "<1.0\x1b[2J", "<1,", "1 ||", "<1 " * 999)
        ),
    ],
)
def test_a_release_that_is_damaged_or_huge_counts_as_unread(secret):
    assert constraint_against(secret, Version(1, 34, 3)) is None


def test_every_plan_names_a_deployed_release_that_rules_the_target_out_and_nothing_else_of_it(make_lab, cli, helm):
    lab = make_lab(workers=1, pace=0)
    slipway, target, old = cli(lab), "v1.35.0", ">=1.21.0-0 <1.35.0-0"
    for release, constraint in (("behind", old), ("mended", old), ("mended", ">=1.21.0-0")):
        flags = ("--install", f"--kubeconfig={lab.kubeconfig}", f"--set=password={PASSWORD}")
        done = helm("upgrade", *flags, release, kubeVersion=constraint)
        assert done.returncode == 0, done.stderr
    assert "kubeVersion" in helm("template", f"--kube-version={target}", "behind", kubeVersion=old).stderr
    labels = {"owner": "helm", "status": "deployed", "name": "broken", "version": "1"}
    lab.apply(SECRET.new("broken", "default", labels=labels) | {"type": "helm.sh/release.v1"} | stored(b"{hunter2"))

    def of_helm(*args, **env):
        shown = slipway(*args, "-o", "json", **env)
        assert PASSWORD not in shown.output
        return [warning for warning in json.loads(shown.stdout)["warnings"] if "Helm" in warning]

    planning = ("upgrade", "--to", target, "--via", TARGET, "--plan")
    behind, broken = of_helm(*planning)
    assert f"default/behind has a chart for Kubernetes {old}" in behind and "default/broken" in broken
    assert behind in slipway(*planning).stdout
    assert of_helm("upgrade", "--to", TARGET, "--plan") == [broken.replace(target, TARGET)]
    assert of_helm("reboot", "--plan") == []

    assert behind in slipway(*planning[:-1], "--name", "up", "--gates", "start").stderr
    wait_until(lambda: lab.list("ConfigMap", "slipway-system", labels="slipway.dev/owner-uid"))
    assert of_helm("plan", "up") == [behind, broken]
    (unchecked,) = of_helm(*planning, KUBECONFIG=lab.home.kubeconfig("worker"))
    assert "may not list and get Secrets" in unchecked
