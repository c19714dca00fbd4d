"""Making a checkpoint fit the data's languages."""

import langcodes

from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.languages.codes import bare_code, base_language, is_language
from hf_zeroshot.models.family import Family
from hf_zeroshot.runs.init.draft import Draft

# In langcodes' measure, languages whose speakers understand each other. Further off, it proposes a lingua franca.
_NEAR = 25


def choose_languages(draft: Draft, family: Family, data: TrainingData) -> bool:
    """Chooses a tag for each of the data's languages, and tells whether the recipe had to name any."""
    chosen: dict[str, str] = {}
    added: dict[str, dict[str, str]] = {}
    for code in data.languages:
        tags = family.languages.fitting_tags(code)
        if len(tags) > 1:
            chosen[code] = _nearest(code, tags, 1000) or tags[0]
            draft.warn(f"'{code}' fits the tags {', '.join(tags)}. Check that model.languages chooses the right one.")
        elif not family.languages.can_write(code) and not family.cannot_extend:
            like = _nearest(code, family.languages.tags if family.languages.are_tokens else [], _NEAR)
            added[code] = {"like": family.languages.code(like)} if like else {}
            draft.warn(f"The checkpoint lacks '{code}'. model.new_languages adds it; expect it to need much data.")
    if chosen:
        draft.choose("model.languages", chosen, "these codes fit several of the checkpoint's tags")
    if added:
        draft.choose("model.new_languages", added, "adds the languages that the checkpoint lacks")
    return bool(chosen or added)


def _nearest(code: str, tags: list[str], limit: int) -> str | None:
    candidates = {bare_code(tag): tag for tag in tags if is_language(bare_code(tag))} if is_language(code) else {}
    distances = {
        tag: langcodes.tag_distance(code, name) for name, tag in candidates.items() if base_language(name) != "en"
    }
    return min((tag for tag in distances if distances[tag] <= limit), key=distances.__getitem__, default=None)
