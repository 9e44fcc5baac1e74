"""Pins and version locks, in the spellings that people use."""

import pytest

from slipway_operator.agent.packages.holds import Move, keep_excludes, move_lock_list, move_lock_table, move_pins

KUBELET, KUBEADM = (Move(name, "1.33.5-1.1", "1.34.3-2.1") for name in ("kubelet", "kubeadm"))


@pytest.mark.parametrize(
    ("names", "move", "before", "after"),
    [
        ("kubelet", KUBELET, "1.33.*", "1.34.*"),
        ("kube*", KUBELET, "1.33*", "1.34*"),
        ("/^kube(let|adm)$/", KUBELET, "1.33.5-1.1", "1.34.3-2.1"),
        ("kubelet:amd64", KUBELET, "/^1.33/", "1.34.3-2.1"),
        ("kubeadm", KUBEADM, "1.33.5-*", "1.34.3-*"),
        ("kubeadm kubelet", KUBEADM, "1.33.*", "1.33.*"),
        ("kubelet", KUBELET, "1.*", "1.*"),
        ("cri-o", KUBELET, "1.33.*", "1.33.*"),
    ],
)
def test_a_pin_moves_with_its_package_and_stays_as_wide(names, move, before, after):
    stanza = f"# 1.33\nPackage: {names}\nPin: version {{}}\nPin-Priority: 1001\n\n"
    rest = "Package: kubelet\nPin: version *\nPin-Priority: -1\n"
    assert move_pins(stanza.format(before) + rest, [move]) == (stanza.format(after) + rest, [])


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("kubelet-0:1.33.5-1.1.*", "kubelet-0:1.34.3-2.1.*"),
        ("0:kubelet-1.33.5-1.1.x86_64", "0:kubelet-1.34.3-2.1.x86_64"),
        ("kube*-1.33.*", "kube*-1.34.*"),
        ("#kubelet-1.33.*", "#kubelet-1.33.*"),
    ],
)
def test_a_version_lock_moves(before, after):
    assert move_lock_list(f"{before}\n", [KUBELET]) == (f"{after}\n", [])


RANGE = '[[packages]]\nname = "kube*"\n[[packages.conditions]]\nkey = "evr"\ncomparator = "<"\nvalue = "1.34"\n'


@pytest.mark.parametrize(
    ("mover", "text", "rule"),
    [
        (move_pins, "Package: kubelet\nPin: release l=stable:v1.33\nPin-Priority: 990", "Pin: release l=stable:v1.33"),
        (move_lock_list, "!kubelet-0:1.34.3-2.1.*\n!kubelet-0:1.32.0-1.*\n", "!kubelet-0:1.34.3-2.1.*"),
        (move_lock_table, RANGE, "kube* < 1.34"),
        (keep_excludes, "[main]\nexclude=kubeadm cri-tools,\n kubelet-1.34*\n", "kubelet-1.34*"),
    ],
)
def test_a_rule_that_cannot_move_is_named(mover, text, rule):
    assert mover(text, [KUBELET]) == (text, [rule])
