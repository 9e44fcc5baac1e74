"""What a lab is made of, and where it keeps things."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator

from slipway_operator.lab.errors import LabError
from slipway_operator.lab.ports import free_port
from slipway_operator.lab.versions import parse_version

NAMESPACE = "slipway-system"
AGENT_IMAGE = "slipway-agent:lab"


class Fleet(BaseModel):
    """The simulated machines. A running lab can swap one fleet for another."""

    model_config = ConfigDict(extra="forbid")

    control_planes: int = Field(default=1, ge=0)
    workers: int = Field(default=2, ge=0)
    version: str = "v1.33.5"
    # Seconds that `kubeadm upgrade node` takes. Every other simulated delay is a multiple of it.
    pace: float = Field(default=1.0, ge=0)
    # A process per pod with the pod's command, or all agents in one process. "auto" goes by the fleet's size.
    agents: Literal["auto", "processes", "shared", "none"] = "auto"
    # Whether workers and agents reach the API server through the proxy that injects API faults.
    proxy: bool = False
    # Seconds after which workers, and agents that share a process, give up on a silent connection.
    watch_silence: float = Field(default=30, gt=0)

    @field_validator("version")
    @classmethod
    def _normalise(cls, version: str) -> str:
        return str(parse_version(version))

    @property
    def size(self) -> int:
        return self.control_planes + self.workers

    @property
    def control_plane_names(self) -> list[str]:
        return _numbered("cp", self.control_planes)

    @property
    def worker_names(self) -> list[str]:
        return _numbered("worker", self.workers)


def _numbered(prefix: str, count: int) -> list[str]:
    """Padded, so that the names sort in numeric order."""
    return [f"{prefix}-{number:0{len(str(count))}}" for number in range(1, count + 1)]


class Ports(BaseModel):
    etcd: int
    etcd_peer: int
    api: int
    proxy: int
    kubelet: int
    machines: int
    temporal: int
    temporal_ui: int
    temporal_http: int
    temporal_metrics: int

    @classmethod
    def free(cls) -> Self:
        return cls(**{name: free_port() for name in cls.model_fields})


class Settings(BaseModel):
    """Fixed for as long as the lab is up."""

    programs: Path
    ports: Ports
    admin_token: str
    temporal: bool
    audit: bool
    # The lab takes itself down when this process is gone.
    owner_pid: int | None


@dataclass(frozen=True)
class Home:
    """A lab's directory."""

    path: Path

    @property
    def settings_file(self) -> Path:
        return self.path / "lab.json"

    @cached_property
    def settings(self) -> Settings:
        try:
            return Settings.model_validate_json(self.settings_file.read_bytes())
        except (OSError, ValueError):
            raise LabError(f"There is no lab in {self.path}. Start one: slipway lab up --dir {self.path}") from None

    @property
    def state(self) -> Path:
        """Everything but the settings. A new lab in the same directory starts by removing it."""
        return self.path / "state"

    @property
    def pki(self) -> Path:
        return self.state / "pki"

    @property
    def ledger(self) -> Path:
        return self.state / "ledger.jsonl"

    @property
    def timeline(self) -> Path:
        return self.state / "timeline.jsonl"

    @property
    def audit(self) -> Path:
        return self.state / "audit.jsonl"

    @property
    def roots(self) -> Path:
        return self.state / "nodes"

    @property
    def fleet_file(self) -> Path:
        return self.state / "fleet.json"

    def kubeconfig(self, user: str = "admin") -> Path:
        return self.state / "kubeconfigs" / f"{user}.json"

    def log(self, process: str) -> Path:
        return self.state / "logs" / f"{process}.log"

    def api_url(self, *, proxy: bool = False) -> str:
        return f"https://127.0.0.1:{self.settings.ports.proxy if proxy else self.settings.ports.api}"

    @property
    def machines_url(self) -> str:
        return f"http://127.0.0.1:{self.settings.ports.machines}"

    @property
    def release_url(self) -> str:
        return f"{self.machines_url}/release"
