"""A data plane keeps its Roles and Nodes, passes orders and controls down to them, and sums up how they fare."""

from slipway_operator.activities.dataplane import runs, status
from slipway_operator.activities.dataplane.models import PLANE_NODE, ROLE, PlaneSpec, RoleSpec
from slipway_operator.activities.dataplane.plan import plane_named_by, plane_spec, unlisted, wanted_nodes, wanted_roles
from slipway_operator.activities.dataplane.runs import Order, run_of
from slipway_operator.activities.dataplane.status import SETUP_COMPLETE
from slipway_operator.activities.dataplane.steps import Observation, Query, Steps, by_name, check_free, put, step
from slipway_operator.core.controls import Controls
from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotate, annotations_of, dig, digest, is_controlled_by, name_of
from slipway_operator.core.status import STATUS, fingerprint
from slipway_operator.kube.waits import Subject


def _role_mark(role: Json) -> object:
    return fingerprint(role), annotations_of(role).get(STATUS)


class PlaneActivities(Steps):
    @step("dataplane-prepare-plane")
    async def prepare(self, query: Query, plane: Json) -> Observation:
        """Adopts the record and acts on a cancel, which works even while the spec is invalid."""
        owner = query.owner
        plane = await self.patch(owner, plane, runs.adopting(plane))
        run = run_of(plane)
        if Controls.of(plane).cancel:
            plane = await self._clear_node_flags(owner, plane)
        if Controls.of(plane).cancel and run.is_open:
            # The data plane stays running until its roles have stopped.
            for role in await self._members(owner, plane):
                order = Order(id=run.id + runs.WITHDRAWN, uid=role["metadata"]["uid"], withdrawn=True)
                await self.kube.patch(ROLE, role, order.patch())
            plane = await self.patch(owner, plane, runs.taking(plane, run.but(state="running", withdrawn=True)))
        elif Controls.of(plane).cancel:
            plane = await self.patch(owner, plane, runs.cancelling(plane))
        return Observation(fingerprint=fingerprint(plane))

    @step("dataplane-sync-children")
    async def sync_children(self, query: Query, plane: Json) -> Observation:
        owner = query.owner
        spec = plane_spec(plane)
        roles, nodes = [await by_name(self.kube, kind, owner.namespace) for kind in (ROLE, PLANE_NODE)]
        for kind, existing, listed in ((ROLE, roles, spec.roles.keys()), (PLANE_NODE, nodes, spec.nodes.keys())):
            for name in existing.keys() & listed:
                check_free(kind, existing[name], owner)
        own = {name_of(node): node for node in wanted_nodes(owner, plane, nodes)}
        for role in wanted_roles(owner, plane, roles, list((nodes | own).values())):
            roles[name_of(role)] = await put(self.kube, ROLE, role, roles.get(name_of(role)))
        for name, node in own.items():
            await put(self.kube, PLANE_NODE, node, nodes.get(name))
        strays = {name: node.role for name, node in spec.nodes.items() if node.role and node.role not in roles}
        notes = [f"Node {name} names the role {role}, which does not exist." for name, role in strays.items()]
        kept = unlisted(owner, ROLE, roles, spec.roles) + unlisted(owner, PLANE_NODE, nodes, spec.nodes)
        return Observation(notes=notes[:10] + kept)

    @step("dataplane-begin-plane")
    async def begin(self, query: Query, plane: Json) -> Observation:
        owner = query.owner
        spec = plane_spec(plane)
        if flagged := sorted(runs.flags_of(plane) - {runs.OWN_FLAG}):
            order = Order(id=digest([owner.uid, plane["metadata"]["generation"]]))
            for name in flagged:
                node = Ref(kind=PLANE_NODE, name=name, namespace=owner.namespace)
                await self.kube.edit(node, lambda each: order.but(uid=each["metadata"]["uid"]).patch())
            plane = await self._clear_node_flags(owner, plane)
        if runs.is_flagged(plane) and run_of(plane).state != "running":
            plane = await self.patch(owner, plane, runs.beginning(plane, spec.deploy_strategy, {}))
        return Observation(fingerprint=fingerprint(plane))

    @step("dataplane-direct-roles", Subject(ROLE, mark=_role_mark))
    async def direct_roles(self, query: Query, plane: Json) -> Observation:
        """Passes the order and the controls down, and waits for as long as any Role works on the order."""
        owner = query.owner
        spec = plane_spec(plane)
        run = run_of(plane)
        roles = await self._members(owner, plane)
        if run.is_open:
            # A Role that was deleted and made again has lost its record, and would run every service again.
            run = run.but(roles={name_of(role): role["metadata"]["uid"] for role in roles} | run.roles)
            plane = await self.patch(owner, plane, run.patch())
            roles = [role for role in roles if role["metadata"]["uid"] == run.roles[name_of(role)]]
        roles = [await self._pass_down(plane, spec, role) for role in roles]
        if run.is_open:
            lost = sorted(run.roles.keys() & spec.roles.keys() - set(map(name_of, roles)))
            plane = await self.patch(owner, plane, status.judge(run, roles, lost).patch())
        await self.write_status(owner, plane, [SETUP_COMPLETE])
        seen = Observation(summary=status.plane_summary(owner, plane, roles, query.notes))
        if run_of(plane).state == "running":
            return seen.but(outcome="waiting")
        return seen.but(outcome="superseded") if runs.is_flagged(plane) else seen

    async def _clear_node_flags(self, owner: Ref, plane: Json) -> Json:
        cleared = {name: {"deployStrategy": {"deploy": False}} for name in runs.flags_of(plane) - {runs.OWN_FLAG}}
        return await self.patch(owner, plane, {"spec": {"nodes": cleared}}) if cleared else plane

    async def _members(self, owner: Ref, plane: Json) -> list[Json]:
        """The Roles that name this data plane, except idle ones that have left its spec."""
        listed = dig(plane, "spec", "roles", default={})
        return [
            role
            for name, role in (await by_name(self.kube, ROLE, owner.namespace)).items()
            if plane_named_by(role) == owner.name
            if name in listed or not is_controlled_by(role, owner.uid) or runs.is_busy(role)
        ]

    async def _pass_down(self, plane: Json, spec: PlaneSpec, role: Json) -> Json:
        run = run_of(plane)
        uid = role["metadata"]["uid"]
        shared = run.selection
        selection = shared.over(spec.roles.get(name_of(role), RoleSpec()).deploy_strategy)
        order = Order(id=run.id, uid=uid, selection=selection, shares_limit=bool(shared.ansible_limit))
        if name_of(role) not in spec.roles and is_controlled_by(role, plane["metadata"]["uid"]):
            # It has left the data plane. It may end a deploy that it has begun, and begins none.
            patch = annotate({runs.ORDER: None} if runs.is_ordered(role) else {})
        else:
            patch = order.patch() if run.is_open and not run.withdrawn else annotate({})
        annotations = patch["metadata"]["annotations"]
        annotations[runs.HELD] = "true" if Controls.of(plane).paused else None
        if runs.is_retried(plane, run_of(role)):
            annotations[runs.RETRY] = run_of(role).retry_token
        return await self.kube.patch(ROLE, role, patch) or role
