"""Which of sacreBLEU's tokenisers finds the words of a language. None of these needs a network."""

from collections.abc import Sequence

import regex

from hf_zeroshot.languages.codes import parse_code

_BY_SCRIPT = {
    **dict.fromkeys(("Hans", "Hant", "Hani"), "zh"),
    **dict.fromkeys(("Jpan", "Hira", "Kana", "Hrkt"), "ja-mecab"),
    **dict.fromkeys(("Kore", "Hang"), "ko-mecab"),
    **dict.fromkeys(("Thai", "Laoo", "Khmr", "Mymr", "Tibt"), "char"),
}
# SA is Unicode's class for the scripts of South East Asia, whose word ends only a dictionary can find.
_UNSPACED = regex.compile(r"[\p{lb=SA}\p{Han}\p{Hiragana}\p{Katakana}\p{Tibetan}\p{Yi}\p{Javanese}\p{Balinese}]")
_LETTER = regex.compile(r"[\p{L}\p{M}]")
_SAMPLED_LINES = 200


def script_of(code: str) -> str | None:
    """Finds the script that a code names, as in `zho_Hant`, or else its language's usual one."""
    return parsed.written_in if (parsed := parse_code(code)) else None


def bleu_tokenizer(language: str, references: Sequence[str]) -> str:
    """Chooses by the code's script. Text without spaces is split into characters, whatever its code."""
    if tokenizer := _BY_SCRIPT.get(script_of(language) or ""):
        return tokenizer
    text = "".join(references[:_SAMPLED_LINES])
    return "char" if 2 * len(_UNSPACED.findall(text)) > len(_LETTER.findall(text)) else "13a"
