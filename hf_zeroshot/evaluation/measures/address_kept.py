"""Whether a translation keeps its source's form of address: tu or vous, du or Sie, ты or вы."""

from collections.abc import Iterator, Sequence

from hf_zeroshot.evaluation.records import AddressCounts
from hf_zeroshot.languages.directions import Direction
from hf_zeroshot.text.address import form_of_address, has_address_rule


def addressed_lines(
    sources: Sequence[str], references: Sequence[str], direction: Direction
) -> Iterator[tuple[int, str]]:
    """Yields the index and the form of each pair whose two sides show the same form."""
    source_language, target_language = direction
    if all(map(has_address_rule, direction)):
        for index, (source, reference) in enumerate(zip(sources, references, strict=False)):
            form = form_of_address(source, source_language)
            if form and form == form_of_address(reference, target_language):
                yield index, form


def count_address(
    sources: Sequence[str], outputs: Sequence[str], references: Sequence[str], direction: Direction
) -> AddressCounts | None:
    """Counts the outputs that keep or switch the form of those pairs. Returns None where there is no such pair."""
    forms = [
        (wanted, form_of_address(outputs[index], direction[1], known_to_address=True))
        for index, wanted in addressed_lines(sources, references, direction)
    ]
    if not forms:
        return None
    return AddressCounts(
        pairs=len(forms),
        polite_pairs=sum(wanted == "formal" for wanted, _ in forms),
        kept=sum(wanted == written for wanted, written in forms),
        switched=sum(written not in (wanted, None) for wanted, written in forms),
    )


def share_kept(counts: Sequence[AddressCounts | None]) -> float | None:
    """Gives the percentage kept of all the pairs together, since one direction may have only a few."""
    pairs = sum(count.pairs for count in counts if count)
    return 100 * sum(count.kept for count in counts if count) / pairs if pairs else None
