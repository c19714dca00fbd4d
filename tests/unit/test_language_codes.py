"""Which tag a code leads to, for the real lists of tags."""

from itertools import permutations
from types import SimpleNamespace

import langcodes
import pytest
from transformers import M2M100Config, MarianConfig, T5Config
from transformers.models.m2m_100.tokenization_m2m_100 import FAIRSEQ_LANGUAGE_CODES as M2M100_CODES
from transformers.models.mbart50.tokenization_mbart50 import FAIRSEQ_LANGUAGE_CODES as MBART50
from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES as NLLB

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.languages import parse_code, tidy_code
from hf_zeroshot.models.families import detect_family, name_aliases
from hf_zeroshot.models.languages import LanguageTags
from hf_zeroshot.models.metadata import ModelMetadata

# FLORES+ is NLLB's list with these differences.
RENAMED = {
    **{"cmn_Hans": "zho_Hans", "cmn_Hant": "zho_Hant", "ekk_Latn": "est_Latn", "fil_Latn": "tgl_Latn"},
    **{"gug_Latn": "grn_Latn", "sat_Olck": "sat_Beng", "apc_Arab_nort3139": "apc_Arab"},
    **{"apc_Arab_sout3123": "ajp_Arab", "twi_Latn_akua1239": "twi_Latn", "twi_Latn_asan1239": "twi_Latn"},
    **{"cat_Latn_vale1252": "cat_Latn", "oci_Latn_aran1260": "oci_Latn", "nob_Latn_radical": "nob_Latn"},
}
ADDED = [
    *("arb_Latn", "arg_Latn", "brx_Deva", "chv_Cyrl", "dar_Cyrl", "dgo_Deva", "gom_Deva", "kaa_Latn", "khk_Mong"),
    *("kjh_Cyrl", "ktu_Latn", "lld_Latn", "lld_Latn_gard1241", "mfe_Latn", "mhr_Cyrl", "min_Arab", "mni_Mtei"),
    *("myv_Cyrl", "nqo_Nkoo", "snd_Deva", "tyv_Cyrl", "uzs_Arab", "vmw_Latn", "wuu_Hans", "zgh_Tfng"),
]
CODES = {"nllb": NLLB, "m2m100": M2M100_CODES["m2m100"], "mbart50": MBART50, "flores+": [*NLLB, *RENAMED, *ADDED]}
# The two-letter codes whose tag in NLLB is not simply their three-letter code.
IN_NLLB = {
    **{"ar": "arb", "az": "azj", "fa": "pes", "ff": "fuv", "lv": "lvs", "mg": "plt", "mn": "khk", "ms": "zsm"},
    **{"ne": "npi", "no": "nob", "ns": "nso", "or": "ory", "ps": "pbt", "sq": "als", "sw": "swh", "tl": "tgl"},
    **{"uz": "uzn", "yi": "ydd"},
}
OTHER_SCRIPTS = {"zho_Hant", "arb_Latn", "khk_Mong", "snd_Deva"}


class TagList(SimpleNamespace):
    """As much of a tokenizer as a list of tags needs."""

    source_lang = target_lang = None
    pad_token_id, eos_token_id, unk_token_id = 1, 2, 3
    all_special_tokens = all_special_ids = ()
    get_vocab = get_added_vocab = staticmethod(dict)
    convert_tokens_to_ids = staticmethod(hash)


class MarianTokenizer(TagList):
    pass


def tagged(codes, recorded=None):
    tags = [f"__{code}__" if "_" not in code else code for code in codes]
    tokenizer = TagList(all_special_tokens=tags)
    config = M2M100Config()
    if recorded:
        ModelMetadata("source_tag", recorded).write(config)
    return detect_family(config, tokenizer)


def marian(tags=(), **languages):
    return detect_family(MarianConfig(), MarianTokenizer(get_vocab=lambda: tags, **languages))


def meaning(code):
    """A code of any of the four lists as NLLB would write it, worked out without the product's matching."""
    if len(language := code.split("_")[0]) == 3 and "_" in code:
        return RENAMED.get(code, code)
    language = IN_NLLB.get(language) or langcodes.Language.get(language).to_alpha3()
    return next((tag for tag in NLLB if tag.startswith(language) and tag not in OTHER_SCRIPTS), language)


@pytest.mark.parametrize(("model", "users"), [pair for pair in permutations(CODES, 2) if pair[0] != "flores+"])
def test_every_code_of_one_list_finds_its_own_language_in_another_or_none(model, users):
    family = tagged(CODES[model])
    for code in CODES[users]:
        expected = [tag for tag in CODES[model] if meaning(tag) == meaning(code)]
        if (model, code) == ("nllb", "zh"):
            expected = ["zho_Hans", "zho_Hant"]
        assert [tag.strip("_") for tag in family.languages.fitting_tags(code)] == expected, code


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("nllb", "fa=pes_Arab fa-IR=pes_Arab fa-AF=prs_Arab prs=prs_Arab tl=tgl_Latn fil=tgl_Latn ms=zsm_Latn"),
        ("nllb", "zh-Hans=zho_Hans zh-CN=zho_Hans zh_cn=zho_Hans zh-TW=zho_Hant zh-HK=zho_Hant zh-Hant-CN=zho_Hant"),
        ("nllb", "pt-BR=por_Latn es-419=spa_Latn no=nob_Latn nb-NO=nob_Latn nn=nno_Latn iw=heb_Hebr ger=deu_Latn"),
        ("nllb", "ku=kmr_Latn ko-KR=kor_Hang sr-Latn= zh-yue=yue_Hant quz= xx= xx-BR= german="),
        ("m2m100", "nb=__no__ nn= zh-CN=__zh__ zh-TW= nso=__ns__ prs= yue= fil=__tl__ en-GB=__en__"),
        ("mbart50", "ms= zsm= id=id_ID sr= bs= pt-BR=pt_XX de-AT=de_DE zh-Hans=zh_CN zh-TW= hi-Latn="),
    ],
)
def test_codes_as_people_write_them(model, expected):
    family = tagged(CODES[model])
    codes = [pair.split("=")[0] for pair in expected.split()]
    assert " ".join(f"{code}={','.join(family.languages.fitting_tags(code))}" for code in codes) == expected


def test_a_recorded_code_keeps_its_tag():
    assert tagged(NLLB, {"fa": "prs_Arab"}).languages.tag("fa") == "prs_Arab"
    assert tagged(MBART50, {"ms": "id_ID"}).languages.tag("ms") == "id_ID"


def test_t5_is_told_the_name_of_the_language_that_was_meant():
    family = detect_family(T5Config(decoder_start_token_id=0), TagList())
    names = {
        **{"fa": "Persian", "pes_Arab": "Persian", "prs": "Dari", "ceb": "Cebuano", "pt-BR": "Portuguese"},
        **{"zh": "Chinese", "cmn_Hans": "Chinese", "zh-TW": "Traditional Chinese", "arb_Arab": "Arabic"},
        **{"ga": "Irish", "ms": "Malay", "id": "Indonesian", "no": "Norwegian", "German": "German"},
    }
    assert {code: family.languages.tag(code) for code in names} == names
    assert [family.languages.shortest_code(name) for name in ("Romanian", "Hebrew", "Indonesian")] == ["ro", "he", "id"]


@pytest.mark.parametrize("group", [None, "mul", "roa", "ROMANCE"])
def test_marian_reads_any_language_unless_it_names_its_own(group):
    family = marian([">>deu<<", ">>cmn_Hans<<", ">>cmn_Hant<<"], source_lang=group)
    for source in ("ceb", "eng", "fr-CA", "cni", "sr_Latn", "zh", "de"):
        family.template.check(source, "de")
    assert family.languages.tag("zh-TW") == ">>cmn_Hant<<"
    for direction in [("xx", "de"), ("german", "de"), ("de", "ceb")]:
        with pytest.raises(UsageError, match="does not know"):
            family.template.check(*direction)


@pytest.mark.parametrize("source_lang", ["fr", "fra", "fr+ca", "models/2022-03-09/fr"])
def test_marian_refuses_a_source_that_its_tokenizer_rules_out_until_it_is_trained(source_lang):
    family = marian(source_lang=source_lang, target_lang="de")
    for source in ("fr", "fra_Latn", "fr-CA"):
        family.template.check(source, "deu")
    with pytest.raises(UsageError, match=r"translates from: (ca, )?fr"):
        family.template.check("nl", "de")
    family.with_sources(["nl"]).with_directions([("nl", "de")]).metadata.write(family.config)
    detect_family(family.config, family.tokenizer).languages.check("nld", "de")


@pytest.mark.parametrize(
    ("plain", "written"),
    [
        ("de", "de DE deu ger de-AT de_DE.UTF-8 de@euro deu_Latn >>deu<< __de__ de-rCH de-CH-1996"),
        ("zh", "zh zh_CN zh-Hans cmn cmn_Hans zh-SG zh-CHS zh-Hans-TW zh-rCN"),
        ("zh_Hant", "zh_TW zh-tw zh-HK zho_Hant zh-CHT zh-rTW b+zh+Hant zh_TW.Big5"),
        ("sr", "sr srp_Cyrl sr_RS sr@ijekavian sr@cyrillic"),
        ("sr_Latn", "sr@latin sr@Latn sr_RS.UTF-8@latin sr-Latn-RS sr-RS-Latn sr@ijekavianlatin b+sr+Latn sr-ME"),
        ("pt", "pt pt-BR pt_PT pob pt_XX"),
        ("uz_Cyrl", "uz@cyrillic uzn_Cyrl"),
        ("pa_Arab", "pa-PK"),
        ("ko", "ko kor_Hang"),
        ("he", "iw heb"),
        ("prs", "prs_Arab"),
        ("qaa", "qaa"),
    ],
)
def test_spellings_of_one_language_in_one_script_have_one_plain_code(plain, written):
    assert {text: parse_code(text).plain for text in written.split()} == dict.fromkeys(written.split(), plain)


def test_a_code_keeps_its_variety():
    codes = map(parse_code, ["pt-rBR", "pob", "ca@valencia", "es-419", "zh_tw", "en_XX", "sr_RS@latin"])
    assert [(str(code), code.full) for code in codes] == [
        *[("pt-BR", "pt_BR"), ("pt-BR", "pt_BR"), ("ca-valencia", "ca_valencia"), ("es-419", "es_419")],
        *[("zh-TW", "zh_Hant_TW"), ("en", "en"), ("sr-Latn-RS", "sr_Latn_RS")],
    ]
    assert [tidy_code(text) for text in (" DE ", "DEU_Latn", "sr@latin", "xx")] == ["de", "deu_Latn", "sr_Latn", "xx"]


@pytest.mark.parametrize("text", ["", "xx", "german", "d", "de-", "de.txt", "12", "dé", "de en"])
def test_other_text_is_no_code(text):
    assert parse_code(text) is None


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("por pob", "pt=por pt-BR=pob pt-PT=por por=por pob=pob"),
        ("por", "pt-BR=por"),
        ("pob", "pt=pob pt-BR=pob"),
        ("pt pt_BR pt_PT", "pt=pt pt-BR=pt_BR pt-PT=pt_PT"),
    ],
)
def test_marian_finds_the_variety(tags, expected):
    languages = marian([f">>{tag}<<" for tag in tags.split()]).languages
    codes = [pair.split("=")[0] for pair in expected.split()]
    assert " ".join(f"{code}={languages.tag(code, as_target=True).strip('<>')}" for code in codes) == expected


def test_a_prompt_names_varieties_as_training_did():
    def names(**trained):
        languages = LanguageTags(name_aliases(trained, regions=True), ModelMetadata("causal", trained))
        return [languages.tag(code) for code in ("pt", "pt-BR", "pt_PT", "de-DE", "es-AR", "zh-TW")]

    others = ["German", "Spanish (Argentina)", "Traditional Chinese"]
    assert names() == ["Portuguese", "Brazilian Portuguese", "European Portuguese", *others]
    assert names(pt="Portuguese") == ["Portuguese"] * 3 + others
    assert names(pt_BR="Brazilian Portuguese") == ["Brazilian Portuguese"] * 3 + others


def test_a_model_is_not_said_to_know_what_its_prefix_can_name(caplog):
    tasks = {"summarization": {}, "translation_en_to_de": {}}
    family = detect_family(T5Config(task_specific_params=tasks), TagList()).with_directions([("en", "fr")])
    assert family.known_languages == ["en", "fr", "de"]
    with pytest.raises(UsageError, match=r"language 'xx'\. It was trained here on: en, fr\. "):
        family.template.check("en", "xx")
    for _ in range(2):
        family.warn_of_untrained(["eng", "fr-CA", "de", "ab"])
    assert [record.message.count("en, fr, de, but not 'ab'") for record in caplog.records] == [1]


def test_a_trimmed_model_refuses_the_languages_that_it_has_lost():
    for whole in (tagged(NLLB), marian([">>deu<<", ">>ita<<"]), detect_family(T5Config(), TagList())):
        family = whole.with_metadata(trimmed_to=("de", "fr"))
        family.template.check("fr-CA", "deu")
        assert family.known_languages == ["de", "fr"] and not family.languages.can_write("it")
        for direction in [("it", "de"), ("es", "de"), ("de", "it")]:
            with pytest.raises(UsageError, match="trimmed to de, fr, so it has lost"):
                family.template.check(*direction)


def test_a_model_lists_its_languages_by_their_usual_codes():
    family = tagged(NLLB)
    assert list(map(family.languages.tag, family.known_languages)) == sorted(NLLB)
    assert {"de", "zh_Hans", "zh_Hant", "bho", "nso", "ace_Latn"} < set(family.known_languages)
    assert marian(source_lang="fr", target_lang="de").known_languages == ["fr", "de"]
