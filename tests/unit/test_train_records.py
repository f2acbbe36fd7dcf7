"""Records in every format, as people save them, and what is said of bad ones."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from naught import ConfigError, textfile
from naught.train.data import reading, records
from naught.train.data.batches import IGNORED, Sequences
from naught.train.data.tokenizer import Bytes
from naught.train.options import Options

ROWS = [
    {"instruction": "Add 1, 2; then stop", "input": "", "output": "3, naïve 🙂"},
    {"instruction": 'Say "hi"', "input": "a\tb", "output": " hi\nthere\u2028"},
]
SEEN = [
    "User: Add 1, 2; then stop\n\nAssistant:[ 3, naïve 🙂\n\n]",
    'User: Say "hi"\n\na\tb\n\nAssistant:[  hi\nthere\u2028\n\n]',
]


def lines(*values, **settings):
    return "".join(json.dumps(value, **settings) + "\n" for value in values)


def table(names=("instruction", "input", "output"), **dialect):
    csv.writer(file := io.StringIO(), **dialect).writerows([names, *(row.values() for row in ROWS)])
    return file.getvalue()


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO(), row_group_size=1)
    return file.getvalue()


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Returns each sequence of a file as text, with what is learnt in brackets, and then the warnings."""
    monkeypatch.chdir(tmp_path)

    def read(name, content, longest=200, **flags):
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        result = reading.read([name], Options(data=[name], **flags), Bytes(), longest, tmp_path / "tokens")
        sequences, shown = Sequences(tmp_path / "tokens", result.tokens, longest), []
        for batch in (sequences.batch([index]) for index in range(len(sequences))):
            inputs, labels = batch.inputs[0].tolist(), batch.labels[0].tolist()
            given = [*inputs[1:], 0]
            marked = (
                b"[%c]" % label if label != IGNORED else b"%c" % each for each, label in zip(given, labels, strict=True)
            )
            shown.append((bytes(inputs[:1]) + b"".join(marked)).replace(b"][", b"").decode())
        return [*shown, *result.warnings]

    return read


SAVED = {
    "a.jsonl": lines(*ROWS, ensure_ascii=False),
    "escaped.ndjson": lines(*ROWS),
    "array.json": json.dumps(ROWS),
    "notepad.JSON": json.dumps(ROWS, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode("utf-16"),
    "marked.jsonl.gz": gzip.compress(lines(*ROWS).encode("utf-8-sig")),
    "lines.json": "\n \n" + lines(*ROWS).replace("\n", "\r\n\r\n"),
    "pasted.json": f"```json\n// mine\n[{json.dumps(ROWS[0])},\n# more\n{json.dumps(ROWS[1])},]\n```",
    "indented.jsonl": lines(*ROWS, indent=2),
    "keys.jsonl": lines(*({"id": 1, **{f"{key.title()} ": value for key, value in row.items()}} for row in ROWS)),
    "no-extension": lines(*ROWS),
    "a.csv": table(),
    "excel.csv": ("sep=;\r\n" + table(("Instruction", "INPUT ", "Output"), delimiter=";") + ";;\r\n").encode(
        "utf-8-sig"
    ),
    "unicode.tsv": table(delimiter="\t").encode("utf-16"),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "trailing.csv.gz": gzip.compress(table().replace("\r\n", ",\n\n").encode()),
    "a.parquet": parquet([{**row, "input": row["input"] or None, "image": b"\xff"} for row in ROWS]),
    "a.jsonl.zst": pyarrow.compress(lines(*ROWS).encode(), "zstd", asbytes=True),
    "a.csv.xz": lzma.compress(table().encode("utf-16")),
    "joined.JSONL.BZ2": b"".join(bz2.compress(lines(row).encode()) for row in ROWS),
    "unpacked by the browser.jsonl.gz": lines(*ROWS),
    "packed by the server.jsonl": gzip.compress(lines(*ROWS).encode()),
    "a.parquet.xz": lzma.compress(parquet(ROWS)),
    "a.parquet.gz": gzip.compress(parquet(ROWS)),
}


@pytest.mark.parametrize("block", [textfile.READ_CHARACTERS, 7])
@pytest.mark.parametrize("name", SAVED)
def test_records_read_the_same_in_any_format_however_it_was_saved(read, monkeypatch, name, block):
    monkeypatch.setattr(textfile, "READ_CHARACTERS", block)
    assert read(name, SAVED[name]) == SEEN


def test_a_pipe_of_records_is_known_by_its_contents(read):
    out, into = os.pipe()
    os.write(into, lines(*ROWS).encode())
    os.close(into)
    assert read(f"/dev/fd/{out}", None) == SEEN
    os.close(out)


def said(*turns, keys=("role", "content")):
    return [dict(zip(keys, turn.split(":"), strict=True)) for turn in turns]


CALL = {"function": {"name": "f", "arguments": '{"x": 1}'}}


@pytest.mark.parametrize(
    ("record", "seen"),
    [
        ({"text": "ab"}, "a[b\n\n]"),
        ({"prompt": "Q", "completion": " A", "text": " A", "id": 7}, "Q[ A\n\n]"),
        ({"question": "Q", "answer": 42}, "Q[42\n\n]"),
        ({"question": "Q", "answer": 2.5}, "Q[2.5\n\n]"),
        ({"question": "Q", "answer": False}, "Q[false\n\n]"),
        ({"input": "Q", "output": "A"}, "User: Q\n\nAssistant:[ A\n\n]"),
        ({"instruction": "I", "question": "Q", "answer": "A"}, "User: I\n\nQ\n\nAssistant:[ A\n\n]"),
        ({"prompt": "Q", "completion": "A", "label": True}, "Q[A\n\n]"),
        (
            {"messages": [{"role": "user", "content": [{"type": "input_text", "text": "Q"}]}, *said("assistant:A")]},
            "User: Q\n\nAssistant:[ A\n\n]",
        ),
        (
            {"messages": [*said("user:Q"), {"role": "assistant", "function_call": CALL["function"]}]},
            'User: Q\n\nAssistant:[ [{"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}]\n\n]',
        ),
        (
            {
                "messages": [
                    *said("user:Q"),
                    {"from": "function_call", "value": '{"name": "f"}'},
                    *said("observation:O", "gpt:A"),
                ]
            },
            'User: Q\n\nAssistant:[ [{"type": "function", "function": {"name": "f", "arguments": {}}}]\n\n]'
            "Tool: O\n\nAssistant:[ A\n\n]",
        ),
        ({"instruction": "Q", "context": "C", "response": "A"}, "User: Q\n\nC\n\nAssistant:[ A\n\n]"),
        (
            {"system": "S", "history": [["q", "a"]], "instruction": "Q", "output": "A", "answer": None},
            "System: S\n\nUser: q\n\nAssistant:[ a\n\n]User: Q\n\nAssistant:[ A\n\n]",
        ),
        (
            {"conversations": said("gpt:hi", "Human:Q", "gpt:A", keys=("From", "value"))},
            "Assistant: hi\n\nUser: Q\n\nAssistant:[ A\n\n]",
        ),
        (
            {"prompt": said("user:q", "assistant:a", "user:Q"), "completion": said("assistant:A")},
            "User: q\n\nAssistant: a\n\nUser: Q\n\nAssistant:[ A\n\n]",
        ),
        (
            {"messages": [*said("user:q"), {"role": "assistant", "content": "a", "weight": 0}, *said("assistant:A")]},
            "User: q\n\nAssistant: a\n\nAssistant:[ A\n\n]",
        ),
        (
            {
                "messages": json.dumps(
                    [*said("user:Q"), {"role": "assistant", "content": [{"type": "text", "text": "A"}]}]
                )
            },
            "User: Q\n\nAssistant:[ A\n\n]",
        ),
        (
            {"messages": [*said("user:Q"), {"role": "assistant", "content": None, "tool_calls": [CALL]}]},
            'User: Q\n\nAssistant:[ [{"function": {"name": "f", "arguments": {"x": 1}}}]\n\n]',
        ),
    ],
)
def test_each_kind_of_record_learns_its_answers_alone(read, record, seen):
    assert read("a.jsonl", lines(record)) == [seen]


def test_columns_name_other_keys_and_hide_the_usual_ones(read):
    content = "Title\n\nprompt,Ask,reply\nunused,Q,A\n"
    seen, note, unread = read("a.csv", content, columns=["prompt=ask", "completion=Reply"])
    assert seen == "Q[A\n\n]" and "the column names are in line 3" in note
    assert unread == "Not read: the key 'prompt', in 1 record (a.csv, line 4)."


def test_a_number_keeps_its_spelling(read):
    assert read("a.jsonl", '{"prompt": "Q", "completion": 12.50}') == ["Q[12.50\n\n]"]


PAIR, TURN = {"prompt": "Q", "completion": "A"}, said("user:Q", "assistant:A")


@pytest.mark.parametrize(
    ("record", "named"),
    [
        ({**PAIR, "notes": {"by": ["lost"]}}, "Not read: the key 'notes'"),
        ({**PAIR, "response": "lost"}, "Not read: the key 'response'"),
        ({**PAIR, "label": 0}, "Not read: the key 'label'"),
        ({**PAIR, "tools": [{"name": "lost"}]}, "Not read: the key 'tools'"),
        ({"text": "T", "title": "lost"}, "Not read: the key 'title'"),
        ({"messages": said("system:S") + TURN, "system": "lost"}, "Not read: the key 'system'"),
        ({"messages": TURN + said("user:lost")}, "Not read: messages after the last answer"),
        ({"messages": [TURN[0], {**TURN[1], "refusal": "lost"}]}, "Not read: the key 'refusal' of a message"),
        ({"messages": TURN, "chosen": TURN, "rejected": "lost"}, "Not read: the key 'rejected'"),
        (
            {"messages": [TURN[0], {**TURN[1], "reasoning": "lost"}]},
            "The chat template leaves out the reasoning_content of assistant messages, in whole or in part",
        ),
    ],
)
def test_text_that_the_model_does_not_see_is_named_with_its_place(read, record, named):
    *seen, warning = read("a.jsonl", lines(PAIR, record))
    assert "lost" not in "".join(seen) and warning == f"{named}, in 1 record (a.jsonl, line 2)."


def test_parquet_names_its_other_text_and_writes_a_short_float_short(read):
    table = pyarrow.table({"prompt": ["Q"], "completion": pyarrow.array([0.1], "float32"), "hint": ["lost"]})
    pyarrow.parquet.write_table(table, "a.parquet")
    assert read("a.parquet", None) == ["Q[0.1\n\n]", "Not read: the key 'hint', in 1 record (a.parquet, row 1)."]


STRAY = 'prompt\tcompletion\n"a\tb\nc\td\ne"\tf\n'


def test_a_tsv_file_without_quoting_keeps_its_quotes(read):
    assert read("a.tsv", STRAY, data_format="tsv") == ['"a[b\n\n]', "c[d\n\n]", 'e"[f\n\n]']


def test_a_stray_quote_between_commas_gets_a_warning(read):
    assert "a.csv, line 2: quotes join the lines up to 4" in read("a.csv", STRAY.replace("\t", ","))[-1]


def test_a_trailing_tab_makes_no_row_of_a_cells_last_line(read):
    assert read("a.tsv", 'prompt\tcompletion\t\nQ\t"a\nb"\t\n') == ["Q[a\nb\n\n]"]


def test_code_with_tabs_is_one_cell(read):
    assert read("a.tsv", 'prompt\tcompletion\nQ\t"if a:\n\tb"\n') == ["Q[if a:\n\tb\n\n]"]


GOOD = lines({"text": "fine"})
BAD = [
    ("a.jsonl", GOOD + '\n{"text": "cut\n' + GOOD, "a.jsonl, line 3: .*a string is not closed"),
    ("a.jsonl", GOOD + '{"text": "a",}', "line 2: .*a comma follows the last item"),
    ("a.jsonl", GOOD + "{'text': 'a'}", "line 2: .*straight double quotes"),
    ("a.jsonl", GOOD + '{"text": "a', "line 2: the file ends in the middle"),
    ("a.jsonl", GOOD + '{"text": "a", "text": "b"}', "line 2: the key 'text' is there twice"),
    ("a.jsonl", '{"text": "a", "Text": "b"}', "'text' and 'Text' mean the same"),
    ("a.jsonl", '{"text": "a\\ud83d"}', "half of a character"),
    ("a.jsonl", '{"text": "a", "n": ' + "1" * 5000 + "}", "too many digits"),
    ("a.jsonl", GOOD + '"words"', "line 2: the record is 'words', not an object"),
    ("a.jsonl", lines({"query": "Q"}), "it has 'query', but none of .*--columns"),
    ("a.jsonl", lines({"instruction": "Q", "text": "T"}), "there is no 'output'"),
    ("a.jsonl", lines({"prompt": "Q", "completion": None}), "'completion' is null"),
    ("a.jsonl", '{"prompt": "Q", "completion": NaN}', "'completion' is nan, not text"),
    ("a.jsonl", lines({**PAIR, "label": False}), "line 1: 'label' is false.*naught run"),
    ("a.csv", "prompt,completion,label\nQ,A,False\n", "line 2: 'label' is false"),
    ("a.parquet", parquet([{**PAIR, "label": False}]), "row 1: 'label' is false"),
    ("a.jsonl", lines({"prompt": "Q", "chosen": "A", "rejected": "B"}), "line 1: .*preference data.*naught run"),
    ("a.jsonl", lines({"messages": TURN + said("user:R"), "chosen": "B", "rejected": "C"}), "prompt=messages compl"),
    ("a.jsonl", lines({"prompt": "Q", "solution": "A"}), "as data for RL does.*naught run"),
    ("a.tsv", STRAY, "a.tsv, line 2: quotes join the lines up to 4.*--data-format tsv"),
    ("a.jsonl", lines({"messages": said("user:Q")}), "no answer to learn"),
    ("a.jsonl", lines({"messages": said("user:Q", "wizard:A")}), "in message 2, the role 'wizard'"),
    (
        "a.jsonl",
        lines({"messages": said("user:Q", "assistant: ")}),
        "nothing to predict.*message 2, an answer, is empty",
    ),
    ("a.jsonl", lines({"messages": [{"role": "user", "content": [{"type": "image"}]}]}), "only text"),
    ("a.jsonl", lines({"messages": said("user:Q", "assistant:A") * 501}), "1,002 messages, and the limit is 1,000"),
    ("a.jsonl", '{"text": "a", "x": ' + "[" * 100 + "]" * 100 + "}", "deeper than the limit of 100"),
    ("a.json", "[" * 10**6, "deeper than the limit of 100"),
    ("a.json", '[{"text": "a"}, {"text": []}]', r"line 1 \(record 2\): 'text' is \[\], not text"),
    ("a.json", '[\n{"text": "a"},\n{"text":\n "b" "c"}]', r"line 3 \(record 2\): the record is not JSON in line 4"),
    ("a.json", '[\n{"text": "a"},\n', "the array from line 1 is not closed"),
    ("a.json", "[]", "holds no records"),
    ("a.csv", 'text\n"two\nlines"\na,b\n', "a.csv, line 4: the row has 2 cell.*header has 1"),
    ("a.csv", "text,id\nshort\n", "line 2: the row has 1 cell"),
    ("a.csv", 'text\nfine\n"open\nfine\n', "line 3: a quote is never closed"),
    ("a.csv", "q;a\n1;2\n", "no header .* it has 'q', 'a'"),
    ("a.csv", "text,Text\n1,2\n", "2 columns named 'text'"),
    ("a.parquet", parquet([{"text": "a"}, {"text": None}]), "a.parquet, row 2: 'text' is null"),
    ("a.parquet", parquet([{"body": "a"}]), "it has 'body'"),
    ("a.parquet", parquet(ROWS)[:-9], "cannot be read as Parquet"),
    ("a.parquet", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD, ids=[message for *_, message in BAD])
def test_a_bad_record_is_named_by_file_and_line(read, name, content, message):
    with pytest.raises(ConfigError, match=message):
        read(name, content)


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", GOOD + '{"text": "'), ("a.csv", 'text\n"')])
def test_a_record_past_the_limit_is_refused_before_the_rest_is_read(read, monkeypatch, name, start):
    monkeypatch.setattr(records, "MOST_CHARACTERS", 1000)
    filler = "words " if name == "a.jsonl" else "words\n"
    with pytest.raises(ConfigError, match="line 2: the record is longer than the limit of 1,000"):
        read(name, (start + filler * 100_000).encode() + b"\xff")


def test_bad_records_are_left_out_only_on_request_and_then_named(read):
    pair = lines({"prompt": "Q", "completion": "A"})
    *seen, last = read("a.jsonl", pair + '{"text": "a"\n' + pair + "{}\n" * 6, skip_bad_records=True)
    assert seen[:2] == ["Q[A\n\n]"] * 2 and last == "Left out 7 records in all."
    assert [line.split(":")[0] for line in seen[2:]] == [f"Left out a.jsonl, line {n}" for n in (2, 4, 5, 6, 7)]


def test_a_record_with_an_empty_answer_is_left_out_with_a_warning(read):
    assert read("a.csv", "prompt,completion\nq,\nQ,A\n") == [
        "Q[A\n\n]",
        "Left out a.csv, line 2: 'completion' is empty.",
    ]


def test_examples_that_outgrow_the_sequence_are_named(read):
    pairs = [("Q", "A"), ("Q", "A" * 9), ("Q" * 6, "A"), ("Q" * 999, "A")]
    fits, cut, *warnings = read("a.jsonl", lines(*({"prompt": q, "completion": a} for q, a in pairs)), longest=5)
    assert (fits, cut) == ("Q[A\n\n]", "Q[AAAAA]")
    assert "cut short" in warnings[0] and "1 record (a.jsonl, line 2)" in warnings[0]
    assert "left out in 2 records (the first: a.jsonl, line 3)" in warnings[1]


@pytest.mark.parametrize("name", ["a.json", "a.csv", "a.txt"])
def test_a_file_is_never_held_whole(tmp_path, name):
    cells = ["word " * 4000] * 1000
    content = json.dumps([{"text": cell} for cell in cells]) if name == "a.json" else "\n".join(["text", *cells])
    (tmp_path / name).write_text(content)
    advanced = []
    tracemalloc.start()
    tokens = reading.read([str(tmp_path / name)], Options(), Bytes(), 8, None, advanced.append).tokens
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert tokens.count > 20_000_000 > 5 * peak and sum(advanced) == len(content)
