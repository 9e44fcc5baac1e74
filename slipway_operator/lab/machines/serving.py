import ssl

from aiohttp import web

from slipway_operator.lab.settings import Home


async def listen(app: web.Application, port: int, *, tls_of: Home | None = None) -> None:
    """Serves on loopback for the rest of the process's life, with the lab's certificate if `tls_of` is given."""
    tls = None
    if tls_of:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(tls_of.pki / "server.crt", tls_of.pki / "server.key")
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, ssl_context=tls, backlog=4096).start()
