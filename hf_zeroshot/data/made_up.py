"""A small corpus in made-up languages, for the demo."""

import random
from dataclasses import dataclass
from pathlib import Path

# ISO 639 keeps qaa to qtz for private use.
HUB = "qaa"
_LEXICON = {"noun": 50, "adjective": 16, "verb": 20, "place": 6}
_GENDERS = 2


@dataclass(frozen=True)
class Grammar:
    consonants: str
    vowels: str
    order: str  # of Subject, Verb, Object and Place
    adjective_first: bool
    postpositions: bool


GRAMMARS = {
    HUB: Grammar("bdghlnrstw", "aeio", "SVOP", adjective_first=True, postpositions=False),
    "qab": Grammar("kmnprstvz", "aiuy", "SPOV", adjective_first=True, postpositions=True),
    "qac": Grammar("cdfjlmpqx", "eouè", "SVOP", adjective_first=False, postpositions=False),
    "qad": Grammar("bčghkšvžř", "aeíů", "VSOP", adjective_first=False, postpositions=False),
}


@dataclass(frozen=True)
class Phrase:
    noun: int
    adjective: int | None
    definite: bool


@dataclass(frozen=True)
class Meaning:
    subject: Phrase
    verb: int
    object: Phrase | None
    place: tuple[int, Phrase] | None


def _meaning(generator: random.Random) -> Meaning:
    def word(kind: str) -> int:
        # A few words are common and most are rare, as in real text.
        return generator.choices(range(_LEXICON[kind]), [1 / (rank + 4) for rank in range(_LEXICON[kind])])[0]

    def phrase() -> Phrase:
        return Phrase(word("noun"), word("adjective") if generator.random() < 0.5 else None, generator.random() < 0.5)

    return Meaning(
        phrase(),
        word("verb"),
        phrase() if generator.random() < 0.8 else None,
        (word("place"), phrase()) if generator.random() < 0.5 else None,
    )


class _MadeUpLanguage:
    """Coins a lexicon, and says any meaning with it in the grammar's word order."""

    def __init__(self, grammar: Grammar, generator: random.Random) -> None:
        self._grammar = grammar
        taken: set[str] = set()

        def coin(syllables: int) -> str:
            while True:
                word = "".join(
                    generator.choice(grammar.consonants) + generator.choice(grammar.vowels) for _ in range(syllables)
                )
                if word not in taken:
                    taken.add(word)
                    return word

        self._words = {kind: [coin(1 if kind == "place" else 2) for _ in range(n)] for kind, n in _LEXICON.items()}
        self._genders = [generator.randrange(_GENDERS) for _ in range(_LEXICON["noun"])]
        self._articles = [[coin(1), coin(1)] for _ in range(_GENDERS)]

    def _phrase(self, phrase: Phrase) -> list[str]:
        words = [self._words["noun"][phrase.noun]]
        if phrase.adjective is not None:
            words.insert(0 if self._grammar.adjective_first else 1, self._words["adjective"][phrase.adjective])
        return [self._articles[self._genders[phrase.noun]][phrase.definite], *words]

    def say(self, meaning: Meaning) -> str:
        parts = {"S": self._phrase(meaning.subject), "V": [self._words["verb"][meaning.verb]], "O": [], "P": []}
        if meaning.object:
            parts["O"] = self._phrase(meaning.object)
        if meaning.place:
            relation, where = [self._words["place"][meaning.place[0]]], self._phrase(meaning.place[1])
            parts["P"] = where + relation if self._grammar.postpositions else relation + where
        return " ".join(word for part in self._grammar.order for word in parts[part]) + "."


def write_corpus(folder: Path, seed: int, pairs: int, test_sentences: int) -> None:
    """Writes `train.X-Y.{X,Y}` for the hub with each other language, on different sentences, and `test.X` in all."""
    generator = random.Random(seed)
    languages = {code: _MadeUpLanguage(grammar, generator) for code, grammar in GRAMMARS.items()}
    folder.mkdir(parents=True, exist_ok=True)

    def write(stem: str, codes: list[str], count: int) -> None:
        meanings = [_meaning(generator) for _ in range(count)]
        for code in codes:
            text = "".join(f"{languages[code].say(meaning)}\n" for meaning in meanings)
            (folder / f"{stem}.{code}").write_text(text, encoding="utf-8")

    write("test", list(languages), test_sentences)
    for code in languages:
        if code != HUB:
            write(f"train.{HUB}-{code}", [HUB, code], pairs)
