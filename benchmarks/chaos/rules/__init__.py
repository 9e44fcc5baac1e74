"""The safety rules, and those of visits, of configuration and of trials.

Each reads the evidence of one round in one cluster, and yields what breaks it.
"""

from collections.abc import Callable, Iterator

from benchmarks.chaos.evidence import Evidence
from benchmarks.chaos.rules import configuration, mixtures, rollouts, trials, visits

RULES: dict[str, Callable[[Evidence], Iterator[str]]] = {
    "S1": rollouts.quorum,
    "S2": rollouts.no_work_on_a_busy_node,
    "S3": rollouts.checked_before_the_blow,
    "S4": rollouts.only_a_drain_moves_a_pod,
    "S5": rollouts.back_as_healthy_as_before,
    "S6": rollouts.one_answer_for_one_question,
    "S7": rollouts.a_stop_is_a_stop,
    "S8": rollouts.one_cluster,
    "S9": rollouts.deadlines_and_sizes_hold,
    "S10": rollouts.no_command_repeats_unasked,
    "S11": mixtures.what_was_approved_runs,
    "S12": mixtures.the_latest_intent_wins,
    "S13": mixtures.only_watched_time_counts,
    "S14": mixtures.limits_belong_to_the_cluster,
    "S15": mixtures.every_wait_has_a_way_out,
    "S16": mixtures.private_by_default,
    "V1": visits.only_while_drained,
    "V2": visits.downloads_come_first,
    "V3": visits.one_visit,
    "V4": visits.the_same_versions,
    "V5": visits.kubernetes_stays,
    "C1": configuration.what_fails_goes_back,
    "C2": configuration.only_what_differs_restarts,
    "C3": configuration.the_config_maps_say_what_runs,
    "C4": configuration.edits_survive,
    "T1": trials.only_an_answer_commits,
    "T2": trials.new_binaries_emulate_until_the_commit,
    "T3": trials.the_way_back_leaves_no_trace,
}


def breaches(seen: Evidence) -> list[str]:
    return list(dict.fromkeys(f"{name}: {breach}" for name, rule in RULES.items() for breach in rule(seen)))
