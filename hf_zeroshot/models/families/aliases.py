"""Every spelling of a model's languages as one table, so that an exported pipeline needs no library to match codes."""

from collections.abc import Mapping
from functools import cache

from hf_zeroshot.languages.codes import parse_code, scripts_by_region
from hf_zeroshot.languages.spellings import codes_of_length, common_names, spellings, varieties, variety_names
from hf_zeroshot.models.language_tags import ANY_REGION, NO_TAG, Aliases, alias_key


class LangcodesResolver:
    """The `LanguageResolver` that families are given."""

    def tagged(self, tags: Mapping[str, str]) -> Aliases:
        """Leads each spelling to the tags that it names most exactly."""
        ranked: dict[str, dict[int, set[str]]] = {}
        for code, tag in tags.items():
            for looseness, names in enumerate(spellings(code)):
                for name in names:
                    ranked.setdefault(alias_key(name), {}).setdefault(looseness, set()).add(tag)
        aliases = {name: sorted(fits[min(fits)]) for name, fits in ranked.items()}
        # A region says which script is meant: zh-TW is not the `zh` of a model that writes Simplified Chinese.
        for name, parsed in [(name, parse_code(name)) for name in aliases if name.isalpha()]:
            for region, script in scripts_by_region(parsed.language).items() if parsed else ():
                fits = aliases.get(alias_key(f"{name}_{script}"), [])
                if region or fits != aliases[name]:
                    aliases.setdefault(alias_key(f"{name}_{region or ANY_REGION}"), fits)
        return aliases

    def named(self, trained: Mapping[str, str], *, regions: bool = False) -> Aliases:
        names = {alias_key(name): [name] for name in trained.values()}
        rare = {key: tags for key, tags in (self.tagged(trained) | names).items() if key not in _common_aliases()}
        aliases = _common_aliases() | rare
        return _with_varieties(aliases, set(trained.values())) if regions else aliases

    def untagged(self) -> Aliases:
        return {code: [NO_TAG] for code in codes_of_length(2) + codes_of_length(3)}

    def varieties(self, code: str) -> set[str]:
        return varieties(code)


@cache
def _common_aliases() -> Aliases:
    by_code = LangcodesResolver().tagged(common_names())
    return by_code | {alias_key(name): [name] for name in common_names().values() if alias_key(name) not in by_code}


def _with_varieties(aliases: Aliases, trained: set[str]) -> Aliases:
    """Gives regional varieties their own names, except where training taught the model another name for them.

    A model that was trained on `pt` is asked for `pt-BR` as "Portuguese". One that was trained on `pt-BR` alone is
    asked for `pt` as "Brazilian Portuguese".
    """
    by_language: dict[str, dict[str, str]] = {}
    for code, name in variety_names().items():
        by_language.setdefault(common_names()[code.partition("-")[0]], {})[alias_key(code)] = name
    aliases, renamed = dict(aliases), {}
    for language, names in by_language.items():
        met = [name for name in names.values() if name in trained]
        if language not in trained and len(met) == 1:
            renamed[language] = met
        elif language not in trained:
            aliases |= {code: [name] for code, name in names.items()}
    return {key: renamed.get(tags[0], tags) if tags else tags for key, tags in aliases.items()}
