"""Which proxy leads to an API server. Python's own rules differ from Go's, and so from kubectl's."""

from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit

from slipway_operator.core.errors import BadInput


def checked_proxy(url: str, field: str) -> str:
    """The URL with a port. A refusal does not quote it, since it may hold a password."""
    with suppress(ValueError):
        parts = urlsplit(url.replace("socks5h://", "socks5://"))
        usual = {"http": 80, "https": 443, "socks5": 1080}.get(parts.scheme)
        if usual and parts.hostname:
            return f"{parts.scheme}://{parts.netloc}" + ("" if parts.port else f":{usual}")
    raise BadInput(f"{field}: should be an http://, https:// or socks5:// address.")


def proxy_from_environment(server: str, environment: Mapping[str, str]) -> str:
    def variable(name: str) -> str:
        return environment.get(name) or environment.get(name.lower(), "")

    parts = urlsplit(server)
    name = f"{parts.scheme.upper()}_PROXY"
    host = parts.hostname or ""
    port = parts.port or (443 if parts.scheme == "https" else 80)
    exempt = ["127.0.0.0/8", "::1", *variable("NO_PROXY").lower().split(",")]
    proxy = variable(name)
    if not proxy or host == "localhost" or any(_covers(entry.strip(), host, port) for entry in exempt):
        return ""
    return checked_proxy(proxy if "://" in proxy else f"http://{proxy}", name)


def _covers(entry: str, host: str, port: int) -> bool:
    """Whether an entry of NO_PROXY exempts this host.

    An entry is *, a network, or an address or a domain with an optional port. A leading dot means only subdomains.
    """
    entry = entry.removesuffix(f":{port}") if entry.count(":") == 1 or entry.startswith("[") else entry
    try:
        address = ip_address(host)
    except ValueError:
        domain = entry.removeprefix("*")
        return entry == "*" or (bool(entry) and (host == entry or host.endswith("." + domain.removeprefix("."))))
    with suppress(ValueError):
        return address in ip_network(entry.strip("[]"), strict=False)
    return entry == "*"
