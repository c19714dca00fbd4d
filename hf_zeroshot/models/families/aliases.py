"""Every spelling of a model's languages as one table, so that an exported pipeline needs no library to match codes."""

from collections.abc import Mapping
from functools import cache

from hf_zeroshot.languages.codes import codes_of_length, common_names, scripts_by_region, spellings, varieties
from hf_zeroshot.models.language_tags import ANY_REGION, NO_TAG, Aliases, alias_key


class LangcodesResolver:
    """The `Speller` that families are given."""

    def tagged(self, tags: Mapping[str, str]) -> Aliases:
        """For each spelling, the tags that it names most exactly."""
        ranked: dict[str, dict[int, set[str]]] = {}
        for code, tag in tags.items():
            for looseness, names in enumerate(spellings(code)):
                for name in names:
                    ranked.setdefault(alias_key(name), {}).setdefault(looseness, set()).add(tag)
        aliases = {name: sorted(fits[min(fits)]) for name, fits in ranked.items()}
        # A region says which script is meant: zh-TW is not the `zh` of a model that writes Simplified Chinese.
        for name in [name for name in aliases if name.isalpha()]:
            for region, script in scripts_by_region(name).items():
                fits = aliases.get(alias_key(f"{name}_{script}"), [])
                if region or fits != aliases[name]:
                    aliases.setdefault(alias_key(f"{name}_{region or ANY_REGION}"), fits)
        return aliases

    def named(self, trained: Mapping[str, str], *, regions: bool = False) -> Aliases:
        names = {alias_key(name): [name] for name in trained.values()}
        return _common_aliases() | {
            key: tags for key, tags in (self.tagged(trained) | names).items() if key not in _common_aliases()
        }

    def untagged(self) -> Aliases:
        return {code: [NO_TAG] for code in codes_of_length(2) + codes_of_length(3)}

    def varieties(self, code: str) -> set[str]:
        return varieties(code)


@cache
def _common_aliases() -> Aliases:
    by_code = LangcodesResolver().tagged(common_names())
    return by_code | {alias_key(name): [name] for name in common_names().values() if alias_key(name) not in by_code}
