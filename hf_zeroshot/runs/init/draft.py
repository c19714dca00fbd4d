"""Holds a recipe while `init` writes it, with the reason for each of its keys."""

import io
import logging
import textwrap
from collections.abc import Sequence

from ruamel.yaml import YAML

from hf_zeroshot.recipe.files import recipe_from_text
from hf_zeroshot.recipe.schema import FORMAT, Entry, Recipe

logger = logging.getLogger(__name__)

_SECTIONS = ("model", "data", "decoding", "evaluation", "training")
_COMMENT_COLUMN = 36
_WIDTH = 118


class Draft:
    """Collects choices and warnings, and gives them as a recipe or as commented YAML."""

    def __init__(self, name: str) -> None:
        self._warnings: list[str] = []
        self._name = name
        self._choices: dict[str, tuple[object, str]] = {}

    def choose(self, key: str, value: object, reason: str) -> None:
        """Sets `section.key`, with the reason as its comment."""
        self._choices[key] = value, reason

    def warn(self, text: str) -> None:
        """Warns now, and again at the top of the recipe."""
        logger.warning(text)
        self._warnings.append(text)

    def recipe(self) -> Recipe:
        """Reads the recipe back from its text, so that what is tried is what is written."""
        return recipe_from_text(self.text(), "the new recipe").model_copy(update={"name": self._name})

    def text(self, heading: str = "") -> str:
        """Returns the YAML, with the heading and the warnings as comments above it."""
        lines = [f"# {line}" for text in (heading, *self._warnings) for line in textwrap.wrap(_printable(text), _WIDTH)]
        lines.append(f"format: {FORMAT}")
        for section in _SECTIONS:
            chosen = {key.split(".")[1]: made for key, made in self._choices.items() if key.startswith(f"{section}.")}
            lines += [f"{section}:"] * bool(chosen)
            for key, (value, reason) in chosen.items():
                entries = value if isinstance(value, list) and value and isinstance(value[0], Entry) else ()
                head = f"  {key}:" if entries else f"  {key}: {_inline(value)}"
                lines += [f"{head:{_COMMENT_COLUMN}}  # {_printable(reason)}", *_entry_lines(entries)]
        return "\n".join(lines) + "\n"


def _entry_lines(entries: Sequence[Entry]) -> list[str]:
    return [f"    - {_inline(entry.model_dump(mode='json', exclude_defaults=True))}" for entry in entries]


def _printable(text: str) -> str:
    """Replaces such characters as a line break in a file's name, which would end a comment."""
    return "".join(character if character.isprintable() else " " for character in text)


def _inline(value: object) -> str:
    writer, text = YAML(typ="safe", pure=True), io.StringIO()
    writer.default_flow_style, writer.width = True, 10**9
    writer.representer.sort_base_mapping_type_on_output = False
    writer.representer.add_representer(
        str,
        lambda into, word: into.represent_scalar(
            "tag:yaml.org,2002:str", word, None if word.isprintable() and word != "no" else '"'
        ),
    )
    # As a mapping's value: inside a list, a mapping with one key would lose its braces.
    writer.dump({"v": value}, text)
    return text.getvalue().strip().removeprefix("{v: ").removesuffix("}")
