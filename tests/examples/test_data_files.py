import bz2
import csv
import gzip
import io
import json
import lzma

import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_files import DataError, read_columns, read_labelled, read_texts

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
    "no-break spaces": lambda text: text.replace("not yet", "not\xa0yet").encode(),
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
        ("fenced.csv", f"\n```csv\n{CSV}```\n"),
        ("fenced-one-column.csv", '```\ntext\n"Well, no; not yet"\n"A ""café"""\nNA\n```'),
        ("fenced.jsonl", f"~~~json\n{JSONL}~~~\n"),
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
        ("a.csv", "", "is empty"),
        ("a.csv", "text\n", "no rows"),
        ("a.csv", "Your file:\n```\ntext\na\n```\nEnjoy!\n", "line 5 is a Markdown fence"),
        ("a.csv", "```\nid,text\n1,a\n2\n```\n", "line 4 has fewer cells"),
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


def test_curly_quotes_stay_in_texts_but_make_no_new_class(tmp_path):
    file = write(tmp_path, "a.csv", "text,label\ncan\u2019t,can\u2019t pay\n")
    assert read_labelled(file) == [("can\u2019t", "can't pay")]


def test_a_fence_inside_a_cell_is_text(tmp_path):
    code = "```\nx = 1\n```"
    assert read_texts(write(tmp_path, "a.csv", f'text\n"{code}"\n')) == [code]


@pytest.mark.parametrize("how", SAVED_AS)
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,label\n"a, b",1\nc,top up\nd,007\ne,1.5\n'),
        ("b.csv", "Label;text\n1.00E+00;a, b\n top  up ;c\n007;d\n1.5;e\n"),
        ("c.tsv", "text\tlabel\na, b\t\uff11\nc\ttop\xa0up\nd\t007\ne\t1.5\n"),
        (
            "a.jsonl",
            '{"text": "a, b", "label": 1.0}\n{"label": "top up", "text": "c"}\n'
            '{"text": "d", "label": "007"}\n{"text": "e", "label": 1.5}\n',
        ),
    ],
    ids=["commas", "semicolons", "tabs", "json"],
)
def test_a_label_is_the_same_however_it_is_written(name, content, how, tmp_path):
    pairs = read_labelled(write(tmp_path, name, SAVED_AS[how](content)))
    assert pairs == [("a, b", "1"), ("c", "top up"), ("d", "007"), ("e", "1.5")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "a\n", "must be a .csv"),
        ("a.csv", "text,category\na,b\n", "'label'.*'text,category'"),
        ("a.csv", "text,label\na,1\n\nb,\n", "line 4 has no 'label'"),
        ("a.csv", "id,text,label\n1,a,1\nTotal,,1\n", "line 3 has no 'text'"),
        ("a.csv", "text,label\na,spam\nb,Spam\n", r"'spam' \(line 2\) and 'Spam' \(line 3\)"),
        ("a.jsonl", '{"text": "a", "label": NaN}\n', "line 1 has no 'label'"),
        ("a.jsonl", '{"text": "a", "label": [1, 2]}\n', "line 1 has a list"),
    ],
    ids=lambda value: value if "\n" not in value else "",
)
def test_doubtful_labels_are_refused(name, content, message, tmp_path):
    with pytest.raises(DataError, match=message):
        read_labelled(write(tmp_path, name, content))


@given(
    pairs=st.lists(
        st.tuples(
            st.text('ab ,;|\t"\n`é', min_size=1).map(str.strip).filter(bool),
            st.sampled_from(["yes", "no, thanks", "a;b"]),
        ),
        min_size=1,
    ),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_written_table_is_read_back(pairs, delimiter, quoting, encoding, tmp_path):
    table = io.StringIO()
    csv.writer(table, delimiter=delimiter, quoting=quoting).writerows([("Text", "LABEL"), *pairs])
    assert read_labelled(write(tmp_path, "a.csv", table.getvalue().encode(encoding))) == pairs
