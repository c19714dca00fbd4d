"""Says which languages a model has, and its tag for each."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.models.metadata import ModelMetadata

NO_TAG = ""
ANY_REGION = "xx"
# Where a checkpoint reads only some languages and is never told which, its aliases list them behind this word.
_FROM = "from "
_MOST_LISTED = 30
# Shorter than the codes that replaced them.
_FORMER_CODES = ("bh", "ns")

Aliases = dict[str, list[str]]  # each accepted spelling of a language -> the tags that it fits


def alias_key(code: str) -> str:
    """Returns the form in which `Aliases` holds a spelling."""
    return code.strip().lower().replace("-", "_")


def _source_key(language: str) -> str:
    return _FROM + alias_key(language).split("_")[0]


def source_aliases(languages: Iterable[str]) -> Aliases:
    """Returns the entries of `Aliases` which say that a model reads these languages."""
    return {_source_key(language): [NO_TAG] for language in languages}


@dataclass(frozen=True, eq=False)
class LanguageTags:
    """Maps the codes that users write to the tags that a model knows.

    Every spelling is worked out beforehand, so that an exported pipeline needs no library of language codes.

    Attributes:
        aliases: The tags that each spelling fits.
        metadata: The model's, which has the codes that training used and those that trimming left.
        are_tokens: Whether tags are in the vocabulary. If not, they are words, such as "German".
        needs_source: Whether the model is told which language it reads.
    """

    aliases: Aliases
    metadata: ModelMetadata
    are_tokens: bool = True
    needs_source: bool = True

    @property
    def recorded(self) -> Mapping[str, str]:
        """The tag of each code that training used or that the recipe chose."""
        return self.metadata.languages

    @cached_property
    def tags(self) -> list[str]:
        return sorted({tag for tags in self.aliases.values() for tag in tags} - {NO_TAG})

    def fitting_tags(self, language: str) -> list[str]:
        """Finds the tags that a code may mean. A region that the model lacks is dropped, but never a script."""
        key = alias_key(language)
        if key in self.aliases:
            return self.aliases[key]
        name, *subtags = key.split("_")
        if subtags and subtags[0].isalpha() and len(subtags[0]) in (3, 4):
            looser = [f"{name}_{subtags[0]}"]
        else:
            looser = [f"{name}_{subtags[0]}", f"{name}_{ANY_REGION}", name] if subtags else []
        return next((self.aliases[spelling] for spelling in looser if spelling in self.aliases), [])

    def _source_tags(self, language: str) -> list[str]:
        tags = self.fitting_tags(language)
        is_untold = not self.needs_source and alias_key(language).split("_")[0] in self.aliases
        return [NO_TAG] if is_untold and len(tags) != 1 else tags

    def tag(self, language: str, *, as_target: bool = False) -> str:
        """Returns the model's name for a language, or `NO_TAG` for a source that it reads without being told."""
        tags = self.fitting_tags(language) if as_target else self._source_tags(language)
        if len(tags) > 1:
            raise UsageError(
                f"The code '{language}' fits several of this model's tags: {', '.join(tags)}. "
                f"Write one of them, or choose in the recipe with model.languages: {{{language}: {tags[0]}}}."
            )
        if not tags or (as_target and tags[0] == NO_TAG):
            raise UsageError(self._refusal(language, as_target))
        return tags[0]

    def _refusal(self, language: str, as_target: bool) -> str:
        if as_target and self.metadata.reads and self.can_read(language):
            return (
                f"This model reads '{language}', but writes only {_listed([self.code(tag) for tag in self.tags])}. "
                "To teach it that target, fine-tune it on pairs or on monolingual text in that language."
            )
        near = [tag for tag in self.fitting_tags(alias_key(language).split("_")[0]) if tag != NO_TAG]
        if self.metadata.trimmed_to:
            known = f" It knows: {_listed(list(self.metadata.trimmed_to))}."
        elif self.lists_its_languages:
            known = f" It knows: {_listed([self.code(tag) for tag in self.tags])}."
        else:
            known = f" It was trained here on: {_listed(list(self.recorded))}." if self.recorded else ""
        return (
            f"This model does not know the {'target ' if as_target else ''}language '{language}'.{known} "
            "Correct the code or, to fine-tune with a new language, list it in model.new_languages."
            + (f" If {near[0]} is what you mean, write that, or map to it in model.languages." if near else "")
        )

    @property
    def lists_its_languages(self) -> bool:
        """Tells whether the tags show what the model learnt. A prompt can name any language, so its tags don't."""
        return self.are_tokens or len(self.tags) <= _MOST_LISTED

    def code(self, language: str) -> str:
        """Returns the code that training used for this language, however it is spelt now."""
        tags = self.fitting_tags(language)
        if language in self.recorded or len(tags) != 1 or tags[0] == NO_TAG:
            return language
        return next((code for code, tag in self.recorded.items() if tag == tags[0]), language)

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        """The spellings that fit each tag alone, the most usual first."""
        spellings: dict[str, list[str]] = {}
        for spelling in sorted(self.aliases, key=_unusualness):
            if len(self.aliases[spelling]) == 1:
                spellings.setdefault(self.aliases[spelling][0], []).append(spelling)
        return spellings

    def shortest_code(self, tag: str) -> str:
        """Returns the code that training used for a tag, or else its usual one, such as `de` or `zh_Hant`."""
        if tag not in self._spellings:
            return tag
        language, *subtags = self._spellings[tag][0].split("_")
        return self.code("_".join([language, *(part.title() if len(part) == 4 else part.upper() for part in subtags)]))

    def plain_code(self, language: str) -> str:
        """Returns a language's usual code without script or region: `de` for `deu_Latn`, `de-AT` and `German`."""
        tags, own = self.fitting_tags(language), alias_key(language).partition("_")[0]
        tag = tags[0] if len(tags) == 1 else language
        if len(own) == 2 or tag == NO_TAG:
            return own
        return min((spelling.partition("_")[0] or own for spelling in self._spellings.get(tag, [own])), key=len)

    @cached_property
    def _sources(self) -> list[str]:
        return [key.removeprefix(_FROM) for key in self.aliases if key.startswith(_FROM)]

    def is_kept(self, language: str) -> bool:
        """Tells whether the vocabulary still spells a language. Trimming leaves every tag in it."""

        def identity(code: str) -> list[str]:
            return [tag for tag in self.fitting_tags(code) if tag != NO_TAG] or [self.plain_code(code)]

        kept = self.metadata.trimmed_to
        return not kept or identity(language) in map(identity, kept)

    @property
    def sources(self) -> list[str]:
        """The usual codes of the only languages that the model reads. Empty if there is no such limit."""
        return sorted(code for code in self._sources if len(code) == 2 or code in self.recorded) or self._sources

    def _is_source(self, language: str) -> bool:
        return not self._sources or _source_key(language) in self.aliases

    def can_read(self, language: str) -> bool:
        return len(self._source_tags(language)) == 1 and self._is_source(language) and self.is_kept(language)

    def can_write(self, language: str) -> bool:
        tags = self.fitting_tags(language)
        return len(tags) == 1 and tags != [NO_TAG] and self.is_kept(language)

    def check(self, source: str, target: str) -> None:
        """Raises a `UsageError` unless the model reads `source` and writes `target`."""
        self.tag(source)
        self.tag(target, as_target=True)
        for language in (source, target):
            if not self.is_kept(language):
                raise UsageError(
                    f"This model's vocabulary was trimmed to {_listed(list(self.metadata.trimmed_to))}, so it has lost "
                    f"'{language}'. Use the model from before trimming."
                )
        # A caller that does not know the source gives the target in its place.
        if source != target and not self._is_source(source):
            raise UsageError(
                f"This model does not know the source language '{source}'. "
                f"It translates from: {_listed(self.sources)}. Correct the code, or use a checkpoint for that language."
            )

    def unread(self, languages: Iterable[str]) -> list[str]:
        """Picks the real languages that the model does not read, though training could teach it without a new tag."""
        return [code for code in languages if len(self._source_tags(code)) == 1 and not self._is_source(code)]


def _unusualness(spelling: str) -> tuple[bool, bool, int]:
    """Ranks a tag's spellings: codes before names, a script before a region that implies it, and then the shortest."""
    language, _, subtags = spelling.partition("_")
    return len(language) > 3 or language in ("", *_FORMER_CODES), len(subtags) in (2, 3), len(spelling)


def _listed(codes: list[str]) -> str:
    return ", ".join(codes[:_MOST_LISTED]) + (", …" if len(codes) > _MOST_LISTED else "")
