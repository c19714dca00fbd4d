"""Reads a request's fields, from JSON or a form, within the limits."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

MAX_BODY_BYTES = 1_000_000
MAX_TEXTS = 1000
MAX_CHARACTERS = 50_000
_BODY_SECONDS = 30
_DISCARDING_SECONDS = 1


def refusal(message: str) -> HTTPException:
    """Makes a 400, for limits too: after a 429 or a 503, Weblate leaves a server alone for half an hour."""
    return HTTPException(400, message)


async def read_fields(request: Request) -> Mapping[str, object]:
    body = await _body(request)
    if "json" in request.headers.get("content-type", "").lower():
        try:
            fields = json.loads(body)
        except (ValueError, RecursionError):
            raise refusal("The body is not valid JSON.") from None
        if not isinstance(fields, dict):
            raise refusal("The body must be a JSON object, with the field q.")
        return fields

    async def replay() -> dict[str, object]:
        return {"type": "http.request", "body": body}

    try:
        async with Request(request.scope, replay).form(max_files=0) as form:
            if len(form.getlist("q")) > 1:
                raise refusal("A form has one q. To send several texts, send JSON with a list.")
            return dict(form)
    except ValueError:
        raise refusal("The body is not a valid form.") from None


async def _body(request: Request) -> bytes:
    body, chunks = bytearray(), request.stream()
    is_too_large = int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            while not is_too_large and (chunk := await anext(chunks, None)) is not None:
                body += chunk
                is_too_large = len(body) > MAX_BODY_BYTES
    except (TimeoutError, ClientDisconnect):
        raise refusal(f"The body did not arrive within {_BODY_SECONDS} seconds.") from None
    if is_too_large:
        # A client that is still sending would see a broken connection, and not the answer.
        with suppress(TimeoutError, ClientDisconnect):
            async with asyncio.timeout(_DISCARDING_SECONDS):
                async for _ in chunks:
                    pass
        raise refusal(f"The body is over the limit of {MAX_BODY_BYTES:,} bytes. Send less at a time.")
    return bytes(body)


def texts_in(fields: Mapping[str, object]) -> list[str]:
    """Returns `q` as a list."""
    given = fields.get("q")
    if given is None:
        raise refusal("The field q is missing. It holds the text.")
    texts: list[Any] = given if isinstance(given, list) else [given]
    if not all(isinstance(text, str) for text in texts):
        raise refusal("The field q must be a string or a list of strings.")
    if len(texts) > MAX_TEXTS or sum(map(len, texts)) > MAX_CHARACTERS:
        raise refusal(
            f"A request's limit is {MAX_TEXTS:,} texts and {MAX_CHARACTERS:,} characters. Send less at a time."
        )
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        raise refusal("The field q holds half of a character (a lone surrogate). Remove it.") from None
    return texts


def word_in(fields: Mapping[str, object], name: str) -> str:
    """Returns a field that must hold a string."""
    word = fields.get(name)
    if not isinstance(word, str) or not word.strip():
        raise refusal(f"The field {name} is missing. It holds a code from /languages.")
    return word.strip()
