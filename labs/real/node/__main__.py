"""A node's main process."""

import asyncio
import json
import logging
import os
import socket
from contextlib import closing
from pathlib import Path

from labs.real.layout import CONTROL_SOCKET, Layout
from labs.real.node.images import Images
from labs.real.node.kubelet import Kubelet
from labs.real.node.runtime import Runtime
from labs.real.node.service import KubeletService
from labs.real.node.systemd import Systemd
from slipway_operator.lab.machines.machine import Exit


async def main(layout: Layout) -> None:
    images = Images(layout)
    runtime = Runtime(layout, images)
    name = socket.gethostname()
    service = KubeletService(lambda version, flags: Kubelet(name, layout.address(name), version, flags, runtime).run())
    systemd = Systemd(service)
    programs = {
        "systemctl": systemd.systemctl,
        "systemd-run": systemd.run,
        "journalctl": systemd.journalctl,
        "crictl": runtime.crictl,
    }

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer):
            program, *args = json.loads(await reader.readline())
            try:
                exit_code, output = 0, await programs[program](args)
            except Exit as end:
                exit_code, output = end.code, str(end)
            writer.write(json.dumps([exit_code, output and f"{output}\n"]).encode())

    cri = await images.serve_cri()
    Path(CONTROL_SOCKET).parent.mkdir()
    async with await asyncio.start_unix_server(answer, CONTROL_SOCKET):
        await cri.wait_for_termination()


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"  # Every child execs at once.
    asyncio.run(main(Layout.read()))
