"""Chooses the file that a language's translations go into, and its units that need one. A person's are never chosen."""

from dataclasses import dataclass

from hf_zeroshot.formats.document import Document, KeyedDocument, State, Unit, is_blank, names_another_language
from hf_zeroshot.runtime.errors import UsageError


@dataclass(frozen=True)
class Plan:
    """What is to be written for one language."""

    base: Document
    originals: dict[Unit, Unit]  # for each unit of `base` that needs a translation, the input's unit
    is_template: bool = False  # the base is another language's file, so none of its translations is kept


def plan_for(document: Document, existing: KeyedDocument | None, target: str, has_reference: bool) -> Plan:
    """Plans to fill in the existing output, after copying in the entries that it lacks, or else a copy of the input.

    Args:
        document: The input.
        existing: The output, if it exists.
        target: The language wanted.
        has_reference: Whether the text comes from finished translations. Only then may a file that holds another
            language's serve as a template.
    """
    if existing and isinstance(document, KeyedDocument):
        _refuse_other_language(existing, target, "Choose another --output.")
        base = existing.with_entries_of(document)
        theirs = {unit.key: unit for unit in document.units}
        if base.is_bilingual:
            return _plan(base, {unit: theirs.get(unit.key, unit) for unit in _units_for(base, target)})
        kept = {unit.key for unit in existing.units if not is_blank(unit.source)}
        return _plan(
            base, {unit: theirs[unit.key] for unit in base.units if unit.key in theirs and unit.key not in kept}
        )
    if units := _units_for(document, target):
        return _plan(document, {unit: unit for unit in units})
    if not has_reference and any(unit.state in (State.FINISHED, State.DRAFT) for unit in document.units):
        advice = f"To translate from its translations, pass --source-from {document.name}."
        _refuse_other_language(document, target, f"Name the template or the '{target}' file instead. {advice}")
    return Plan(document, {unit: unit for unit in document.units if _has_text(unit)}, is_template=True)


def _plan(base: Document, originals: dict[Unit, Unit]) -> Plan:
    return Plan(base, {unit: old for unit, old in originals.items() if unit.state is State.EMPTY and _has_text(old)})


def _has_text(unit: Unit) -> bool:
    return unit.state is not State.LOCKED and not is_blank(unit.source)


def _units_for(document: Document, target: str) -> list[Unit]:
    """Leaves out the units that are for another language, since an XLIFF file may have several."""
    return [unit for unit in document.units if not names_another_language(unit.target_language, target)]


def _refuse_other_language(document: Document, target: str, advice: str) -> None:
    if document.units and not _units_for(document, target):
        raise UsageError(f"{document.name} is for '{document.units[0].target_language}', not '{target}'. {advice}")
