"""The node's proxy variables for apt and dnf, with their passwords kept out of command lines and of output."""

import re
import shlex

from agent.downloads import proxy_variables
from agent.host import Host

_WITH_VARIABLES = ("sh", "-c", '. "$0" && exec "$@"')


def through_proxy(host: Host, scratch: str) -> list[str]:
    """The start of a command. The variables go in a private file, since every account can read a command line."""
    lines = [f"export {name}={shlex.quote(value)}\n" for name, value in proxy_variables(host).items()]
    if not lines:
        return []
    host.write(f"{scratch}/proxies", "".join(lines).encode())
    return [*_WITH_VARIABLES, f"{scratch}/proxies"]


def without_logins(host: Host, text: str) -> str:
    """A program that cannot parse a proxy's address quotes it whole, so the known ones are looked for as they are."""
    for value in proxy_variables(host).values():
        if login := value.split("://", 1)[-1].rpartition("@")[0]:
            text = text.replace(f"{login}@", "")
    return re.sub(r"//[^/\s]*@", "//", text)
