"""The routes of LibreTranslate's API."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from hf_zeroshot.documents.messages import is_same
from hf_zeroshot.documents.source_language import AUTO, Detection, each_language, main_language
from hf_zeroshot.formats.document import language_tag
from hf_zeroshot.runtime.errors import RunError, UsageError
from hf_zeroshot.server.access import Access
from hf_zeroshot.server.fields import read_fields, refusal, texts_in, word_in
from hf_zeroshot.server.offer import Offer
from hf_zeroshot.server.worker import QueueFullError, Worker

# Weblate sends this when its settings are saved, and will not add a server that refuses it.
_WEBLATE_PROBE = {"q": ["test"], "source": "en", "target": "de"}


def make_app(worker: Worker, offer: Offer, access: Access) -> FastAPI:
    """Builds the application. Every error is answered as `{"error": "…"}`."""

    async def check_headers(request: Request) -> None:
        access.check_headers(request.headers)

    app = FastAPI(openapi_url=None, dependencies=[Depends(check_headers)])
    app.add_middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    for kind in (HTTPException, UsageError, QueueFullError, RunError):
        app.add_exception_handler(kind, _error_response)
    listing = offer.listing()

    @app.get("/health")
    async def health() -> JSONResponse:
        return JSONResponse({"status": "ok"})

    @app.get("/languages")
    async def languages() -> JSONResponse:
        return JSONResponse(listing)

    @app.post("/detect")
    async def detect(request: Request) -> JSONResponse:
        fields = await read_fields(request)
        access.check_key(fields.get("api_key", ""))
        return JSONResponse([_shown(await asyncio.to_thread(main_language, texts_in(fields), offer.sources))])

    @app.post("/translate")
    async def translate(request: Request) -> JSONResponse:
        fields = await read_fields(request)
        access.check_key(fields.get("api_key", ""))
        try:
            return JSONResponse(await _answer(request, fields, worker, offer))
        except UsageError:
            if all(fields.get(name) == value for name, value in _WEBLATE_PROBE.items()):
                return JSONResponse({"translatedText": fields["q"]})
            raise

    return app


async def _answer(request: Request, fields: Mapping[str, object], worker: Worker, offer: Offer) -> dict[str, object]:
    texts, source, target = texts_in(fields), word_in(fields, "source"), offer.resolved(word_in(fields, "target"))
    if fields.get("format") not in (None, "", "text", "html"):
        raise refusal("The field format must be text or html.")
    alternatives = str(fields.get("alternatives") or 0)
    if not alternatives.isdecimal():
        raise refusal("The field alternatives must be a whole number.")
    answer: dict[str, Sequence[object]] = {}
    if source.lower() == AUTO:
        detected = await asyncio.to_thread(each_language, texts, offer.sources)
        answer["detectedLanguage"] = list(map(_shown, detected))
        languages = [guess.language for guess in detected]
    else:
        languages = [offer.resolved(source)] * len(texts)
    sources = [None if is_same(language, target) else language for language in languages]
    answer["translatedText"] = await _unless_gone(request, worker, texts, sources, target) if texts else []
    if alternatives.strip("0"):
        answer["alternatives"] = [[] for _ in texts]
    return {name: values if isinstance(fields["q"], list) else values[0] for name, values in answer.items()}


async def _unless_gone(
    request: Request, worker: Worker, texts: list[str], sources: list[str | None], target: str
) -> list[str]:
    """Waits for the translations, and takes the texts out of the queue if the client goes away."""
    translations = asyncio.wrap_future(worker.submit(texts, sources, target))
    # The body has been read, so the next message says that the connection has closed.
    gone: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([translations, gone], return_when=asyncio.FIRST_COMPLETED)
        if not translations.done():
            raise refusal("The connection was closed.")
        return translations.result()
    finally:
        gone.cancel()
        translations.cancel()


def _shown(detection: Detection) -> dict[str, object]:
    return {"confidence": round(100 * detection.probability, 1), "language": language_tag(detection.language)}


async def _error_response(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    return JSONResponse({"error": str(error)}, 500 if isinstance(error, RunError) else 400)
