"""The cache tells of each change once, and misses none that fell between two watches."""

from slipway_operator.kube.watch import Change, Informer


def test_changes_are_told_once_even_those_that_a_relist_reveals():
    told = []
    informer = Informer(lambda obj: obj["mark"], lambda obj, deleted: told.append((obj["metadata"]["uid"], deleted)))

    def see(event, uid="", mark=None):
        told.clear()
        informer.see(Change(event, {"metadata": {"name": uid[:1], "uid": uid}, "mark": mark}))
        return list(told)

    see("LISTING")
    for uid in ("a1", "b1", "c1", "d1"):
        assert see("ADDED", uid) == [(uid, False)]
    assert not informer.synced and see("LISTED") == [] and informer.synced
    assert see("MODIFIED", "a1") == see("BROKEN") == []
    assert see("MODIFIED", "a1", "new") == [("a1", False)]
    assert see("DELETED", "d1") == [("d1", True)]

    see("LISTING")
    assert see("ADDED", "a1", "new") == []
    assert see("ADDED", "b2") == [("b1", True), ("b2", False)]
    assert see("LISTED") == [("c1", True)]
    assert informer.marks == {"a": "new", "b": None}
