"""Measures how often a model writes the form of address that `--formality` asks for, on Tatoeba's test lines."""

import argparse
from pathlib import Path

from hf_zeroshot import Translator
from hf_zeroshot.text.address import FORMALITIES, form_in_translation, form_of_address

_PAIRS = {"de": ("deu-eng", "deu"), "fr": ("eng-fra", "fra"), "ru": ("eng-rus", "rus"), "es": ("eng-spa", "spa")}


def addressed_sources(tatoeba: Path, language: str) -> list[str]:
    """Returns the English test sentences whose reference shows a form of address."""
    folder, suffix = _PAIRS[language]
    english, references = (
        (tatoeba / folder / f"tatoeba-test-v2021-08-07.{side}").read_text(encoding="utf-8").splitlines()[10::20]
        for side in ("eng", suffix)
    )
    return [x for x, y in zip(english, references, strict=True) if form_in_translation(y, language, x)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("languages", nargs="+", choices=_PAIRS)
    parser.add_argument("--tatoeba", type=Path, required=True, help="The folder of deu-eng/ and the rest.")
    options = parser.parse_args()
    translator = Translator(options.model)
    print("language\tasked\tsentences\tobeyed %\tother form %")
    for language in options.languages:
        sources = addressed_sources(options.tatoeba, language)
        for asked in FORMALITIES:
            outputs = translator.translate(sources, "en", language, formality=asked, beams=1)
            forms = [form_of_address(output, language, known_to_address=True) for output in outputs]
            obeyed, other = forms.count(asked), len(forms) - forms.count(asked) - forms.count(None)
            print(f"{language}\t{asked}\t{len(forms)}\t{100 * obeyed / len(forms):.0f}\t{100 * other / len(forms):.0f}")


if __name__ == "__main__":
    main()
