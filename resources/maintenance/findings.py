"""What a policy learns from a child that has ended."""

from collections.abc import Mapping
from datetime import datetime

from resources.kubeadm.certificates import LEAVES, Certificate
from resources.maintenance.children import Child
from resources.maintenance.models import CertificateCheck, LastUpgrade, Memory, RebootCheck, Work
from resources.model import Json
from resources.node_rollout.actions import REQUIRED
from resources.node_rollout.status import doubts


def learn(memory: Memory, child: Child, reports: Mapping[str, Json], now: datetime) -> Memory:
    """`reports` holds what each node told the child. Work that changes certificates has them read again."""
    memory = memory.but(concluded=child.number)
    match child.work:
        case Work.UPGRADE:
            done = LastUpgrade(time=now, generation=child.generation, version=child.version, start_time=child.created)
            return memory.but(last_upgrade=done, certificates=_outdated(memory.certificates))
        case Work.RENEW:
            return memory.but(just_renewed=True, certificates=_outdated(memory.certificates))
        case Work.REBOOT:
            if (last := memory.reboots) is None:
                return memory
            known = [*last.doubts, *doubts(reports)]
            return memory.but(reboots=last.but(required=child.summary.left_out, tried=True, doubts=known))
        case Work.CHECK_REBOOTS:
            required = sorted(node for node, report in reports.items() if report.get(REQUIRED))
            check = RebootCheck(time=now, generation=child.generation, required=required, doubts=doubts(reports))
            return memory.but(reboots=check)
        case Work.CHECK_CERTIFICATES:
            return memory.but(just_renewed=False, certificates=_certificates(child, reports, now))


def _outdated(check: CertificateCheck | None) -> CertificateCheck | None:
    """It stays, so that the metric does."""
    return check and check.but(generation=0, renewable_expiry=None)


def _certificates(child: Child, reports: Mapping[str, Json], now: datetime) -> CertificateCheck:
    found = [Certificate.model_validate(each) for report in reports.values() for each in report.get("certificates", [])]
    external = {each.name for each in found if each.name in LEAVES and each.external}
    renewable = [each for each in found if each.name in LEAVES and each.name not in external]
    return CertificateCheck(
        time=now,
        generation=child.generation,
        expiry=min((each.expires for each in found), default=None),
        renewable_expiry=min((each.expires for each in renewable), default=None),
        renewable=sorted({each.name for each in renewable}) if external else [],
    )
