"""`translate` on lines and files, with a small model that really translates among qaa, qab and qac."""

import gzip
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import polib
import pytest

from hf_zeroshot import Translator
from hf_zeroshot.formats.document import Draft, State, Text
from hf_zeroshot.formats.po import Catalogue


@pytest.fixture(scope="module")
def text(small_demo):
    """Eight sentences in each language."""
    return {code: (small_demo / "data" / f"test.{code}").read_text().splitlines()[:8] for code in ("qaa", "qab", "qac")}


@pytest.fixture(scope="module")
def model_says(trained):
    translator = Translator(trained)
    return lambda sentence, source, target: translator.translate([sentence], source, target)[0]


@pytest.fixture
def translate(command, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda arguments, expect=0: command("translate", trained, *arguments.split(), expect=expect)


def write_catalogue(name, language, entries):
    catalogue = polib.POFile()
    catalogue.metadata = (
        {"Language": language, "X-Source-Language": "qaa"} if language else {"X-Source-Language": "qaa"}
    )
    catalogue.extend(polib.POEntry(msgid=msgid, msgstr=msgstr) for msgid, msgstr in entries)
    catalogue.save(name)


def entries_of(name):
    return [(entry.msgid, entry.msgstr, entry.fuzzy) for entry in polib.pofile(name)]


def test_a_template_fills_in_what_each_catalogue_lacks(translate, text, model_says):
    a, b, c = text["qaa"][:3]
    write_catalogue("app.pot", "", [(a, ""), (b, ""), (c, "")])
    write_catalogue("qab.po", "qab", [(b, "by a person"), (a, "")])
    os.chmod("qab.po", 0o640)
    arguments = "app.pot --to qab --to qac --output {lang}.po --overwrite"
    assert "qab.po: translated 2 of 3 units" in translate(arguments).err
    assert entries_of("qab.po") == [
        (b, "by a person", False),
        *((x, model_says(x, "qaa", "qab"), True) for x in (a, c)),
    ]
    assert entries_of("qac.po") == [(x, model_says(x, "qaa", "qac"), True) for x in (a, b, c)]
    assert os.stat("qab.po").st_mode & 0o777 == 0o640 and sorted(os.listdir()) == ["app.pot", "qab.po", "qac.po"]
    before = os.stat("qac.po")
    assert "qac.po: translated 0 of 3" in translate(arguments).err and os.stat("qac.po").st_ino == before.st_ino


def test_source_from_takes_finished_translations_and_else_the_msgid(translate, text, model_says):
    a, b, c = text["qaa"][:3]
    write_catalogue("qab.po", "qab", [(a, text["qab"][5]), (b, "")])
    write_catalogue("qac.po", "qac", [(a, ""), (b, ""), (c, "by a person")])
    expected = [(a, model_says(text["qab"][5], "qab", "qac"), True), (b, model_says(b, "qaa", "qac"), True)]
    assert "1 of them from their own" in translate("qac.po --source-from qab.po --to qac --output qac.po").err
    assert entries_of("qac.po") == [*expected, (c, "by a person", False)]
    # Another language's catalogue is a template only when its translations are the source.
    assert "--source-from qab.po" in translate("qab.po --to qac", expect=2).err
    assert entries_of(translate("qab.po --from qab --to qac").out) == expected


def test_plurals_and_faults_pass_msgfmt(translate, text):
    noun = text["qaa"][0].split()[1]
    Path("app.pot").write_text(
        f'#, c-format\nmsgid "%d {noun}\\n"\nmsgid_plural "%d {text["qaa"][1]}\\n"\nmsgstr[0] ""\nmsgstr[1] ""\n\n'
        'msgid "Это не тот язык"\nmsgstr ""\n'
    )
    assert "line 7:" in translate("app.pot --from qaa --to qab --output po/qab.po --strict", expect=1).err
    plural, unreadable = polib.pofile("po/qab.po")
    assert [form.count("%d") for form in plural.msgstr_plural.values()] == [1, 1]
    assert "hf-zeroshot: unreadable: " in unreadable.tcomment
    if not shutil.which("msgfmt"):
        pytest.skip("gettext's msgfmt is not installed")
    subprocess.run(["msgfmt", "--check", "--use-fuzzy", "-o", os.devnull, "po/qab.po"], check=True)


def test_godots_catalogues_keep_every_byte_but_their_empty_entries(real_data):
    def without_marks(text):
        return text.replace("#, fuzzy\n", "").replace("#, fuzzy,", "#,")

    for path in (real_data / "godot").glob("*.po"):
        catalogue = Catalogue(path.read_bytes(), path.name)
        assert catalogue.filled({}, path.stem) == path.read_bytes()
        empty = [unit for unit in catalogue.units if unit.state is State.EMPTY and isinstance(unit.source, Text)]
        filled = catalogue.filled({unit: Draft(Text("new")) for unit in empty}, path.stem).decode()
        assert filled.count('msgstr "new"') == len(empty)
        assert without_marks(filled.replace('msgstr "new"', 'msgstr ""')) == without_marks(catalogue.text)
    ours = [(unit.key.rpartition("\x04")[2], getattr(unit.target, "words", "")) for unit in catalogue.units]
    assert ours == [(entry.msgid, entry.msgstr) for entry in polib.pofile(path) if not entry.obsolete]


def test_json_is_filled_in_by_key_with_icu_and_a_glossary(translate, text, model_says):
    a, b, c = text["qaa"][:3]
    choice = "{n, plural, one {%s} other {%s}}"
    Path("qaa.json").write_text(json.dumps({"kept": a, "menu": {"blank": a, "new": c}, "icu": choice % (a, b)}))
    Path("qab.json").write_text('{"menu": {"blank": ""}, "kept": "by a person"}')
    Path("terms.csv").write_text(f"qaa,qab\n{c},approved\n")
    report = translate("qaa.json --to qab --to qac --output {lang}.json --glossary terms.csv --json").out
    first, second = (model_says(sentence, "qaa", "qab") for sentence in (a, b))
    menu = {"blank": first, "new": "approved"}
    assert json.loads(Path("qab.json").read_text()) == {
        "menu": menu,
        "kept": "by a person",
        "icu": choice % (first, second),
    }
    objects = list(map(json.loads, report.splitlines()))
    assert [each["to"] for each in objects] == ["qab"] * 3 + ["qac"] * 4 and objects[0]["text"] == first


def test_markdown_is_replaced_only_when_asked(translate, text, model_says):
    a, b = text["qaa"][:2]
    Path("in.md").write_text(f"# {a}\n\n{b.replace(' ', chr(10), 1)}\n\n    {a}\n")
    Path("out.md").write_text("mine")
    arguments = "in.md --from qaa --to qab --output out.md"
    assert "pass --overwrite" in translate(arguments, expect=2).err and Path("out.md").read_text() == "mine"
    translate(f"{arguments} --overwrite")
    first, second = (model_says(sentence, "qaa", "qab") for sentence in (a, b))
    assert Path("out.md").read_text() == f"# {first}\n\n{second}\n\n    {a}\n"
    assert translate("in.md --from qaa --to qab --format lines").out.endswith(f"\n\n    {first}\n")


def test_lines_go_to_a_file_for_each_language(translate, text, model_says):
    a, b = text["qaa"][:2]
    layout = "{0}\n\n{{n, plural,\n  one {{{0}}}\n  other {{{1}}}\n}}\n{1}\n"
    Path("in.qaa").write_text(layout.format(a, b))
    translate("in.qaa --to qab --to qac --output out.{lang} --via auto --batch-size 2 --dtype float32")
    assert Path("out.qab").read_text() == layout.format(*(model_says(x, "qaa", "qab") for x in (a, b)))
    assert Path("out.qac").read_text().count("\n") == 7
    Path("in.gz").write_bytes(gzip.compress(f"{a}\nЭто не тот язык\n".encode()))
    result = translate("in.gz --from qaa --to qab --json --strict", expect=1)
    good, bad = map(json.loads, result.out.splitlines())
    assert (good["text"], good["faults"]) == (model_says(a, "qaa", "qab"), []) and "unreadable" in bad["faults"]
    assert 1 >= good["confidence"] > bad["confidence"] >= 0 and "line 2:" in result.err


def test_a_pipe_gets_each_answer_before_it_sends_the_next_line(translate, text, model_says):
    os.mkfifo("in")
    os.mkfifo("out")
    answers = []

    def converse():
        with open("out") as listening, open("in", "w", buffering=1) as speaking:
            for sentence in text["qaa"][:2]:
                speaking.write(f"{sentence}\n")
                answers.append(listening.readline())

    partner = threading.Thread(target=converse, daemon=True)
    partner.start()
    translate("in --from qaa --to qab --output out")
    partner.join()
    assert answers == [f"{model_says(sentence, 'qaa', 'qab')}\n" for sentence in text["qaa"][:2]]


def test_output_that_is_added_to_the_input_is_refused(translate, monkeypatch):
    Path("a").write_text("line\n")
    with open("a", "a") as appended:
        monkeypatch.setattr(sys, "stdout", appended)
        assert "also where the output goes" in translate("a --from qaa --to qab", expect=2).err
    assert Path("a").read_text() == "line\n"


def test_a_failure_leaves_no_part_of_a_file(translate):
    Path("in").write_bytes(b"\n" * 5000 + b"\xff\n")
    Path("out").write_text("mine")
    assert "line 5001" in translate("in --from qaa --to qab --output out --overwrite", expect=2).err
    assert sorted(os.listdir()) == ["in", "out"] and Path("out").read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("a.txt --from qaa --to qab --to qac", "Put {lang} in --output"),
        ("terms.csv --from qaa --to qab", "--format lines"),
        ("a.txt --to qab", "Pass --from CODE"),
        ("a.txt --from auto --to qab", "can't be detected"),
        ("a.txt --from qaa --to qab --output a.txt --overwrite", "is the file to translate"),
        ("a.txt --from qaa --to qab --output a.txt/b", "Can't write to"),
        ("a.txt --from qaa --to qab --source-from qab.po", "is for files with keys"),
        ("a.txt --from qaa --to qab --formality formal", "formal"),
        ("qaa.json --to qab --output qaa.json", "is the file to translate"),
        ("qaa.json --to qab --output b.po", "another format"),
        ("qaa.json --to qab --output broken.json --overwrite", "broken.json, line 1: not valid JSON"),
        ("qaa.json --to qab --to fr --output out/{lang}.json", "It knows: qaa, qab, qac"),
        ("qaa.json --to qab --glossary terms.csv", "no entry from 'qaa' into 'qab'"),
        ("qab.po --to qac --output qab.po", "is for 'qab', not 'qac'"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(translate, arguments, cause):
    files = {"a.txt": "a\n", "qaa.json": '{"a": "b"}', "broken.json": "{", "terms.csv": "de,fr\nein,un\n"}
    for name, content in files.items():
        Path(name).write_text(content)
    write_catalogue("qab.po", "qab", [("a", "b")])
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert cause in translate(arguments, expect=2).err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
