"""The one thread that uses the model. It batches the texts of all the requests that are waiting."""

import logging
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

from hf_zeroshot.documents.messages import MessageTranslator
from hf_zeroshot.runtime.errors import RunError, UsageError

logger = logging.getLogger(__name__)

MAX_WAITING_REQUESTS = 256
MAX_WAITING_CHARACTERS = 1_000_000
# A round is short enough that a small request soon gets its turn beside a large one.
_ROUND_TEXTS, _ROUND_CHARACTERS = 128, 8000
# Clients that were answered together send their next requests together, and are worth waiting for.
_GATHERING_SECONDS = 0.02


class QueueFullError(RuntimeError):
    """More is waiting than the limits allow."""


@dataclass(eq=False)
class _Request:
    texts: Sequence[str]
    sources: Sequence[str | None]
    target: str
    answer: Future[list[str]] = field(default_factory=Future)
    translations: list[str] = field(default_factory=list)

    def end(self, error: Exception | None = None) -> None:
        # The client may have gone at any moment.
        with suppress(InvalidStateError):
            if error:
                self.answer.set_exception(error)
            else:
                self.answer.set_result(self.translations)


class Worker:
    """Translates in rounds, in which the waiting requests take turns to give a text. Use it as a context manager."""

    def __init__(self, translator: MessageTranslator) -> None:
        self._translator = translator
        self._waiting: deque[_Request] = deque()
        self._changed = threading.Condition()
        self._is_closed = False
        self._thread = threading.Thread(target=self._work, name="hf-zeroshot-worker")

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def submit(self, texts: Sequence[str], sources: Sequence[str | None], target: str) -> Future[list[str]]:
        """Queues texts, each with its language, or None to leave it as it is. Cancelling the future drops the rest."""
        request = _Request(texts, sources, target)
        with self._changed:
            self._drop_ended()
            characters = sum(len(text) for each in (*self._waiting, request) for text in each.texts)
            if len(self._waiting) >= MAX_WAITING_REQUESTS or characters > MAX_WAITING_CHARACTERS:
                raise QueueFullError(
                    f"The queue is full: it holds {MAX_WAITING_REQUESTS} requests or {MAX_WAITING_CHARACTERS:,} "
                    "characters. Try again shortly."
                )
            self._waiting.append(request)
            self._changed.notify()
        return request.answer

    def _drop_ended(self) -> None:
        self._waiting = deque(request for request in self._waiting if not request.answer.done())

    def _work(self) -> None:
        counts: dict[_Request, int] = {}
        while counts := self._next_round(len(counts)):
            for target in {request.target for request in counts}:
                self._translate({request: count for request, count in counts.items() if request.target == target})

    def _next_round(self, last_size: int) -> dict[_Request, int]:
        """Waits for work, and returns how many texts to take from each request. Nothing means that it is closed."""
        with self._changed:
            self._drop_ended()
            while not (self._waiting or self._is_closed):
                self._changed.wait()
            self._changed.wait_for(lambda: len(self._waiting) >= last_size, _GATHERING_SECONDS)
            counts: dict[_Request, int] = {}
            turns, characters = deque(self._waiting), 0
            while turns and sum(counts.values()) < _ROUND_TEXTS and characters < _ROUND_CHARACTERS:
                request = turns.popleft()
                position = len(request.translations) + counts.get(request, 0)
                counts[request] = counts.get(request, 0) + 1
                characters += len(request.texts[position])
                if position + 1 < len(request.texts):
                    turns.append(request)
            self._waiting.rotate(-len(counts))
            return {} if self._is_closed else counts

    def _translate(self, counts: dict[_Request, int]) -> None:
        places = [(each, len(each.translations) + n) for each, count in counts.items() for n in range(count)]
        texts, sources = [each.texts[n] for each, n in places], [each.sources[n] for each, n in places]
        first = next(iter(counts))
        try:
            translations = self._translator.translate_texts(texts, sources, first.target)
        except Exception as error:
            if len(counts) > 1:
                # Only the request that is at fault fails.
                for request, count in counts.items():
                    self._translate({request: count})
            elif isinstance(error, UsageError):
                first.end(error)
            else:
                # Its message could quote the text.
                logger.error(f"error: a translation failed with {type(error).__name__}.")
                first.end(RunError("The translation failed. The server's log names the kind of error."))
            return
        for (request, _), translation in zip(places, translations, strict=True):
            request.translations.append(translation.text)
            if len(request.translations) == len(request.texts):
                request.end()
