"""What the `translate` command was asked for, and what its two kinds of job share."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hf_zeroshot.decoding.text_translator import FaultSummary, Translation
from hf_zeroshot.documents.messages import MessageTranslator
from hf_zeroshot.documents.streams import Input, outputs_for


@dataclass(frozen=True)
class TranslateRequest:
    """The command's options that say what to read and write."""

    targets: Sequence[str]
    source: str | None = None  # a code, or `auto`
    output: str | None = None
    overwrite: bool = False
    source_from: Path | None = None
    as_json: bool = False


class Job(ABC):
    """One input and its outputs. Making it finds every mistake that can be found before the model is loaded."""

    def __init__(self, source: Input, request: TranslateRequest) -> None:
        self.input, self.request = source, request
        self.outputs = outputs_for(request.output, list(dict.fromkeys(request.targets)))
        self.faults = {target: FaultSummary() for target in self.outputs}

    @abstractmethod
    def run(self, translator: MessageTranslator) -> None:
        """Writes the outputs, and notes the doubtful translations in `faults`."""


def json_line(translation: Translation, **place: object) -> str:
    """Returns a translation as `--json` writes it."""
    fields = {"text": translation.text, "faults": sorted(translation.faults), "confidence": translation.confidence}
    return json.dumps({**place, **fields}, ensure_ascii=False) + "\n"
