"""Downloads many small objects concurrently, with aiohttp."""

import asyncio
import atexit
import functools
import os
import re
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from urllib.parse import quote

import aiohttp
import google_crc32c
from google.auth.transport.requests import Request

from image_shards.storage.gcs import objects
from image_shards.storage.gcs.client import (
    call_with_retries,
    get_client,
    get_credentials,
    split_path,
)

MAX_CONCURRENT_REQUESTS = 64
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=60, sock_read=60)


def download_objects(paths: list[str]) -> Iterator[bytes | OSError]:
    """Yields, for each of `paths` in order, its verified content or a FileNotFoundError.

    Raises:
        UserError: The bucket is missing or inaccessible, or requests still fail after retries.
    """
    downloader = _get_downloader(os.getpid())
    endpoint = call_with_retries(paths[0], get_client).api_endpoint
    credentials, token_transport = call_with_retries(paths[0], get_credentials), Request()

    def submit_download(path: str) -> Future[bytes | None]:
        bucket, key = split_path(path)
        url = f"{endpoint}/download/storage/v1/b/{bucket}/o/{quote(key, safe='')}?alt=media"
        headers: dict[str, str] = {}
        if credentials:  # This call also refreshes an expired access token.
            call_with_retries(
                path, lambda: credentials.before_request(token_transport, "GET", url, headers)
            )
        return downloader.submit_request(url, headers)

    pending: deque[Future[bytes | None]] = deque()
    try:
        for index, path in enumerate(paths):
            next_paths = paths[index + len(pending) : index + MAX_CONCURRENT_REQUESTS]
            pending.extend(map(submit_download, next_paths))
            data = pending.popleft().result()
            yield _download_with_retries(path) if data is None else data
    finally:
        for future in pending:
            future.cancel()


class _AsyncDownloader:
    """An HTTP session whose event loop runs in a background thread."""

    def __init__(self) -> None:
        self._process_id = os.getpid()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._session = asyncio.run_coroutine_threadsafe(_create_session(), self._loop).result()
        atexit.register(self._close_session)

    def submit_request(self, url: str, headers: dict[str, str]) -> Future[bytes | None]:
        """The future's result is the verified content, or None after any failure."""
        return asyncio.run_coroutine_threadsafe(self._fetch_content(url, headers), self._loop)

    async def _fetch_content(self, url: str, headers: dict[str, str]) -> bytes | None:
        try:
            async with self._session.get(url, headers=headers, raise_for_status=True) as response:
                data = await response.read()
        except Exception:  # The synchronous client repeats the request and classifies the error.
            return None
        hashes = ",".join(response.headers.getall("X-Goog-Hash", []))
        match = re.search(r"crc32c=([^,\s]+)", hashes)
        return data if match and objects.decode_crc(match[1]) == google_crc32c.value(data) else None

    def _close_session(self) -> None:
        if os.getpid() == self._process_id:
            asyncio.run_coroutine_threadsafe(self._session.close(), self._loop).result()


async def _create_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(trust_env=True, timeout=_TIMEOUT)


@functools.cache
def _get_downloader(_process_id: int) -> _AsyncDownloader:
    """Cached by process, since a forked worker does not inherit the event loop's thread."""
    return _AsyncDownloader()


def _download_with_retries(path: str) -> bytes | OSError:
    try:
        return objects.read_bytes(path)
    except FileNotFoundError as error:
        # This raises if the bucket is missing, which must not count as one unreadable image.
        objects.list_objects(path, max_results=1)
        return error
