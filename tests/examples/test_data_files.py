import bz2
import gzip
import json
import lzma

import pytest

from data_files import DataError, read_columns, read_texts

TEXTS = ["Well, no; not yet", 'A "café"', "NA"]
CSV = 'id,text\n1,"Well, no; not yet"\n2,"A ""café"""\n3,NA\n'
SEMICOLONS = 'id;text\n1;"Well, no; not yet"\n2;"A ""café"""\n3;NA\n'
JSONL = "".join(json.dumps({"id": 1, "text": text}) + "\n" for text in TEXTS)
TIDY = {"a.txt": "\n".join(TEXTS) + "\n", "a.csv": CSV, "a.jsonl": JSONL}

SAVED_AS = {
    "as is": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank rows": lambda text: ("\n" + text.replace("\n", "\n\n  \n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "upper-case header": lambda text: text.replace("text", "TEXT").encode(),
    "decomposed accents": lambda text: text.replace("é", "e\u0301").encode(),
}


def write(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


@pytest.mark.parametrize("name", TIDY)
@pytest.mark.parametrize("how", SAVED_AS)
def test_the_way_of_saving_makes_no_difference(name, how, tmp_path):
    assert read_texts(write(tmp_path, name, SAVED_AS[how](TIDY[name]))) == TEXTS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("semicolons.csv", SEMICOLONS),
        ("excel-hint.csv", "sep=;\n" + SEMICOLONS),
        ("title.csv", "Export of May,\n,\n" + CSV + ",\n"),
        ("padded.csv", CSV.replace("id,text", "id, Text ").replace(',"', ', "')),
        ("header-repeated.csv", CSV + "id,text\n"),
        ("one-column.csv", 'text\n"Well, no; not yet"\n"A ""café"""\nNA\n'),
        ("tabs.tsv", 'text\tid\nWell, no; not yet\t1\nA "café"\t2\nNA\t3\n'),
        ("array.json", json.dumps([{"text": text} for text in [*TEXTS, None]], indent=2)),
        ("UPPER.CSV", CSV),
        ("a[1].csv.gz", gzip.compress(CSV.encode(), mtime=0)),
        ("a.jsonl.bz2", bz2.compress(JSONL.encode())),
        ("a.txt.xz", lzma.compress(TIDY["a.txt"].encode())),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_other_layouts(name, content, tmp_path):
    assert read_texts(write(tmp_path, name, content)) == TEXTS


def test_several_columns_and_long_cells(tmp_path):
    long = "word\n" * 50_000 + "end"
    file = write(tmp_path, "a.csv", f'Label;Text\n007;"{long}"\n')
    assert read_columns(file, ["text", "label"]) == [(long, "007")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "\n \n", "is empty"),
        ("a.txt", "one\ncafé\n".encode("cp1252"), "line 2 is not UTF-8"),
        ("a.xlsx", b"PK\3\4\0\0", "not a text file"),
        ("a.txt.xz", lzma.compress(b"text")[:-9], "cannot be read"),
        ("a.csv", "id,body\n1,x\n", "column 'text'.*'id,body'"),
        ("a.csv", "text\n", "no rows"),
        ("a.csv", "text,Text\na,b\n", "2 fields named 'text'"),
        ("a.csv", "id,text\n1,a\n2,b, c\n", "line 3 has more cells"),
        ("a.csv", "id,text\n1,a\n2\n", "line 3 has fewer cells"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "quotes of the row on line 2"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": b}\n', "line 3 is not JSON"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n', "line 2 has no fields named 'text'.*body"),
        ("a.jsonl", '{"text": ["a"]}\n', "line 1 has a list"),
        ("a.jsonl", '"a"\n', "line 1 must hold objects"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_errors_name_the_cause(name, content, message, tmp_path):
    with pytest.raises(DataError, match=message):
        read_texts(write(tmp_path, name, content))
