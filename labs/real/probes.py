import aiohttp


async def answers(session: aiohttp.ClientSession, url: str, timeout: float = 15) -> bool:
    """As the kubelet's HTTP probe, which verifies no certificate."""
    try:
        async with session.get(url, ssl=False, timeout=aiohttp.ClientTimeout(total=timeout)) as response:
            await response.read()
            return response.ok
    except (aiohttp.ClientError, TimeoutError):
        return False
