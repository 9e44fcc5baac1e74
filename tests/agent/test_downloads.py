"""A node behind a proxy."""

import hashlib
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from slipway_operator.agent.downloads import fetch_verified, proxy_for
from slipway_operator.agent.host import Host
from slipway_operator.agent.work import ActionFailed


async def test_a_download_goes_through_the_proxy_in_the_nodes_environment_file(tmp_path, monkeypatch):
    for name in ("http_proxy", "https_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    host, asked, url = Host(tmp_path, None), [], "http://mirror.invalid/kubelet"

    async def answer(request):
        asked.append(request.raw_path)
        return web.Response(text=hashlib.sha256(b"new").hexdigest() if request.path.endswith(".sha256") else "new")

    assert proxy_for(url, host) == ""
    async with RawTestServer(answer) as proxy:
        lines = f'PATH="/bin"\n# http_proxy=old\nexport http_proxy="127.0.0.1:{proxy.port}"\nNO_PROXY=.internal\n'
        host.write("/etc/environment", lines.encode())
        assert proxy_for(url, host) == f"http://127.0.0.1:{proxy.port}"
        assert (await fetch_verified(SimpleNamespace(host=host), url, "/kubelet")).read_text() == "new"
    assert asked == [f"{url}.sha256", url]
    assert proxy_for("http://mirror.internal/kubelet", host) == ""

    host.write("/etc/environment", b"http_proxy=ftp://user:secret@proxy\n")
    with pytest.raises(ActionFailed, match=r"/etc/environment: HTTP_PROXY: should be") as refusal:
        proxy_for(url, host)
    assert "secret" not in str(refusal.value)
