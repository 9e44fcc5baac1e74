"""What the agent does on the standard library: reaching the API server, downloading, and reading certificates."""

import hashlib
import ssl
import threading
from contextlib import aclosing, contextmanager
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from random import Random

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from slipway_operator.agent.actions.certificates import parse_certificate
from slipway_operator.agent.downloads import download
from slipway_operator.agent.work import ActionFailed
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import CONFIG_MAP
from slipway_operator.kube.errors import KubeError
from slipway_operator.kube.in_pod import PodKube
from slipway_operator.kube.watch import watch_objects
from slipway_operator.lab.machines.containers import project_account
from tests.kube.relays import relay

KEY = ec.generate_private_key(ec.SECP256R1())
CONTENT = b"a program" * 1000


def certificate(serial=1, expires=datetime(2099, 1, 1, tzinfo=UTC)):
    """It signs itself, and has neither a key usage nor key identifiers."""
    name = x509.Name.from_rfc4514_string("CN=mirror")
    builder = x509.CertificateBuilder(name, name, KEY.public_key(), serial, datetime(1960, 1, 1), expires)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False)
    return builder.sign(KEY, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def test_a_serial_and_an_expiry_are_read_and_a_damaged_certificate_is_refused():
    random = Random(1)
    for year in (1999, 2026, 2049, 2050, 9999):
        serial, expires = random.getrandbits(random.randrange(8, 159)) + 1, datetime(year, 12, 31, 23, 0, 59, 0, UTC)
        assert parse_certificate(b"a comment\n" + certificate(serial, expires) + certificate())[:2] == (serial, expires)
    der = ssl.PEM_cert_to_DER_cert(certificate().decode())
    for length in range(len(der)):
        with pytest.raises(ValueError):
            parse_certificate(ssl.DER_cert_to_PEM_cert(der[:length]).encode())


async def test_a_watch_outlasts_an_untrusted_address_and_a_rotated_token_and_silence_is_noticed(make_lab, tmp_path):
    lab = make_lab(control_planes=0, workers=0, worker=False)
    with pytest.raises(BadInput, match="Cannot use the service account"):
        PodKube([lab.home.api_url()], tmp_path, silence=2)
    project_account(tmp_path, "default", "expired", lab.home.pki / "ca.crt")
    with mirror(tmp_path / "other") as (impostor, _):
        kube = PodKube([impostor, lab.home.api_url()], tmp_path, silence=2)
        async with aclosing(watch_objects(kube, CONFIG_MAP, "default", labels="watched")) as changes:

            async def next_of(wanted):
                return await anext(obj async for event, obj in changes if event == wanted)

            assert "CERTIFICATE_VERIFY_FAILED" in (await next_of("BROKEN"))["message"]
            assert (await next_of("BROKEN"))["message"] == "Unauthorized"
            (tmp_path / "token").write_text(lab.home.settings.admin_token)
            await next_of("LISTED")
            large = CONFIG_MAP.new("large", "default", labels={"watched": ""}) | {"data": {"text": "é" * 200_000}}
            await kube.create(CONFIG_MAP, large)
            assert (await next_of("ADDED"))["data"] == large["data"]
    assert await kube.get(CONFIG_MAP, "absent", "default") is None
    impatient = PodKube([lab.home.api_url()], tmp_path, silence=0.3)
    with pytest.raises(KubeError, match="timed out"):
        async for _ in impatient.stream("/api/v1/namespaces/default/configmaps", {"watch": "true"}):
            pass


@contextmanager
def mirror(folder):
    """Redirects /moved/, and cuts off its first answer for the file. Yields its address, and who asked for what."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append((self.path, self.headers["Authorization"]))
            body = hashlib.sha256(CONTENT).hexdigest().encode() if self.path.endswith(".sha256") else CONTENT
            self.send_response(302 if "/moved/" in self.path else 404 if "absent" in self.path else 200)
            self.send_header("Location", self.path.replace("/moved/", "/"))
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:10] if asked.count(("/file", None)) == 1 and self.path == "/file" else body)

        def log_message(self, *_):
            pass

    folder.mkdir()
    key = KEY.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (folder / "ca.crt").write_bytes(certificate())
    (folder / "key").write_bytes(key)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "ca.crt", folder / "key")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"https://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()


async def test_a_download_takes_a_proxy_a_login_a_redirect_and_a_second_try(tmp_path, monkeypatch):
    with mirror(tmp_path / "mirror") as (url, asked), relay(int(url.rpartition(":")[2])) as (proxy, seen):
        monkeypatch.setenv("no_proxy", "")
        through = f"http://me:secret@{proxy}"
        ca, file = (tmp_path / "mirror/ca.crt").read_text(), tmp_path / "file"
        with_login = url.replace("//", "//user:pa%24s@")
        await download(f"{with_login}/moved/file", file, "sha256", ca, through)
        assert (file.read_bytes(), seen) == (CONTENT, {"http me:secret"})
        assert asked.count(("/moved/file", "Basic dXNlcjpwYSRz")) == asked.count(("/file", None)) == 2

        with pytest.raises(ActionFailed) as absent:
            await download(f"{with_login}/absent", file, "sha256", ca, through)
        assert str(absent.value) == f"cannot download {url}/absent.sha256: HTTP 404"
        with pytest.raises(ActionFailed, match="A private CA goes in"):
            await download(f"{url}/file", file, "sha256", "", through)
