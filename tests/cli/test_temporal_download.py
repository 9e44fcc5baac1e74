"""Where the built-in Temporal can be downloaded."""

import platform

import pytest

from slipway_operator.core.errors import BadInput
from slipway_operator.worker import built_in_temporal
from slipway_operator.worker.settings import BuiltInSettings


async def test_an_intel_mac_is_told_to_bring_its_own_temporal(monkeypatch, tmp_path):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    settings = BuiltInSettings().model_copy(update={"temporal_binary": None})
    with pytest.raises(BadInput, match=r"no Temporal for Intel Macs.*SLIPWAY_TEMPORAL_BINARY"):
        await built_in_temporal.find_program(settings)
    assert await built_in_temporal.find_program(settings.model_copy(update={"temporal_binary": tmp_path})) == tmp_path
