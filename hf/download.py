"""A public file from the Hub, by the variables of its client, which the core does not depend on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

HUB = "https://huggingface.co"
TIMEOUT = 30  # seconds without an answer


@contextmanager
def request(place: str, skip: int = 0) -> Iterator[Any]:
    """The answer, not yet read. It leaves out `skip` bytes if its status is 206. Raises OSError."""
    if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
        raise OSError("HF_HUB_OFFLINE is set")
    import requests  # comes with tiktoken

    url = os.environ.get("HF_ENDPOINT", HUB).rstrip("/") + place
    retry = requests.adapters.Retry(5, connect=0, read=0, status_forcelist=[429], backoff_factor=2)
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={skip}-"} if skip else {})
    with requests.Session() as session:
        session.mount(url, requests.adapters.HTTPAdapter(max_retries=retry))
        with session.get(url, headers=headers, timeout=TIMEOUT, stream=True) as response:
            response.raise_for_status()
            yield response
