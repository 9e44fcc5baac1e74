"""What a release would die of."""

from resources.kubeadm.removals import check_releases
from resources.versions import Version


def test_a_removed_gate_blocks_and_a_release_beyond_the_table_warns():
    cluster = {"featureGates": {"EtcdLearnerMode": True, "RootlessControlPlane": True}}
    assert check_releases([Version(1, 32, 1)], cluster) == []
    found = check_releases([Version(1, 33, 1), Version(1, 99, 0)], cluster)
    assert [(each.name, each.blocking) for each in found] == [
        ("kubeadm/EtcdLearnerMode", True),
        ("release/v1.99.0", False),
    ]
