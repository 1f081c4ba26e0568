"""Decides which HTTP requests are withheld, and what their senders are told."""

import json
import re
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from amp_regress._script.sandbox import hub, journal, library, mlflow_server

_READING_METHODS = frozenset({"GET", "HEAD", "OPTIONS"})

# Downloads need these requests, which change nothing: the Hub's details of files, git's fetch,
# and the access token of a cloud's storage.
_READING_PATHS = re.compile(r"/api/.+/paths-info(/.*)?|.*/git-upload-pack|.*/token")


@dataclass(frozen=True)
class Answer:
    body: bytes
    status: int = 200
    more_headers: dict[str, str] = field(default_factory=dict)

    @property
    def headers(self) -> dict[str, str]:
        sized = {"Content-Type": "application/json", "Content-Length": str(len(self.body))}
        return sized | {"Connection": "close"} | self.more_headers

    def __bytes__(self) -> bytes:
        lines = [f"HTTP/1.1 {self.status} Withheld", *map(": ".join, self.headers.items()), "", ""]
        return "\r\n".join(lines).encode() + self.body


def answer_for(method: str, url: str) -> Answer | None:
    """Returns None for a request that may be sent."""
    method, parts = method.upper(), urlsplit(url)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    if library.is_own_server(parts.hostname or "", port):
        return None
    only_reads = method in _READING_METHODS or _READING_PATHS.fullmatch(parts.path)
    if not only_reads:
        journal.withhold(f"{method} {parts._replace(query='').geturl()}")
    if hub.is_missing_file(parts.path):
        return Answer(b"", 404, {"X-Error-Code": "EntryNotFound"})
    for body in hub.answer(parts.path), mlflow_server.answer(parts.path, parts.query):
        if body is not None:
            return Answer(json.dumps(body).encode())
    # Most clients parse the body as JSON.
    return None if only_reads else Answer(b"{}")
