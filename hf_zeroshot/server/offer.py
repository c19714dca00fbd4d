"""The languages that the server offers, under the codes that clients use."""

from collections.abc import Sequence

from hf_zeroshot.documents.messages import MessageTranslator
from hf_zeroshot.formats.document import language_tag
from hf_zeroshot.languages.codes import full_english_name, parse_code
from hf_zeroshot.runtime.errors import UsageError


class Offer:
    """Asks the model once which of its languages it reads and writes, before the worker has it to itself."""

    def __init__(self, translator: MessageTranslator) -> None:
        self._languages = languages = translator.languages
        self._targets = [code for code in languages if translator.can_translate(code, code)]
        self.sources = [
            code for code in languages if self._targets and translator.can_translate(code, self._targets[0])
        ]
        translator.check_glossary(self.sources, self._targets)

    def listing(self) -> list[dict[str, object]]:
        """Returns the answer to `GET /languages`."""
        targets = sorted(set(map(language_tag, self._targets)))
        entries = {language_tag(code): targets if code in self.sources else [] for code in reversed(self._languages)}
        return [{"code": tag, "name": full_english_name(tag), "targets": entries[tag]} for tag in sorted(entries)]

    def resolved(self, given: str) -> str:
        """Returns the model's spelling of a client's code. One that is not listed is left for the model to judge."""
        code = parse_code(given) if len(given) < 40 else None
        own = next((language for language in self._languages if language.lower() == given.lower()), None)
        if own:
            return own
        if code is None:
            raise UsageError(f"That language is not supported. These are: {_listed(self._languages)}.")
        alike = {
            other.full: name for name in self._languages if (other := parse_code(name)) and other.plain == code.plain
        }
        return alike.get(code.full) or alike.get(code.plain) or next(iter(alike.values()), code.plain)


def _listed(languages: Sequence[str]) -> str:
    return ", ".join(sorted(set(map(language_tag, languages))))
