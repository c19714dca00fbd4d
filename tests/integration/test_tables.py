"""Which row is the header, which columns are languages, and what a cell says."""

import csv
import datetime
import json
import logging
import re
import unicodedata
from xml.sax.saxutils import escape

import openpyxl
import polib
import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.data.entries import Entries
from hf_zeroshot.readers import open_entry
from hf_zeroshot.recipe.schema import Data, Entry
from tests.reading import delimited, opened, pairs_in, read

WORDS = "Hello,Hallo\nhe,er\nit,es\nhouse,Haus\n"
WORD_PAIRS = [tuple(line.split(",")) for line in WORDS.splitlines()]
POSITIONS = {"en": 1, "de": 2}


@pytest.mark.parametrize(
    ("top", "columns"),
    [
        *((f"{header}\n", None) for header in ("English,German", "ENGLISH (US), Deutsch", "inglés,alemán")),
        ("English,German\nen,de\n", None),
        ("Our words, second edition\nen,de\n", None),
        ("Exported:,today\nVersion,2\nen,de\n", None),
        ("Our words,draft\n\nen,de\n", None),
        *((top, POSITIONS) for top in ("", "en,de\n", "Source,Target\n", "1,2\n", "sep=,\n")),
        ("1,2\n", {"en": "1", "de": "2"}),
        ("0,1\n", {"en": 0, "de": 1}),
        ("Our words,draft\n2019,2020\n", {"en": 2019, "de": 2020}),
    ],
)
def test_a_word_list_is_read_whole(tmp_path, top, columns):
    assert pairs_in(tmp_path, "a.csv", top + WORDS, columns) == WORD_PAIRS


def test_positions(tmp_path):
    assert pairs_in(tmp_path, "a.txt", "3\t4\tOne\tEins\n5\t6\tTwo\tZwei\n", {"en": 3, "de": 4})[0] == ("One", "Eins")
    assert pairs_in(tmp_path, "b.csv", "Yes, sir;Ja, Herr\nNo;Nein\n", POSITIONS)[0] == ("Yes, sir", "Ja, Herr")
    assert pairs_in(tmp_path, "c.csv", "2,1\nEins,One\n", POSITIONS) == [("One", "Eins")]


@pytest.mark.parametrize(
    ("text", "columns", "cause"),
    [
        (WORDS, None, "line 3 could be a header, but line 1"),
        (WORDS.replace(",", ", "), None, "line 3 could be a header"),
        ("Original,Übersetzung\n" + WORDS, None, "line 4 could be a header"),
        (WORDS, {"en": 1, "de": 3}, "no column"),
        ("de,en\n" + WORDS, POSITIONS, "in another order"),
        (WORDS + "Yes, sir,Ja\n", POSITIONS, "line 5: 3 cells"),
        ("No,en\n1,One\n", None, "too few columns"),
    ],
)
def test_an_unclear_table_is_refused(tmp_path, text, columns, cause):
    with pytest.raises(UsageError, match=cause):
        pairs_in(tmp_path, "a.csv", text, columns)


@pytest.mark.parametrize(
    ("header", "cells", "is_language"),
    [
        ("id", ["Anjing itu lari.", "Saya lapar."], True),
        ("id", ["1", "2"], False),
        ("id", ["doc-1", "9f2c"], False),
        ("id", ["menu.open", "saveFile"], False),
        ("id", ["running", "hunger"], False),
        ("mt", ["Il-kelb jiġri.", "Jien bil-ġuħ."], True),
        ("mt", ["Der Hund läuft.", "Ich bin hungrig."], False),
        ("mt", ["0.5", "0.9"], False),
        ("No", ["Hunden løper.", "Jeg er sulten."], True),
        ("No", ["1.", "2."], False),
        ("sr", ["1", "2"], False),
        ("cat", ["short news", "short news"], False),
        ("Label", ["Very good.", "Bad one."], False),
        ("English notes", ["Very good.", "Bad one."], False),
        ("English", ["Very good.", "Bad one."], False),
        ("Asháninka", ["Ishiyaka otsiti.", "Notashaki."], True),
    ],
)
def test_what_a_column_holds_settles_whether_it_is_a_language(tmp_path, header, cells, is_language):
    rows = list(zip(["The dog runs.", "I am hungry."], cells, ["Der Hund rennt.", "Ich habe Hunger."], strict=True))
    records = "".join(json.dumps(dict(zip(("en", header, "de"), row, strict=True))) + "\n" for row in rows)
    for name, text in (("a.csv", delimited([("en", header, "de"), *rows])), ("a.jsonl", records)):
        assert list(opened(tmp_path, name, text).rows()) == [list(row if is_language else row[::2]) for row in rows]


@pytest.mark.parametrize("code", ["id", "mt", "to"])
def test_a_format_that_holds_only_languages_loses_none(tmp_path, code):
    texts = {"en": "Taxi", code: "Taxi", "de": "Taxi"}
    variants = "".join(f'<tuv xml:lang="{key}"><seg>{text}</seg></tuv>' for key, text in texts.items())
    files = {"a.jsonl": json.dumps({"id": 1, "translation": texts}), "a.tmx": f"<tmx><tu>{variants}</tu></tmx>"}
    assert [opened(tmp_path, *file).languages for file in files.items()] == [list(texts)] * 2


@pytest.mark.parametrize("delimiter", [",", ";"])
@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(st.tuples(*[st.text('ab1,; "\n', max_size=8).map("x{}y".format)] * 2), min_size=1, max_size=4))
def test_what_csv_reads_as_an_even_table_is_that_table(tmp_path_factory, delimiter, rows):
    text = delimited([("en", "de"), *rows], delimiter=delimiter)
    found = pairs_in(tmp_path_factory.mktemp("table"), "a.csv", text)
    assert [[cell.split() for cell in row] for row in found] == [[cell.split() for cell in row] for row in rows]


@pytest.mark.parametrize(("header", "columns"), [([("en", "de")], None), ([], POSITIONS)])
def test_a_cell_that_holds_a_table_of_its_own_is_one_cell(tmp_path, header, columns):
    text = delimited([*header, ("Words:\nit\tes\nhe\ter\nend", "Wörter")])
    assert pairs_in(tmp_path, "a.csv", text, columns) == [("Words: it es he er end", "Wörter")]


def test_a_quote_after_a_space_opens_a_cell_only_where_the_table_stays_even(tmp_path):
    assert pairs_in(tmp_path, "a.csv", 'en, de\nGo, "Geh, bitte"\n') == [("Go", "Geh, bitte")]
    assert pairs_in(tmp_path, "b.csv", 'en,de\nSay go, "Geh" sagen\n') == [("Say go", '"Geh" sagen')]


def test_quotes_in_a_tsv_go_only_if_a_spreadsheet_put_them_there(tmp_path):
    quoted = 'en\tde\n"Yes, sir."\t"Ja, Herr."\n"Go."\tGeh.\n'
    assert pairs_in(tmp_path, "a.tsv", quoted) == [("Yes, sir.", "Ja, Herr."), ('"Go."', "Geh.")]
    assert pairs_in(tmp_path, "b.tsv", quoted + "No, sir.\tNein.\n")[0] == ('"Yes, sir."', '"Ja, Herr."')


@pytest.mark.parametrize(
    ("files", "warning"),
    [
        ({"a.csv": "en,de,notes\nHi.,Hallo.,\nHello, world.,Hallo Welt.\nPay £1,000.,Zahl.\n"}, "line 3 and 1 more"),
        ({"a.csv": "en,de,notes\nHello.,Hallo, Welt.\n"}, "line 2: a comma inside"),
        ({"a.csv": 'en,de,notes\n"Hello, world.","Hallo,\nWelt, du.",short, formal\n'.replace("notes", "x1,x2")}, None),
        ({"a.csv": 'en,de\n"a, b"," c, d"\n'}, None),
        ({"a.csv": 'en,de\nI go.,"Ich gehe.\nYou stay.,Du bleibst.\nBye.,Tschüss."\n'}, "line 2: a quoted cell runs"),
        ({"a.csv": 'en,de\n"Cheap,good\nand near",Billig\n'}, "line 2: a quoted cell runs"),
        ({"a.csv": 'en,de\n"Cheap,good\nand near\nyes",Billig\n'}, None),
        ({"a.csv": "en, de, notes\nHello, Hallo, short\n"}, None),
        ({"a.tsv": "en\tde\nHi.\tHallo.\nBye.\t#N/A\n"}, "line 3: a spreadsheet's error"),
        ({"a.tsv": "en\tde\tid\nA dog.\tEin Hund.\tSeekor anjing.\n"}, "'id' is read as a language"),
        ({"a.tsv": "en\tde\nA dog.\tA dog.\n"}, "source is the same as its reference"),
        ({"en": "a\n\nb\nc\n", "de": "A\nB\nC\n\n"}, "line 2: .* blank lines in different places"),
    ],
)
def test_a_likely_misreading_is_warned_of_once_and_again_from_the_cache(tmp_path, caplog, files, warning):
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.encode())
    entry = {"table": next(iter(files))} if len(files) == 1 else {"files": {code: code for code in files}}
    for _ in range(2):
        caplog.clear()
        entries = Entries(Data(root=str(tmp_path), train=[entry], test=[entry | {"lines": ":9"}]))
        with caplog.at_level(logging.WARNING):
            entries.stored("train"), entries.test_sets("test"), entries.test_sets("test")
        assert [bool(re.search(warning or "", message)) for message in caplog.messages] == [True] * bool(warning)


def test_a_workbooks_cells_are_read_as_shown(tmp_path):
    shown = {
        "2024-05-01": datetime.datetime(2024, 5, 1),
        "2024-05-01 09:30": datetime.datetime(2024, 5, 1, 9, 30),
        "09:00": datetime.time(9),
        "One two": "One_x000D_\ntwo",
        "😊": "_xD83D__xDE0A_",
        "TRUE": True,
        "0.3": 0.1 + 0.2,
        "50%": 0.5,
        "007": 7,
    }
    book = openpyxl.Workbook()
    for row in [*shown.items(), ("Lost", "#N/A"), ("Broken", "#DIV/0!")]:
        book.active.append(row)
    book.active["B8"].number_format, book.active["B9"].number_format = "0%", "000"
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path, {"table": "a.xlsx", "columns": POSITIONS}, ("en", "de")) == [(text, text) for text in shown]


def write_table(path, header, rows):
    """`header` is None for a table that has none."""
    form = path.name
    records = [dict(zip(header or ("en", "de"), row, strict=True)) for row in rows]
    grid = [header, *rows] if header else rows
    escaped = [(escape(x), escape(y)) for x, y in rows]
    if form == "a.xlsx":
        book = openpyxl.Workbook()
        for row in grid:
            book.active.append(row)
        return book.save(path)
    if form == "a.parquet":
        return parquet.write_table(pyarrow.Table.from_pylist(records), path)
    catalogue = polib.POFile()
    catalogue.extend(polib.POEntry(msgid=x, msgstr=y) for x, y in rows)
    units = {
        "a.tmx": ("tmx", "", '<tu><tuv lang="en"><seg>{}</seg></tuv><tuv lang="de"><seg>{}</seg></tuv></tu>'),
        "a.xlf": (
            "xliff",
            'srcLang="en" trgLang="de"',
            "<unit><segment><source>{}</source><target>{}</target></segment></unit>",
        ),
        "a.xml": ("dataset", "", '<doc><src lang="en"><seg>{}</seg></src><ref lang="de"><seg>{}</seg></ref></doc>'),
    }
    texts = {
        "commas.csv": delimited(grid),
        "semicolons.csv": "\ufeffsep=;\n" + delimited(grid, delimiter=";"),
        "quoted.csv": delimited(grid, quoting=csv.QUOTE_ALL),
        "python.tsv": delimited(grid, delimiter="\t"),
        "excel.tsv": "".join(
            "\t".join('"' + cell.replace('"', '""') + '"' if re.search('[,"\n]', cell) else cell for cell in row)
            + "\r\n"
            for row in grid
        ),
        "flat.jsonl": "".join(json.dumps(record) + "\n" for record in records),
        "nested.jsonl": "".join(json.dumps({"translation": record}, ensure_ascii=False) + "\n" for record in records),
        "de.po": str(catalogue),
        **{
            name: f"<{root} {attributes}>{''.join(unit.format(*row) for row in escaped)}</{root}>"
            for name, (root, attributes, unit) in units.items()
        },
    }
    return path.write_bytes(texts[form].encode())


GRIDS = ["commas.csv", "semicolons.csv", "quoted.csv", "python.tsv", "excel.tsv", "a.xlsx"]
word = st.sampled_from(
    [
        "it",
        "es",
        "no",
        "NA",
        "null",
        "007",
        "1e3",
        "yes,",
        "wait;",
        "a|b",
        "<b>",
        "&",
        "\\n",
        "it's",
        "犬",
        "می\u200cروم",
        '"',
        '"go"',
        "e\u0301",
        "5\u00a0km",
    ]
)
cell = st.builds(str.join, st.sampled_from([" ", " ", " \n"]), st.lists(word, min_size=1, max_size=4))


@pytest.mark.parametrize(
    "form", [*GRIDS, "flat.jsonl", "nested.jsonl", "a.parquet", "a.tmx", "a.xlf", "a.xml", "de.po"]
)
@settings(derandomize=True, database=None, deadline=None, max_examples=20)
@given(st.lists(st.tuples(cell, cell), max_size=6), st.sampled_from([("en", "de"), ("English", "Deutsch"), None]))
def test_any_table_reads_back_as_the_same_pairs(tmp_path_factory, form, rows, header):
    path, rows = tmp_path_factory.mktemp("table") / form, [*rows, ("The end.", "Das Ende.")]
    write_table(path, header, rows)
    entry = Entry(table=form, columns=POSITIONS if header is None and form in GRIDS else None)
    source = open_entry(entry, str(path.parent), "train")
    assert source.languages == ["en", "de"]
    assert list(source.rows()) == [[unicodedata.normalize("NFC", x.replace(" \n", " ")) for x in row] for row in rows]
