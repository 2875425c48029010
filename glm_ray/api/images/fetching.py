"""Fetches images from the hosts that the operator has listed, and from no others."""

from collections.abc import Callable, Collection

import aiohttp
from yarl import URL

from glm_ray.api import limits
from glm_ray.api.images.cache import Flaw

TOO_MANY_BYTES = f"its file is larger than {limits.MAX_IMAGE_BYTES // 2**20} MiB"
_MAX_URL_CHARACTERS = 8192
_MAX_CONNECTIONS = 8  # of one request
_NOT_ALLOWED = "its URL is not of a host in this server's allowed_media_domains: send it in base64"


def allowed_url(source: str, allowed_hosts: Collection[str]) -> URL | Flaw:
    """aiohttp is given the very object that was checked, so the two can't read one text in different ways."""
    if len(source) > _MAX_URL_CHARACTERS:
        return Flaw(f"its URL is longer than {_MAX_URL_CHARACTERS:,} characters", is_out_of_reach=True)
    try:
        url = URL(source)
        names = (url.host_subcomponent, f"{url.host_subcomponent}:{url.port}")
    except ValueError:
        return Flaw("its URL is not valid", is_out_of_reach=True)
    if url.scheme in ("http", "https") and url.raw_host and any(name in allowed_hosts for name in names):
        return url
    return Flaw(_NOT_ALLOWED, is_out_of_reach=True)


def new_session() -> aiohttp.ClientSession:
    """For the URLs of one request. They start together, so the time-out is for all of them."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=_MAX_CONNECTIONS),
        timeout=aiohttp.ClientTimeout(total=limits.MAX_FETCH_S),
        headers={"Accept-Encoding": "identity"},
        auto_decompress=False,
        cookie_jar=aiohttp.DummyCookieJar(),
        trust_env=False,
    )


async def fetch(session: aiohttp.ClientSession, url: URL, reserve: Callable[[int], None]) -> bytes | Flaw:
    """`reserve` is told the size of each part as it comes, and may raise. aiohttp's own errors would name the URL."""
    data = bytearray()
    try:
        async with session.get(url, allow_redirects=False) as response:
            if response.status != 200:
                redirects = ", and no redirect is followed" if 300 <= response.status < 400 else ""
                return Flaw(f"its host answered with the status {response.status}{redirects}")
            async for part in response.content.iter_any():
                if len(data) + len(part) > limits.MAX_IMAGE_BYTES:
                    return Flaw(TOO_MANY_BYTES)
                reserve(len(part))
                data += part
    except TimeoutError:
        return Flaw(f"it was not fetched within {limits.MAX_FETCH_S:g} s")
    except (aiohttp.ClientError, ValueError) as error:
        return Flaw(f"fetching it failed with {type(error).__name__}")
    return bytes(data)
