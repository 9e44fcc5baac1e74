"""A real Chromium, driven through its WebDriver. It can resolve no name, so it reaches only the lab's loopback."""

import base64
import json
import os
import re
import shutil
import subprocess
from contextlib import contextmanager
from urllib.request import ProxyHandler, Request, build_opener

import pytest

_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-dev-shm-usage",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class Browser:
    def __init__(self, url):
        self._url = url

    def ask(self, method, path="", body=None):
        request = Request(self._url + path, body and json.dumps(body).encode(), method=method)
        with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
            return json.load(response)["value"]

    def open(self, url, *, width=1400, height=1000):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.ask("POST", "/goog/cdp/execute", {"cmd": "Emulation.setDeviceMetricsOverride", "params": size})
        self.ask("POST", "/url", {"url": url})

    def evaluate(self, expression):
        return self.ask("POST", "/execute/sync", {"script": f"return {expression}", "args": []})

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self.ask("GET", "/screenshot")))


@contextmanager
def chromium(folder):
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("chromium and chromedriver are not installed")
    flags = [*_FLAGS, f"--user-data-dir={folder}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    with subprocess.Popen(["chromedriver", "--port=0"], stdout=subprocess.PIPE, text=True) as driver:
        try:
            port = next(found[1] for line in driver.stdout if (found := re.search(r"successfully on port (\d+)", line)))
            url = f"http://127.0.0.1:{port}/session"
            options = {"goog:chromeOptions": {"binary": shutil.which("chromium"), "args": flags}}
            session = Browser(url).ask("POST", body={"capabilities": {"alwaysMatch": options}})
            browser = Browser(f"{url}/{session['sessionId']}")
            try:
                yield browser
            finally:
                browser.ask("DELETE")
        finally:
            driver.terminate()
