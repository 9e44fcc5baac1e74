"""Container images made on the spot, since a guest reaches no registry."""

import hashlib
import io
import json
import tarfile
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from labs.driver.commands import run
from labs.guest.debian import PYTHON, with_libraries
from labs.guest.host import Cache

PAUSE = "registry.k8s.io/pause:3.10"
WORKLOAD = "localhost/workload:guest"
OCI = "application/vnd.oci.image"

# Stands in for the real pause program: `-v` exits, which kubeadm's health check needs; otherwise it waits.
PAUSE_SCRIPT = b'#!/bin/sh\n[ "$1" = -v ] && exit 0\ntrap "exit 0" INT TERM\nsleep inf &\nwait\n'


@dataclass(frozen=True)
class Image:
    name: str
    layers: Sequence[Path]
    entrypoint: Sequence[str] = ()

    @property
    def control_plane_only(self) -> bool:
        return any(name in self.name for name in ("etcd", "apiserver", "controller-manager", "scheduler"))


def _add_bytes(archive: tarfile.TarFile, name: str, content: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size, member.mode = len(content), 0o755
    archive.addfile(member, io.BytesIO(content))


def layer(cache: Cache, name: str, contents: Mapping[str, Path | bytes]) -> Path:
    def build(entry: Path) -> None:
        with tarfile.open(entry / "layer.tar", "w", format=tarfile.GNU_FORMAT) as archive:
            for path, content in contents.items():
                if isinstance(content, bytes):
                    _add_bytes(archive, path.lstrip("/"), content)
                else:
                    archive.inodes.clear()  # type: ignore[attr-defined]  # Copies, never hard links.
                    archive.add(content, path.lstrip("/"))

    return cache.built(f"layer-{name}", contents, build) / "layer.tar"


def write_archive(images: Sequence[Image], target: Path, known: Container[str]) -> None:
    """Write an OCI archive for `ctr images import`, without the layers whose digests are `known` there."""
    with tarfile.open(target, "w", dereference=True) as archive:

        def document(kind: str, **content: object) -> dict[str, object]:
            text = json.dumps(content).encode()
            digest = hashlib.sha256(text).hexdigest()
            _add_bytes(archive, f"blobs/sha256/{digest}", text)
            return {"mediaType": f"{OCI}.{kind}.v1+json", "digest": f"sha256:{digest}", "size": len(text)}

        layers = {}
        for path in dict.fromkeys(path for image in images for path in image.layers):
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            layers[path] = {
                "mediaType": f"{OCI}.layer.v1.tar",
                "digest": f"sha256:{digest}",
                "size": path.stat().st_size,
            }
            if f"sha256:{digest}" not in known:
                archive.add(path, f"blobs/sha256/{digest}")
        manifests = []
        for image in images:
            own = [layers[path] for path in image.layers]
            config = document(
                "config",
                architecture="amd64",
                os="linux",
                config={"Env": ["PATH=/usr/local/bin:/usr/sbin:/usr/bin:/bin"], "Entrypoint": image.entrypoint},
                rootfs={"type": "layers", "diff_ids": [each["digest"] for each in own]},
            )
            manifest = document("manifest", schemaVersion=2, config=config, layers=own)
            manifests.append({**manifest, "annotations": {"io.containerd.image.name": image.name}})
        _add_bytes(archive, "index.json", json.dumps({"schemaVersion": 2, "manifests": manifests}).encode())
        _add_bytes(archive, "oci-layout", b'{"imageLayoutVersion": "1.0.0"}')


def system_layer(cache: Cache, debian: Path) -> Path:
    """A shell, nft for kube-proxy, and the C library, which the Kubernetes programs load though they look static."""
    libraries = ("libresolv.so.2", "libpthread.so.0", "libdl.so.2", "librt.so.1", "libutil.so.1")
    files = with_libraries(debian, "/usr/sbin/nft", *(f"/lib/x86_64-linux-gnu/{name}" for name in libraries))
    busybox = debian / "usr/bin/busybox"
    return layer(cache, "system", {**files, "/bin/sh": busybox, "/bin/sleep": busybox, "/pause": PAUSE_SCRIPT})


def kubernetes_images(cache: Cache, debian: Path, programs: Path, version: str, *, etcd: bool) -> list[Image]:
    """The images of one release, under the names that its kubeadm asks for. CoreDNS is left out."""
    system = system_layer(cache, debian)
    images = []
    for name in run(programs / "kubeadm", "config", "images", "list", "--kubernetes-version", version).split():
        program = name.rpartition("/")[2].partition(":")[0]
        if program == "pause":
            images.append(Image(name, [system], ["/pause"]))
        elif program == "etcd" and etcd:
            images.append(Image(name, [system, layer(cache, "etcd", with_libraries(debian, "/usr/bin/etcd"))]))
        elif program.startswith("kube-"):
            own = layer(cache, f"{program}-{version}", {f"/usr/local/bin/{program}": programs / program})
            images.append(Image(name, [system, own]))
    return images


def python_image(cache: Cache, debian: Path, name: str) -> Image:
    """What an agent can count on in the stock Python image: the interpreter, its standard library and nsenter."""
    standard_library = f"usr/lib/python{PYTHON}"
    extensions = sorted(f"/{path.relative_to(debian)}" for path in (debian / standard_library).rglob("*.so"))
    files = with_libraries(debian, "/usr/bin/python3", "/usr/bin/nsenter", "/usr/bin/env", *extensions)
    files |= {f"/usr/local/bin/{each}": files["/usr/bin/python3"] for each in ("python", "python3")}
    files |= with_libraries(debian, "/lib/x86_64-linux-gnu/libgcc_s.so.1")  # A thread loads it when it is cancelled.
    python = layer(cache, "python", {f"/{standard_library}": debian / standard_library, **files})
    return Image(name, [system_layer(cache, debian), python])
