import gzip
import zipfile

import pytest

from hf_zeroshot.data.discovery.entries_found import discover
from hf_zeroshot.data.entries import Entries
from hf_zeroshot.recipe import Data
from hf_zeroshot.runtime.errors import UsageError

ENGLISH, GERMAN = "The children are playing in the garden today.", "Die Kinder spielen heute im schönen Garten."


def write(folder, files):
    for name, text in files.items() if isinstance(files, dict) else ((name, f"Text of {name}\n") for name in files):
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
        {"zh_Hans": "a.zh_CN", "zh_Hant": "a.zh_TW", "pt": "a.pt_BR"},
    ],
)
def test_sides_are_found_by_their_names(tmp_path, sides):
    found = discover([write(tmp_path, list(sides.values()))])
    assert ([entry.files for entry in found.train], found.notes, found.root) == ([sides], [], str(tmp_path))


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
    assert sorted(note.split(":")[0] for note in found.notes) == ["Skipped lone.fr", "Skipped train.de-en.ids"]


def test_files_that_are_all_called_test_are_trained_on(tmp_path):
    found = discover([write(tmp_path, ["deu-eng/tatoeba-test.deu", "deu-eng/tatoeba-test.eng"])])
    assert len(found.train) == 1 and not found.test and "used for training" in found.notes[0]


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
def test_an_unclear_file_is_a_note_unless_it_was_named_or_is_all_there_is(tmp_path, name, text, cause):
    with pytest.raises(UsageError, match=f"{name}.*{cause}"):
        discover([write(tmp_path, {name: text})])
    (note,) = discover([write(tmp_path, ["a.de", "a.en"])]).notes
    assert name in note and cause in note
    with pytest.raises(UsageError, match=f"{name}.*{cause}"):
        discover([tmp_path / "a.de", tmp_path / "a.en", tmp_path / name])
