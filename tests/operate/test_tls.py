"""Mutual TLS to Temporal. Its development server has none, so a terminating proxy stands before it."""

import asyncio
import ssl
from contextlib import suppress

import pytest
import tomlkit
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest

from slipway_operator.core.errors import BadInput
from slipway_operator.worker.connections import connect_temporal
from slipway_operator.worker.settings import Settings


async def pipe(reader, writer):
    with suppress(OSError):
        while chunk := await reader.read(65536):
            writer.write(chunk)
    writer.close()


@pytest.fixture
def lab(make_lab):
    return make_lab(control_planes=0, workers=0, worker=False)


async def test_temporal_is_reached_only_with_its_authority_its_name_and_a_client_certificate(
    lab, tmp_path, monkeypatch
):
    authority, cert, key = (lab.home.pki / name for name in ("ca.crt", "server.crt", "server.key"))
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=authority)
    tls.load_cert_chain(cert, key)
    tls.verify_mode = ssl.CERT_REQUIRED
    tls.set_alpn_protocols(["h2"])

    async def forward(reader, writer):
        answers, requests = await asyncio.open_connection("127.0.0.1", lab.home.settings.ports.temporal)
        await asyncio.gather(pipe(reader, requests), pipe(answers, writer))

    proxy = await asyncio.start_server(forward, "127.0.0.1", 0, ssl=tls)
    right = {
        "temporal_address": f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}",
        "temporal_tls_ca": authority,
        "temporal_tls_cert": cert,
        "temporal_tls_key": key,
        "temporal_tls_server_name": "localhost",
    }
    client = await connect_temporal(Settings.load(**right))
    described = await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace="default"))
    assert described.namespace_info.name == "default"

    async def refused(**wrong):
        with pytest.raises(BadInput, match="TLS settings"):
            await connect_temporal(Settings.load(**right | wrong))

    await asyncio.gather(
        refused(temporal_tls_ca=None),
        refused(temporal_tls_server_name="another-name"),
        refused(temporal_tls_cert=None, temporal_tls_key=None),
    )

    config = tmp_path / "temporal.toml"
    files = {"server_ca_cert_path": str(authority), "client_cert_path": str(cert), "client_key_data": key.read_text()}
    profile = {"address": right["temporal_address"], "namespace": "filed", "tls": files | {"server_name": "wrong"}}
    config.write_text(tomlkit.dumps({"profile": {"prod": profile}}))
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(config))
    monkeypatch.setenv("TEMPORAL_PROFILE", "prod")
    monkeypatch.setenv("TEMPORAL_TLS_SERVER_NAME", "localhost")
    assert (await connect_temporal(Settings.load().with_profile())).namespace == "filed"
    assert Settings.load(temporal_namespace="flagged").with_profile().temporal_namespace == "flagged"
    for content in ("[profile.other]", '[profile.prod]\napi_key = "secret'):
        config.write_text(content)
        with pytest.raises(BadInput, match="TEMPORAL_PROFILE") as refusal:
            Settings.load().with_profile()
        assert "secret" not in str(refusal.value)
    proxy.close()
