import gzip
import json
import os
import re
import zipfile
from pathlib import PurePath

import openpyxl
import polib
import pytest

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.data.discovery import discover
from hf_zeroshot.data.entries import Entries
from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.readers.names import language_in_name
from hf_zeroshot.recipe.schema import Data, Recipe
from tests.recipes import lines_of

ENGLISH, GERMAN = "The children are playing in the garden today.", "Die Kinder spielen heute im schönen Garten."


def write(folder, files):
    for name, text in (
        files.items() if isinstance(files, dict) else ((name, f"Text of {name} here\n") for name in files)
    ):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return folder


@pytest.mark.parametrize(
    "sides",
    [
        {"de": "train.de-en.de", "en": "train.de-en.en"},
        {"de": "Europarl.de-en.de.gz", "en": "Europarl.de-en.en"},
        {"de": "deu-eng/x.deu", "en": "deu-eng/x.eng"},
        {"de": "deu-eng/train.src", "en": "deu-eng/train.trg"},
        {"de": "news-ref.deu.txt", "zh": "news-ref.zho-CN.txt", "ar": "news-ref.arb.txt", "en": "news-src.eng.txt"},
        {"de": "de/my_corpus.txt", "en": "en/my_corpus.txt"},
        {"de": "wmt-de.txt", "en": "wmt-en.txt"},
        {"de": "German.txt", "en": "English.txt"},
        {"de": "deu_Latn.train", "cni": "cni_Latn.train"},
        {"de": "TRAIN.DE-EN.DE", "en": "TRAIN.DE-EN.EN"},
        {"id": "latest.id", "no": "latest.no", "mt": "latest.mt"},
        {"zh": "a.zh_CN", "zh_Hant": "a.zh_TW", "pt": "a.pt_BR"},
        {"sr_Latn": "a.sr@latin", "en": "a.en", "tl": "a.tl"},
        {"pt_BR": "a.pt-BR", "pt_PT": "a.pt-PT"},
        {"fr": "x.fr-ca", "en": "x.en"},
        {"fr": "x.fr-ca", "en": "x.en-us"},
        {"de": "de/train.de", "en": "en/train.en"},
        {"en": "ENG-DEU.ENG_no_tag.txt", "de": "ENG-DEU.DEU_no_tag.txt"},
        {"en": "en-de.en_in_domain.txt", "de": "en-de.de_in_domain.txt"},
        {"en": "ENG-DEU.ENG_hi_quality.txt", "de": "ENG-DEU.DEU_hi_quality.txt"},
        {"fr": "fr-de.fr_en_route.txt", "de": "fr-de.de_en_route.txt"},
        {"en": "en_no_corpus.en", "no": "en_no_corpus.no"},
        {"de": "notice_board.de", "en": "notice_board.en"},
    ],
)
def test_sides_are_found_by_their_names(tmp_path, sides):
    found = discover([write(tmp_path, list(sides.values()))])
    assert ([entry.files for entry in found.train], found.skipped, found.root) == ([sides], {}, str(tmp_path))


@pytest.mark.parametrize(
    ("name", "plain", "keyed"),
    [
        ("film.de.srt", "de", "de"),
        ("test.deu.gz", "de", None),
        ("es-419/common.json", "es_419", "es_419"),
        ("messages_pt_BR.properties", None, "pt_BR"),
        ("values-in/strings.xml", "id", "id"),
        ("values-b+zh+Hant/strings.xml", "zh_Hant", "zh_Hant"),
        ("sr@latin/LC_MESSAGES/app.po", "sr_Latn", "sr_Latn"),
        *((name, None, None) for name in ("in/app.json", "my_de_notes.txt", "de/docs/run.md", "Polish.md")),
    ],
)
def test_a_lone_file_has_a_language_only_where_its_name_plainly_says_so(name, plain, keyed):
    assert [language_in_name(PurePath(name), is_keyed) for is_keyed in (False, True)] == [plain, keyed]


def test_splits_come_from_names_and_folders_and_what_is_not_data_is_passed_over(tmp_path):
    corpora = ["train.de-en", "dev/a", "valid", "newstest2019", "IWSLT17.TED.tst2010", "dev/flores.devtest"]
    clutter = ["README.de", "README.en", "LICENSE.txt", ".git/a.de", ".git/a.en", "recipe.yaml", "runs/a/sources/a.de"]
    clutter += ["runs/a/sources/a.en", "runs/a/recipe.yaml", "runs/a/checkpoint-1/a", "train.de-en.ids", "lone.fr"]
    found = discover([write(tmp_path, [f"{name}.{code}" for name in corpora for code in ("de", "en")] + clutter)])
    assert [[entry.files["de"][:-3] for entry in split] for split in (found.train, found.validation, found.test)] == [
        ["train.de-en"],
        ["dev/a", "valid"],
        ["IWSLT17.TED.tst2010", "dev/flores.devtest", "newstest2019"],
    ]
    assert [entry.name for entry in found.validation] == ["dev_a", "valid"]
    assert found.skipped.keys() == {*clutter[:3], ".git", "recipe.yaml", "runs/a", "train.de-en.ids", "lone.fr"}
    assert all(name in found.plan for name in found.skipped)


def test_files_that_are_all_called_test_are_trained_on(tmp_path):
    found = discover([write(tmp_path, ["deu-eng/tatoeba-test.deu", "deu-eng/tatoeba-test.eng"])])
    assert len(found.train) == 1 and not found.test and "used for training" in found.plan


def test_every_table_that_is_found_reads_under_plain_codes(tmp_path):
    tables = {
        "names.csv": f"English,German\n{ENGLISH},{GERMAN}\n",
        "long.tsv.gz": f"eng_Latn\tGerman\n{ENGLISH}\t{GERMAN}\n",
        "regions.jsonl": f'{{"en-US": "{ENGLISH}", "de-DE": "{GERMAN}"}}\n',
        "other-way.de-en.tsv": f"{ENGLISH}\t{GERMAN}\n",
        "numbered.en-de.tsv": f"1\t{ENGLISH}\t7\t{GERMAN}\n",
        "deu.txt": f"{ENGLISH}\t{GERMAN}\tCC-BY 2.0\n",
        "de.po": f'msgid "{ENGLISH}"\nmsgstr "{GERMAN}"\n',
        "a.tmx": f'<tmx><body><tu><tuv lang="eng"><seg>{ENGLISH}</seg></tuv><tuv lang="de-AT"><seg>{GERMAN}</seg></tuv>'
        "</tu></body></tmx>",
        "a.xlf": f'<xliff srcLang="en" trgLang="de"><unit><segment><source>{ENGLISH}</source><target>{GERMAN}</target>'
        "</segment></unit></xliff>",
        "wmt.en-de.xml": f'<dataset><doc><src lang="en"><seg id="1">{ENGLISH}</seg></src><ref lang="de">'
        f'<seg id="1">{GERMAN}</seg></ref></doc></dataset>',
    }
    with zipfile.ZipFile(tmp_path / "opus.zip", "w") as archive:
        for name, text in {"Books.de-en.de": GERMAN, "Books.de-en.en": ENGLISH, "README": ""}.items():
            archive.writestr(name, text)
    found = discover([write(tmp_path, tables)])
    sets = {pairs.direction: pairs for pairs in Entries(Data(root=found.root, test=found.train)).test_sets("test")}
    assert sets.keys() == {("en", "de"), ("de", "en")}
    assert (sets["en", "de"].sources, sets["en", "de"].references) == ([ENGLISH] * 11, [GERMAN] * 11)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("lone.fr", "Un.\n", "no file of the same name holds another language"),
        ("pairs.tsv", "One.\tEins.\n", "too few columns named by a language"),
        ("notes", "One.\n", "its name gives no language"),
        ("all.tar.gz", "", "Unpack it"),
    ],
)
def test_an_unclear_file_is_skipped_with_its_cause_unless_it_is_all_there_is(tmp_path, name, text, cause):
    with pytest.raises(UsageError, match=f"{name}.*{cause}"):
        discover([write(tmp_path, {name: text})])
    write(tmp_path, ["a.de", "a.en"])
    for paths in ([tmp_path], sorted(tmp_path.iterdir())):
        found = discover(paths)
        assert len(found.train) == 1 and re.search(f"Skipped {name}: .*{cause}", found.plan)


def pairs_found(folder, split="train"):
    found = discover([folder])
    sets = Entries(Data(root=found.root, test=getattr(found, split))).test_sets("test")
    return {pairs.direction: list(zip(pairs.sources, pairs.references, strict=True)) for pairs in sets}


def test_the_plan_gives_each_file_its_language_split_and_rows(tmp_path):
    files = {"a.en": "One.\nTwo.\n", "a.deu": "Eins.\nZwei.\n", "test.tsv": "en\tde\nSix.\tSechs.\n", "a.png": ""}
    assert [line.split() for line in discover([write(tmp_path, files)]).plan.splitlines()[1:]] == [
        ["file", "language", "split", "rows"],
        ["a.deu", "de", "train", "2"],
        ["a.en", "en", "train", "2"],
        ["test.tsv", "en,", "de", "test", "1"],
        ["Skipped", "a.png:", "it", "is", "not", "of", "a", "format", "for", "parallel", "text."],
    ]


@pytest.mark.parametrize("subjects", [("art", "law"), ("hr", "it")])
def test_folders_are_the_languages_where_the_files_names_could_be(tmp_path, subjects):
    files = {f"{code}/{name}.txt": text for name in subjects for code, text in (("de", GERMAN), ("en", ENGLISH))}
    found = discover([write(tmp_path, files)])
    assert [entry.files for entry in found.train] == [{"de": f"de/{s}.txt", "en": f"en/{s}.txt"} for s in subjects]


@pytest.mark.parametrize(
    ("name", "split"),
    [
        *((name, "test") for name in ("evaluation/a", "heldout", "held-out/a", "corpusTest", "own_evaluation")),
        *((name, "validation") for name in ("development/a", "corpus.development.de-en", "my_validation", "newsDev")),
        *((name, "train") for name in ("Sustainable_Development.de-en", "Drug_Testing", "contest", "test/train")),
    ],
)
def test_a_name_tells_the_split(tmp_path, name, split):
    found = discover([write(tmp_path, [f"{stem}.{code}" for stem in (name, "own_training") for code in ("de", "en")])])
    assert f"{name}.de" in [entry.files["de"] for entry in getattr(found, split)]


def test_what_is_not_parallel_text_is_skipped_and_stops_nothing(tmp_path, ntrex):
    english, german = (lines_of(ntrex(code)) for code in ("eng", "deu"))
    kept = {
        "deu-eng/train.src": german[:99],
        "deu-eng/train.trg": english[:99],
        "x.de": german[:60],
        "x.en": english[:60],
    }
    skipped = {"deu-eng/train.id": ["TED\tdeu\teng"] * 99, "x.fr": ["Trop court."], "x.id": list(map(str, range(60)))}
    for stem in ("x.bpe.32000.{}", "tok/x.{}", "dict.{}.txt", "vocab.{}", "flags/{}.svg"):
        skipped |= {stem.format("de"): german[:5], stem.format("en"): english[:5]}
    skipped |= {
        "other.de": german[:200],
        "other.en": english[500:700],
        "swapped.de": english[:30],
        "swapped.en": german[:30],
    }
    skipped |= {"test.tsv": ["en\tde", "Alone.\t"]}
    skipped |= {"empty.de": [], "empty.en": [], "same.de": english[:9], "same.en": english[:9], "binary.de": ["\0"]}
    write(tmp_path, {name: "".join(f"{line}\n" for line in lines) for name, lines in (kept | skipped).items()})
    links = {"loop": tmp_path, "above": tmp_path.parent, "self.en": tmp_path / "self.en"}
    for name, target in links.items():
        (tmp_path / name).symlink_to(target)
    os.mkfifo(tmp_path / "pipe.de")
    found = discover([tmp_path])
    assert {name for entry in found.train for name in entry.file_names} == kept.keys()
    assert found.skipped.keys() == {*skipped, *links, "pipe.de"}
    assert "do not match" in found.skipped["other.de"] and "swapped" in found.skipped["swapped.en"]


def test_test_files_are_not_trained_on_because_the_training_files_are_broken(tmp_path):
    with pytest.raises(UsageError, match=r"train\.de has 2 lines"):
        discover([write(tmp_path, {"train.de": "Ja\nNein\n", "train.en": "Yes\n", "test.de": "So", "test.en": "Thus"})])


def catalogue(language, **messages):
    entries = "".join(f'\nmsgid "{key}"\nmsgstr "{text}"\n' for key, text in messages.items())
    return f'msgid ""\nmsgstr "Language: {language}\\n"\n{entries}'


def android(**messages):
    return (
        f"<resources>{''.join(f'<string name={key!r}>{text}</string>' for key, text in messages.items())}</resources>"
    )


def records(**rows):
    return "".join(
        json.dumps({"id": key, "iso_639_3": "x", "text": text, "split": "dev"}) + "\n" for key, text in rows.items()
    )


def properties(**messages):
    return "# A comment\n" + "".join(f"{key}={text}\n" for key, text in messages.items())


@pytest.mark.parametrize(
    ("english", "german", "written"),
    [
        ("messages_en.properties", "messages_de.properties", properties),
        ("messages.properties", "messages_de_DE.properties", properties),
        ("en.json", "de.json", lambda **messages: json.dumps(messages)),
        ("en/app.json", "de/app.json", lambda **messages: json.dumps({"menu": messages}, indent=1)),
        ("res/values/strings.xml", "res/values-de-rAT/strings.xml", android),
        ("en.po", "de.po", lambda **messages: catalogue("", **messages)),
        ("flores/eng_Latn.jsonl", "flores/deu_Latn.jsonl", records),
    ],
)
def test_keyed_files_are_paired_by_key(tmp_path, english, german, written):
    files = {
        english: written(menu_open="Open the door", menu_new="Only here", menu_play=ENGLISH),
        german: written(menu_play=GERMAN, menu_old="Nur hier", menu_open="Öffne die Tür"),
    }
    assert set(pairs_found(write(tmp_path, files))["en", "de"]) == {
        ("Open the door", "Öffne die Tür"),
        (ENGLISH, GERMAN),
    }


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "deu\teng\t{de}\t{en}\n"),
        ("a.tsv", "eng\tdeu\t{en}\t{de}\ndeu\teng\t{de}\t{en}\n"),
        ("a.csv", "sl,tl,src,trg\nde,en,{de},{en}\n"),
        ("a.csv", "sl,tl,src,trg\nde,en,{de},{en}\n?,en,{de},{de}\nen,de,{en},{de}\n"),
        ("a.csv", "Our export\ntarget,source,source_lang,target_lang\n{en},{de},de,en\n"),
        ("a.jsonl", '{{"src_lang": "de", "src": "{de}", "tgt_lang": "en", "tgt": "{en}"}}\n'),
        ("a.csv", "Loc,en,de\npp. 12-14,{en},{de}\n"),
        ("a.csv", "en,de,src_lang,tgt_lang\n{en},{de},fr,it\n"),
        ("a.csv", "English (en),German(de)\n{en},{de}\n"),
        ("a.csv", "en (English),\ufeffde\n{en},\ufeff{de}\n"),
        ("changelog.de.po", 'msgid "{en}"\nmsgstr "{de}"\n'),
    ],
)
def test_a_tables_text_is_read_and_not_its_labels(tmp_path, name, text):
    found = pairs_found(write(tmp_path, {name: text.format(en=ENGLISH, de=GERMAN)}))
    assert found.keys() == {("en", "de"), ("de", "en")} and set(found["en", "de"]) == {(ENGLISH, GERMAN)}


@pytest.mark.parametrize("form", ["a.csv", "a.jsonl", "a.xlsx"])
def test_a_split_column_keeps_test_rows_out_of_training(tmp_path, form):
    rows = [("One.", "Eins.", "Train"), ("Two.", "Zwei.", "dev"), ("Six.", "Sechs.", "test"), ("Ten.", "Zehn.", "")]
    if form == "a.xlsx":
        book = openpyxl.Workbook()
        for row in [("en", "de", "split"), *rows]:
            book.active.append(row)
        book.save(tmp_path / form)
    elif form == "a.csv":
        write(tmp_path, {form: "en,de,Split\n" + "\n".join(map(",".join, rows))})
    else:
        write(tmp_path, {form: "\n".join(json.dumps({"en": x, "de": y, "split": split}) for x, y, split in rows)})
    sources = {
        split: [x for x, _ in pairs_found(tmp_path, split)["en", "de"]] for split in ("train", "validation", "test")
    }
    assert sources == {"train": ["One.", "Ten."], "validation": ["Two."], "test": ["Six."]}
    entry = {"table": form}
    by_hand = Entries(Data(root=str(tmp_path), train=[entry, entry | {"split": "all"}], test=[entry]))
    assert [len(stored.text) for stored in by_hand.stored("train")] == [2, 4]
    assert by_hand.test_sets("test")[0].sources == ["Six."]


def test_every_sheet_of_a_workbook_is_used_or_named(tmp_path):
    book = openpyxl.Workbook()
    for title, rows in {
        "Notes": [["Read me"]],
        "Train": [["en", "de"], ["A", "B"]],
        "Test": [["en", "de"], ["C", "D"]],
    }.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    found = discover([tmp_path])
    assert (found.train[0].sheet, found.test[0].sheet, list(found.skipped)) == (
        "Train",
        "Test",
        ["a.xlsx (sheet Notes)"],
    )


def test_wmts_four_files_give_each_direction_its_own_source(tmp_path):
    files = {"train.de": "Ja", "train.en": "Yes"}
    for role in ("src", "ref"):
        for code in ("de", "en"):
            files[f"newstest2014-deen-{role}.{code}.sgm"] = f'<{role}set><seg id="1">{role} {code}</seg></{role}set>'
    found = pairs_found(write(tmp_path, files), "test")
    assert found == {("de", "en"): [("src de", "ref en")], ("en", "de"): [("src en", "ref de")]}


def test_scripts_never_merge_and_varieties_merge_with_a_line_in_the_plan(tmp_path):
    units = "".join(
        f'<tu><tuv lang="en"><seg>Door</seg></tuv><tuv lang="{tag}"><seg>{text}</seg></tuv></tu>'
        for tag, text in {"zh-CN": "门", "zh-TW": "門", "fr-FR": "Porte", "fr-CA": "La porte"}.items()
    )
    files = {"a.tmx": f"<tmx>{units}</tmx>", "b.csv": "English,Chinese (Traditional)\nHorse,馬\n"}
    files |= {
        f"{tag}.po": catalogue("", Door=text)
        for tag, text in {"sr@latin": "Vrata", "pt_BR": "Porta", "pt_PT": "A porta"}.items()
    }
    found = pairs_found(write(tmp_path, files))
    assert {target: [y for _, y in pairs] for (source, target), pairs in found.items() if source == "en"} == {
        "zh": ["门"],
        "zh_Hant": ["門", "馬"],
        "fr": ["Porte", "La porte"],
        "sr_Latn": ["Vrata"],
        "pt": ["Porta", "A porta"],
    }
    plan = discover([tmp_path]).plan
    assert "fr-FR and fr-CA are merged as 'fr'" in plan and "pt-BR and pt-PT are merged as 'pt'" in plan


def test_a_column_in_a_language_that_we_do_not_know_has_a_line_in_the_plan(tmp_path):
    table = f",english,toba_batak,german,topic\n0,{ENGLISH},Marmeam angka dakdanak i.,{GERMAN},family\n"
    (note,) = discover([write(tmp_path, {"train.csv": table})]).plan.splitlines()[3:]
    assert note.startswith("train.csv: the column 'toba_batak' is not read")


def test_compiled_catalogues_are_found_unless_their_source_is_there(tmp_path):
    write(tmp_path, {"de/LC_MESSAGES/a.po": catalogue("de", Door="Tür"), "fr/LC_MESSAGES/a.txt": ""})
    for code, text in (("de", "Tür"), ("fr", "Porte")):
        polib.pofile(catalogue("", Door=text)).save_as_mofile(tmp_path / code / "LC_MESSAGES" / "a.mo")
    found = discover([tmp_path])
    assert [entry.table for entry in found.train] == ["de/LC_MESSAGES/a.po", "fr/LC_MESSAGES/a.mo"]
    assert re.findall(r"en, (\w+)", found.plan) == ["de", "fr"]


def test_text_of_one_language_is_monolingual_unless_it_is_something_else(tmp_path, ntrex):
    english, german, french, dutch = (lines_of(ntrex(code)) for code in ("eng", "deu", "fra", "nld"))
    pairs = {"train.en": english[:40], "train.de": german[:40], "test.en": english[40:50], "test.de": german[40:50]}
    alone = {"news.fr": french[:31], "mono/wiki.de": german[45:77], "mono/wiki.nl": dutch[:32], "Dutch.txt": dutch[:33]}
    others = ["README_long.fr", "LICENCE-CC.fr.txt", "corpus.en-fr.fr", "fra-eng/a.src", "talks.fr", "dev.fr", "hyp.fr"]
    skipped = {name: french[: 50 + number] for number, name in enumerate(others)}
    skipped |= {"talks.en": [], "build.pl": english[:35], "short.fr": french[:3], "list.fr": ["un", "deux", "six"] * 9}
    skipped |= {"books.fr": french[:70], "books.en": english[:71]}
    skipped |= {"fr.lproj/Main.strings": [f'"key{n}" = "{line}";' for n, line in enumerate(french[:30])]}
    found = discover([write(tmp_path, {name: "\n".join(lines) for name, lines in (pairs | alone | skipped).items()})])
    assert {name for entry in found.monolingual for name in entry.files.values()} == alone.keys()
    assert found.skipped.keys() == skipped.keys() and re.search(r"news\.fr +fr +monolingual +31", found.plan)

    splits = {split: getattr(found, split) for split in ("train", "test", "monolingual")}
    data = TrainingData(Recipe(data={"root": found.root, **splits}))
    assert [len(part.rows) for part in data.monolingual if part.direction[0] == "de"] == [27]
    assert set(data.wanted_directions(data.directions)) == {(x, y) for x in ("en", "de") for y in ("fr", "nl")}
    assert sorted(data.languages) == ["de", "en", "fr", "nl"] and set(data.tokenizer_text()) & set(
        map(str.strip, dutch)
    )
