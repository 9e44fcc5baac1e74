"""The worker's settings. A flag wins over the environment."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, FilePath, SecretStr, ValidationError
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict
from temporalio.envconfig import ClientConfigProfile

from slipway_operator.activities.notifications import Format
from slipway_operator.core.agent_pods import PYTHON_IMAGE
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import NAMESPACE
from slipway_operator.core.objects import dig
from slipway_operator.core.text import Duration, Names, first_line
from slipway_operator.kube.client import Kube

DEFAULT_NAMESPACE = "slipway-system"
_NEVER = timedelta(days=3650).total_seconds()


def _temporal(name: str, description: str, variable: str = "", default: object = None) -> Any:
    """Temporal's own tools read the same variables."""
    alias = AliasChoices(f"TEMPORAL_{variable or name.upper()}", f"SLIPWAY_TEMPORAL_{name.upper()}")
    return Field(default=default, description=description, validation_alias=alias)


def _webhook(url: SecretStr) -> SecretStr:
    text = url.get_secret_value().strip()
    if not re.fullmatch(r"https?://\S+", text):
        raise ValueError("should be a URL that starts with https:// or http://")
    return SecretStr(text)


def _long_enough(seconds: float) -> float:
    if seconds < 2:
        raise ValueError("should be at least 2, or 0 for no limit")
    return seconds


def _pairs(text: object) -> object:
    if not isinstance(text, str):
        return text
    pairs = [line.partition("=") for line in text.splitlines() if line.strip()]
    if not all(equals for _, equals, _ in pairs):
        raise ValueError("should hold one name=value on each line, such as drain-timeout=30m")
    return {name.strip().removeprefix("slipway.dev/"): value.strip() for name, _, value in pairs}


Webhook = Annotated[SecretStr, AfterValidator(_webhook)]
Seconds = Annotated[float, Field(ge=0), AfterValidator(lambda seconds: min(seconds or _NEVER, _NEVER))]
"""Zero means no limit, as in kubectl."""


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="SLIPWAY_", env_ignore_empty=True)

    kubeconfig: str | None = Field(
        default=None, description="The cluster's kubeconfig. Default: as in kubectl, then the pod's account."
    )
    context: str | None = Field(default=None, description="The kubeconfig context to use.")
    wait_for_cluster: bool = Field(
        default=False, description="Start even while the API server is away, rather than exit. The chart sets it."
    )
    system_namespace: str = Field(
        default=DEFAULT_NAMESPACE, description="The namespace for plans, locks, agents and their tasks."
    )
    apis: Annotated[Names, NoDecode] = Field(
        default=[],
        description="The APIs to serve, with commas between. Workers on one task queue need the same. Default: all.",
    )
    queues: Annotated[Names, NoDecode] = Field(default=["main"], description="The queues to serve: main, ansible.")

    temporal_address: str = _temporal("address", "Temporal's host:port.", default="localhost:7233")
    temporal_namespace: str = _temporal("namespace", "The Temporal namespace.", default="default")
    temporal_api_key: SecretStr | None = _temporal("api_key", "An API key. Prefer the variable: flags show in ps.")
    temporal_tls: bool | None = _temporal("tls", "Use TLS. An API key or a TLS file implies it.")
    temporal_tls_ca: Path | None = _temporal(
        "tls_ca", "The file of the CA that signed Temporal's certificate.", "TLS_SERVER_CA_CERT_PATH"
    )
    temporal_tls_cert: Path | None = _temporal(
        "tls_cert", "The file of a client certificate, for mutual TLS.", "TLS_CLIENT_CERT_PATH"
    )
    temporal_tls_key: Path | None = _temporal("tls_key", "The file of that certificate's key.", "TLS_CLIENT_KEY_PATH")
    temporal_tls_server_name: str | None = _temporal("tls_server_name", "The name to expect in Temporal's certificate.")
    task_queue: str = Field(default="slipway", description="Temporal's task queue. Each cluster needs its own.")

    agent_image: str = Field(default="", description="An image with Slipway in it, for agents to run.")
    python_image: str = Field(
        default=PYTHON_IMAGE,
        pattern=r"^\S+$",
        description="Without an agent image, agents run the worker's code in this Python image.",
    )
    agent_api_server: str = Field(
        default="",
        pattern=r"^(https://.+:\d+/?)?$",
        description="The https://host:port at which agents reach the API server. Default: the Service's address.",
    )
    release_url: str = Field(
        default="https://dl.k8s.io/release", pattern=r"^https?://", description="Where nodes get Kubernetes binaries."
    )
    default_options: Annotated[dict[str, str], NoDecode, BeforeValidator(_pairs)] = Field(
        default={}, description="Rollout options for resources that do not set them, with one name=value on each line."
    )

    health_address: str = Field(
        default="", pattern=r"^(.+:\d+)?$", description="The host:port for /healthz and /readyz. Default: off."
    )
    metrics_address: str = Field(
        default="", pattern=r"^(.+:\d+)?$", description="The ip:port for Prometheus metrics. Default: off."
    )
    resync: Seconds = Field(
        default=60,
        description="Seconds between looks for workflows that were lost, or that an older worker started. 0 is never.",
    )
    watch_silence: Annotated[Seconds, AfterValidator(_long_enough)] = Field(
        default=30, description="Seconds after which a silent connection is replaced. 0 is never. Agents wait 60."
    )
    workflow_cache: int = Field(default=200, ge=0, description="How many workflows are kept in memory.")
    retention: Annotated[Duration, NoDecode] = Field(
        default=timedelta(),
        description="Make the Temporal namespace keep finished workflows at least this long, such as 90d. "
        "The chart sets it only for its own Temporal. Default: off.",
    )

    webhook_url: Webhook | None = Field(default=None, description="Gets each notification as a POST of JSON.")
    slack_webhook_url: Webhook | None = Field(
        default=None, description="Gets each notification in the format of Slack's incoming webhooks."
    )
    blocked_after: Annotated[Duration, NoDecode] = Field(
        default=timedelta(minutes=5), description="How long without progress counts as blocked, for notifications."
    )

    _profile: ClientConfigProfile = ClientConfigProfile()

    @property
    def webhooks(self) -> dict[Format, SecretStr]:
        urls: dict[Format, SecretStr | None] = {"json": self.webhook_url, "slack": self.slack_webhook_url}
        return {format: url for format, url in urls.items() if url}

    def with_profile(self) -> Self:
        """Fills in what is not set here from Temporal's own configuration.

        Its file is read only when a variable asks for it, so that a person's default profile never redirects a worker.
        """
        ours = {variable_of(name, field) for name, field in type(self).model_fields.items()}
        theirs = {name: value for name, value in os.environ.items() if value and name not in ours}
        file = theirs.get("TEMPORAL_CONFIG_FILE")
        if file and not Path(file).is_file():
            raise BadInput(f"TEMPORAL_CONFIG_FILE: there is no file {file}.")
        try:
            wanted = bool(file or theirs.get("TEMPORAL_PROFILE"))
            profile = ClientConfigProfile.load(disable_file=not wanted, override_env_vars=theirs)
        except RuntimeError as error:
            # The later lines quote the file, which may hold a key.
            raise BadInput(f"Cannot use TEMPORAL_CONFIG_FILE or TEMPORAL_PROFILE: {first_line(str(error))}") from None
        found = {
            "temporal_address": profile.address,
            "temporal_namespace": profile.namespace,
            "temporal_api_key": profile.api_key and SecretStr(profile.api_key),
        }
        filled = self.model_copy(update={k: v for k, v in found.items() if v and k not in self.model_fields_set})
        filled._profile = profile
        return filled

    @property
    def profile(self) -> ClientConfigProfile:
        """For its TLS settings and gRPC metadata."""
        return self._profile

    @classmethod
    def load(cls, **flags: Any) -> Self:
        given = {name: value for name, value in flags.items() if value is not None}
        names = {name: variable_of(name, field) for name, field in cls.model_fields.items()}
        keys = {name: names[name] if cls.model_fields[name].validation_alias else name for name in given}
        try:
            return cls(**{keys[name]: value for name, value in given.items()})
        except ValidationError as error:
            problem = error.errors()[0]
            field = str(problem["loc"][0])
            raise BadInput(f"{names.get(field, field)} (or its flag): {problem['msg']}.") from None


def variable_of(name: str, field: FieldInfo) -> str:
    alias = field.validation_alias
    return str(alias.choices[0] if isinstance(alias, AliasChoices) else alias or f"SLIPWAY_{name.upper()}")


class BuiltInSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="SLIPWAY_", env_ignore_empty=True)

    built_in: bool | None = Field(
        default=None,
        description="With false, a command never installs or serves anything. "
        "With true, it takes a cluster back from a worker that is gone for good.",
    )
    conda_channel: str = Field(
        default="conda-forge", description="Where Temporal is downloaded from, such as a mirror of conda-forge."
    )
    temporal_binary: FilePath | None = Field(
        default=None, description="Your own copy of the temporal command, so that nothing is downloaded."
    )

    @classmethod
    def load(cls) -> Self:
        try:
            return cls()
        except ValidationError as error:
            problem = error.errors()[0]
            raise BadInput(f"SLIPWAY_{str(problem['loc'][0]).upper()}: {problem['msg']}.") from None


def _state_home() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state").absolute()


async def state_folder(kube: Kube) -> Path:
    """Named after the uid of kube-system, which is the same through every context and address."""
    return _state_home() / "slipway" / str(dig(await kube.get(NAMESPACE, "kube-system"), "metadata", "uid"))


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(f"Cannot write to {folder}: {error.strerror}. Mend that, or set XDG_STATE_HOME.") from None
