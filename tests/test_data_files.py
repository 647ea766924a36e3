import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile
import zipfile

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from labels import read_classes
from lightning_sp24.data_files import DataError, read_labelled, read_texts

TEXTS = ["Well, no; not yet", 'A "café"', "NA"]
CSV = 'id,text\n1,"Well, no; not yet"\n2,"A ""café"""\n3,NA\n'
SEMICOLONS = 'id;text\n1;"Well, no; not yet"\n2;"A ""café"""\n3;NA\n'
JSONL = "".join(json.dumps({"id": 1, "text": text}) + "\n" for text in TEXTS)
TIDY = {"a.txt": "\n".join(TEXTS) + "\n", "a.csv": CSV, "a.jsonl": JSONL}

SAVED_AS = {
    "as is": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank rows": lambda text: ("\n" + text.replace("\n", "\n\n  \n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "upper-case header": lambda text: text.replace("text", "TEXT").encode(),
    "no-break spaces": lambda text: text.replace("not yet", "not\xa0yet").encode(),
    "decomposed accents": lambda text: text.replace("é", "e\u0301").encode(),
}


def classes(file):
    return read_classes(file, "text", "label")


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
        ("array.json", json.dumps([{"text": text} for text in [*TEXTS, ""]], indent=2)),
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
    assert read_labelled(file, "text", "label") == [(long, "007")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "\n \n", "is empty"),
        ("a.txt", "one\ncafé\n".encode("cp1252"), "is not UTF-8"),
        ("a.csv", CSV.encode("utf-16"), "is not UTF-8"),
        ("a.txt", "one".encode("utf-16-le"), "is not UTF-8"),
        ("a.xlsx", b"PK\3\4\0\0", "is not UTF-8"),
        ("a.txt.xz", lzma.compress(b"text")[:-9], "cannot be read"),
        ("a.csv", "id,body\n1,x\n", "no header.*'text'.*'id,body'"),
        ("a.csv", "", "is empty"),
        ("a.csv", "text\n", "no rows"),
        ("a.csv", "Your file:\n```\ntext\na\n```\nEnjoy!\n", "Make the header its first line"),
        ("a.csv", "text,Text\na,b\n", "line 2 needs one 'text'"),
        ("a.csv", "```\ntext,id\na,1\n```\n", "line 4 .*has 1 cells"),
        ("a.csv", "Text\nid;text\n1;a\n", "lines 1 and 2 could both be the header"),
        ("a.csv", "Text,,\nid,text,label\n1,a,b\n", "lines 1 and 2 could both"),
        ("a.csv", "Export of id, text\n\nid,text\n1,a\n", "lines 1 and 3 could both"),
        ("a.csv", "id,kind,body\n1,text,a\n2,image,b\n", "no header.*'id,kind,body'"),
        ("a.tsv", 'id\ttext\n1\t"a\n2\tb"\n', "line 2 .*joins several rows"),
        ("a.csv", "id,text\n1,a\n2,b, c\n", "line 3 .*has 3 cells, and the header has 2"),
        ("a.csv", "id,text\n1,a\n2\n", "line 3 .*has 1 cells"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2 .*Put quotes"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": b}\n', "a JSON object on each line.*line 3"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n', "line 2 needs one"),
        ("a.jsonl", '{"text": ["a"]}\n', "line 1 needs one"),
        ("a.jsonl", '"a"\n', "a JSON object on each line.*line 1"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_errors_name_the_cause(name, content, message, tmp_path):
    with pytest.raises(DataError, match=message):
        read_texts(write(tmp_path, name, content))


def test_curly_quotes_stay_in_texts_but_make_no_new_class(tmp_path):
    file = write(tmp_path, "a.csv", "text,label\ncan\u2019t,can\u2019t pay\n")
    assert classes(file) == [("can\u2019t", "can't pay")]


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
    pairs = classes(write(tmp_path, name, SAVED_AS[how](content)))
    assert pairs == [("a, b", "1"), ("c", "top up"), ("d", "007"), ("e", "1.5")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "a\n", "must be a .csv"),
        ("a.csv", "text,category\na,b\n", "'label'.*'text,category'"),
        ("a.csv", "text,label\na,1\n\nb,\n", "'b' has no 'label'"),
        ("a.csv", "id,text,label\n1,a,1\nTotal,,1\n", "'1' has no 'text'"),
        ("a.csv", "text,label\na,spam\nb,Spam\n", "'spam' and 'Spam'"),
        ("a.jsonl", '{"text": "a", "label": NaN}\n', "line 1 needs one"),
        ("a.json", '[{"text": "a", "label": 1}, {"text": "b"}]', "object 2 needs"),
        ("a.csv", 'Title\ntext,label\n"a\nb",1\nc\n', "line 5 is no row"),
        ("a.jsonl", '{"text": "a", "label": [1, 2]}\n', "line 1 needs one"),
    ],
    ids=lambda value: value if "\n" not in value else "",
)
def test_doubtful_labels_are_refused(name, content, message, tmp_path):
    with pytest.raises(DataError, match=message):
        classes(write(tmp_path, name, content))


@pytest.mark.parametrize(("name", "separator"), [("a.tsv", "\t"), ("a.csv", ","), ("a.csv", ";")])
@pytest.mark.parametrize("order", [1, -1], ids=["label last", "label first"])
@pytest.mark.parametrize(
    "texts",
    [
        ['"It broke', 'Fits a 13"', "Fine"],
        ['"It broke', "Fine", 'Fits a 13"'],
        ['"It broke', 'A "good" buy', "Fine"],
        ['"It broke', "Fine", "Fine"],
        ['"Great" they said', "Fine", "Fine"],
    ],
)
def test_a_stray_quote_never_joins_rows(name, separator, order, texts, tmp_path):
    rows = [
        ("text", "label"),
        ('"Two\nlines"', "1"),
        ("Poor", "0"),
        *zip(texts, "010", strict=True),
    ]
    content = "".join(separator.join(row[::order]) + "\n" for row in rows)
    with pytest.raises(DataError, match=r"line 5 is no row|join several rows into .*It broke"):
        classes(write(tmp_path, name, content))


def test_a_quoted_text_of_several_lines_is_one_row(tmp_path):
    letter = "Hi, Ann\nno, thanks\nBest, Bo"
    file = write(tmp_path, "a.csv", f'text,label\n"{letter}",yes\nb,no\n')
    assert classes(file) == [(letter, "yes"), ("b", "no")]


def test_archives_are_refused(tmp_path):
    part = write(tmp_path, "a.csv", CSV)
    with zipfile.ZipFile(tmp_path / "a.csv.zip", "w") as archive:
        archive.write(part)
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.add(part)
    for name in ("a.csv.zip", "a.tar.gz"):
        with pytest.raises(DataError, match="unpack a zip or tar"):
            read_texts(tmp_path / name)


@pytest.mark.parametrize("column", ["body", "text"])
def test_a_column_of_plain_text_is_refused(column, tmp_path):
    with pytest.raises(DataError, match=r"must be a \.csv"):
        read_texts(write(tmp_path, "a.txt", f"id\t{column}\n1\thello\n"), column)


@pytest.mark.parametrize("column", ["label", "date", "created_at"])
def test_json_values_stay_as_they_are_written(column, tmp_path):
    values = ["0.3", "1", "2.50", "1700000000", "12345678901234567890123"]
    lines = [f'{{"text": "a", "{column}": {value}}}\n' for value in values]
    rows = read_labelled(write(tmp_path, "a.jsonl", "".join(lines)), "text", column)
    assert [label for _, label in rows] == values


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
)
def test_any_written_table_is_read_back(pairs, delimiter, quoting, tmp_path):
    # A cell whose lines all hold tabs cannot be told from rows that stray quotes have joined.
    assume(delimiter != "\t" or not any("\t" in text and "\n" in text for text, _ in pairs))
    table = io.StringIO()
    csv.writer(table, delimiter=delimiter, quoting=quoting).writerows([("Text", "LABEL"), *pairs])
    assert classes(write(tmp_path, "a.csv", table.getvalue())) == pairs
