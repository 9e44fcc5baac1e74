"""The script in a backup that restores this node, and what it needs: etcd's own tool, and this member's settings."""

import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from slipway_operator.activities.kubeadm.removals import flags_in
from slipway_operator.agent import static_pods
from slipway_operator.agent.etcd import MANIFEST, Etcd
from slipway_operator.agent.host import Host
from slipway_operator.agent.work import ActionFailed

SCRIPT = "restore.sh"
TOOLS = ("etcdutl", "etcdctl")
"""Kubernetes' images of etcd 3.5 have only the second, which can still restore."""

_TEXT = r"""#!/bin/sh
# Restores this control plane to the state of this backup. Every later write to the cluster is lost.
# Run each phase as root, and on every control plane before you begin the next:
#   sh restore.sh stop
#   sh restore.sh data [SNAPSHOT]
#   sh restore.sh start
#   sh restore.sh tidy    (once the cluster is well)
set -eu
umask 077

@SETTINGS@

BACKUP=$(cd "$(dirname "$0")" && pwd)
MANIFESTS=/etc/kubernetes/manifests
STOPPED=/etc/kubernetes/stopped

fail() { echo "error: $*" >&2; exit 1; }
is_running() { grep -qsxE 'etcd|kube-apiserver' /proc/[0-9]*/comm; }
require_stopped() { [ -d "$STOPPED" ] && ! is_running || fail "first run: sh $0 stop"; }

stop() {
  (cd "$BACKUP" && sha256sum --check --quiet SHA256SUMS) || fail "this backup is damaged. Nothing was stopped"
  mkdir -p "$STOPPED"
  find "$MANIFESTS/" -mindepth 1 -maxdepth 1 ! -name '.*' -exec mv -t "$STOPPED" {} +
  if [ -n "$UNIT" ]; then systemctl stop "$UNIT"; fi
  waited=0
  while is_running; do
    waited=$((waited + 1))
    [ "$waited" -le 300 ] || fail "etcd or kube-apiserver still runs. Is the kubelet up? End them, and run this again"
    sleep 1
  done
  echo "Stopped. When every control plane is, run: sh $0 data"
}

data() {
  require_stopped
  [ -n "$NAME" ] || fail "no member of etcd was found on this node. Restore etcd where it runs, then run: sh $0 start"
  snapshot=${1:-$BACKUP/etcd.db}
  [ -r "$snapshot" ] || fail "there is no $snapshot. Copy etcd.db from this folder on $SNAPSHOT_ON, or name a copy"
  rm -rf "$DATA/restoring" "$STOPPED/.restored"
  mkdir -p "$DATA/restoring"
  cat "$snapshot" > "$DATA/restoring/etcd.db"
  # Hardened hosts run no program from /var.
  tool=$STOPPED/.$TOOL
  if [ -n "$TOOL" ]; then install -m 700 "$BACKUP/$TOOL" "$tool"; else tool=etcdutl; fi
  command -v "$tool" > /dev/null || fail "this backup has no tool. Install the etcdutl of this etcd's release"
  # Controllers remember later revisions, and would otherwise trust their caches.
  bump=$("$tool" snapshot restore --help | grep -q -e --bump-revision && echo --bump-revision=1000000000 || true)
  # Members that were given different snapshots get different tokens, and refuse one another.
  token=$(sha256sum < "$DATA/restoring/etcd.db" | cut -c 1-64)
  "$tool" snapshot restore "$DATA/restoring/etcd.db" ${bump:+"$bump" --mark-compacted} \
    --data-dir="$DATA/restoring/new" --name="$NAME" --initial-advertise-peer-urls="$PEER" \
    --initial-cluster="$MEMBERS" --initial-cluster-token="$token"
  chown -R --reference="$DATA" "$DATA/restoring/new"
  # DATA may be a mount point, so all this happens inside it.
  if [ -e "$DATA/member" ]; then mv -T "$DATA/member" "$(mktemp -d "$DATA/replaced-XXXXXX")"; fi
  mv "$DATA/restoring/new/member" "$DATA/member"
  rm -rf "$DATA/restoring"
  touch "$STOPPED/.restored"
  echo "Restored the snapshot $token. When every control plane has said the same, run: sh $0 start"
}

start() {
  [ -z "$NAME" ] || [ -e "$STOPPED/.restored" ] || fail "first run: sh $0 data"
  if [ -n "$UNIT" ]; then systemctl --no-block start "$UNIT"; fi
  # The kubelet starts a pod as soon as it sees the manifest, so the certificates go first.
  tar -xzf "$BACKUP/kubernetes.tar.gz" -C / --exclude="${MANIFESTS#/}"
  tar -xzf "$BACKUP/kubernetes.tar.gz" -C / "${MANIFESTS#/}"
  for file in "$STOPPED"/*; do
    [ ! -e "$file" ] || [ -e "$MANIFESTS/${file##*/}" ] || mv "$file" "$MANIFESTS"
  done
  systemctl restart kubelet
  rm -f "$STOPPED/.restored"
  echo "Started. When the API server answers, restart the kubelet on every worker node."
}

tidy() {
  [ -e "$MANIFESTS/kube-apiserver.yaml" ] || fail "first run: sh $0 start"
  rm -rf "$STOPPED"
  if [ -n "$NAME" ]; then rm -rf "$DATA"/replaced-*; fi
  echo "The data and the manifests from before the restore are deleted."
}

case ${1:-} in
  stop | data | start | tidy) phase=$1; shift; "$phase" "$@" ;;
  *) fail "name a phase: stop, data, start or tidy" ;;
esac
"""


class Process(NamedTuple):
    """The etcd that runs on this node, in a container or under systemd."""

    folder: Path
    settings: dict[str, str]
    """By their flags."""

    @classmethod
    def on(cls, host: Host, etcd: Etcd) -> Self | None:
        """Pods may run an etcd of their own, so it is known by the address at which the cluster's answers."""
        for folder in sorted(host.path("/proc").glob("[0-9]*")):
            with suppress(OSError):  # It has ended.
                if (folder / "comm").read_text().strip() == "etcd":
                    process = cls(folder, _settings_of(folder))
                    served = (process.settings.get(f"--{how}-client-urls", "") for how in ("advertise", "listen"))
                    if {url.rstrip("/") for urls in served for url in urls.split(",")} & {*etcd.urls}:
                        return process
        return None

    def tool(self) -> Path | None:
        """The program that came with it."""
        with suppress(OSError):
            beside = self.folder / "root" / os.path.dirname(os.readlink(self.folder / "exe")).lstrip("/")
            return next((beside / name for name in TOOLS if (beside / name).is_file()), None)
        return None


def _settings_of(process: Path) -> dict[str, str]:
    words, variables = ((process / name).read_text(errors="replace").split("\0") for name in ("cmdline", "environ"))
    assigned = (each.removeprefix("ETCD_").partition("=") for each in variables if each.startswith("ETCD_"))
    found = {f"--{name.lower().replace('_', '-')}": value for name, _, value in assigned}
    return found | {flag: values[-1] for flag, values in flags_in(filter(None, words)).items()}


async def write(host: Host, folder: str, certificates_dir: str, snapshot_on: str) -> str:
    """Returns what a restore on this node will lack, if anything."""
    etcd = Etcd.on(host, certificates_dir)
    process = Process.on(host, etcd) if etcd else None
    if tool := process and process.tool():
        host.write(f"{folder}/{tool.name}", tool, 0o700)
    own = static_pods.last_flags(static_pods.read(host, MANIFEST)) or (process.settings if process else {})
    peers = await _peers(etcd) if etcd and own else {}
    name = own.get("--name", "")
    is_member = name in peers and own.get("--data-dir", "").startswith("/")
    settings = {
        "NAME": name if is_member else "",
        "PEER": ",".join(peers.get(name, [])),
        "MEMBERS": ",".join(f"{each}={url}" for each, urls in sorted(peers.items()) for url in urls),
        "DATA": own.get("--data-dir", ""),
        "UNIT": "etcd" if process and not host.path(MANIFEST).exists() else "",
        "TOOL": tool.name if tool else "",
        "SNAPSHOT_ON": snapshot_on or "the control plane that has it",
    }
    lines = "\n".join(f"{key}={shlex.quote(value)}" for key, value in settings.items())
    host.write(f"{folder}/{SCRIPT}", _TEXT.replace("@SETTINGS@", lines).encode(), 0o700)
    if not is_member:
        return "Its script cannot restore etcd, since no member of it was found on this node."
    return "" if tool else f"It has no tool, since there is no {' or '.join(TOOLS)} beside the running etcd."


async def _peers(etcd: Etcd) -> dict[str, list[str]]:
    """The flags name only the members that there were when this one joined. Empty without etcd's gateway."""
    with suppress(ActionFailed):
        members = await etcd.member_list()
        return {each["name"]: each.get("peerURLs", []) for each in members if each.get("name")}
    return {}
