"""The rows that the verifier reads."""

from dataclasses import dataclass

_QUOTED_CHARACTERS = 60


@dataclass(frozen=True)
class SampledText:
    """One language's text in one row, or in a few short rows together."""

    line: int  # of the first row, from 1
    text: str

    def quoted(self) -> str:
        """Shows the line and the start of its text, for a message."""
        return f"line {self.line:,}: {self.text[:_QUOTED_CHARACTERS]!r}"


# For each language, sentences from all over the corpus, in order.
Sample = dict[str, list[SampledText]]
