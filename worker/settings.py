"""The worker's settings. A flag wins over the environment."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, FilePath, SecretStr, ValidationError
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


def _temporal(name: str, variable: str, default: object = None) -> Any:
    """Temporal's own tools read the same variables."""
    return Field(default=default, validation_alias=AliasChoices(f"TEMPORAL_{variable}", f"SLIPWAY_{name.upper()}"))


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

    kubeconfig: str | None = None
    context: str | None = None
    wait_for_cluster: bool = False
    system_namespace: str = DEFAULT_NAMESPACE
    apis: Annotated[Names, NoDecode] = []
    queues: Annotated[Names, NoDecode] = ["main"]

    temporal_address: str = _temporal("temporal_address", "ADDRESS", "localhost:7233")
    temporal_namespace: str = _temporal("temporal_namespace", "NAMESPACE", "default")
    temporal_api_key: SecretStr | None = _temporal("temporal_api_key", "API_KEY")
    temporal_tls: bool | None = _temporal("temporal_tls", "TLS")
    temporal_tls_ca: Path | None = _temporal("temporal_tls_ca", "TLS_SERVER_CA_CERT_PATH")
    temporal_tls_cert: Path | None = _temporal("temporal_tls_cert", "TLS_CLIENT_CERT_PATH")
    temporal_tls_key: Path | None = _temporal("temporal_tls_key", "TLS_CLIENT_KEY_PATH")
    temporal_tls_server_name: str | None = _temporal("temporal_tls_server_name", "TLS_SERVER_NAME")
    task_queue: str = "slipway"

    agent_image: str = ""
    python_image: str = Field(default=PYTHON_IMAGE, pattern=r"^\S+$")
    agent_api_server: str = Field(default="", pattern=r"^(https://.+:\d+/?)?$")
    release_url: str = Field(default="https://dl.k8s.io/release", pattern=r"^https?://")
    default_options: Annotated[dict[str, str], NoDecode, BeforeValidator(_pairs)] = {}

    health_address: str = Field(default="", pattern=r"^(.+:\d+)?$")
    metrics_address: str = Field(default="", pattern=r"^(.+:\d+)?$")
    resync: Seconds = 60
    watch_silence: Annotated[Seconds, AfterValidator(_long_enough)] = 30
    workflow_cache: int = Field(default=200, ge=0)
    retention: Annotated[Duration, NoDecode] = timedelta()
    """The Temporal namespace is made to keep finished workflows at least this long. Only for a Temporal of our own."""

    webhook_url: Webhook | None = None
    slack_webhook_url: Webhook | None = None
    blocked_after: Annotated[Duration, NoDecode] = timedelta(minutes=5)

    _profile: ClientConfigProfile = ClientConfigProfile()

    @property
    def webhooks(self) -> dict[Format, SecretStr]:
        urls: dict[Format, SecretStr | None] = {"json": self.webhook_url, "slack": self.slack_webhook_url}
        return {format: url for format, url in urls.items() if url}

    def with_profile(self) -> Self:
        """Fills in what is not set here from Temporal's own configuration.

        Its file is read only when a variable asks for it, so that a person's default profile never redirects a worker.
        """
        ours = {_variable(name) for name in type(self).model_fields}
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
        names = {name: _variable(name) for name in cls.model_fields}
        keys = {name: names[name] if cls.model_fields[name].validation_alias else name for name in given}
        try:
            return cls(**{keys[name]: value for name, value in given.items()})
        except ValidationError as error:
            problem = error.errors()[0]
            field = str(problem["loc"][0])
            raise BadInput(f"{names.get(field, field)} (or its flag): {problem['msg']}.") from None


def _variable(name: str) -> str:
    alias = Settings.model_fields[name].validation_alias
    return str(alias.choices[0]) if isinstance(alias, AliasChoices) else f"SLIPWAY_{name.upper()}"


class BuiltInSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="SLIPWAY_", env_ignore_empty=True)

    built_in: bool | None = None
    """False never uses it. True uses it although a worker once served the cluster."""
    conda_channel: str = "conda-forge"
    temporal_binary: FilePath | None = None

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
