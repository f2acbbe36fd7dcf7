import codecs
import gzip
import lzma
import random

import pytest
import torch

from naught import ConfigError
from naught.train.data import files, reading, text
from naught.train.data.batches import IGNORED, SampleOrder, Sequences, TokenBatch
from naught.train.data.tokenizer import Bytes
from naught.train.options import Options

TEXT = "".join(f"Line {i}: naïve café, 你好 🙂\n" + "\n" * (i % 7 == 0) for i in range(6000))


class Recorder(Bytes):
    def __init__(self):
        self.pieces = []

    def encode(self, pieces):
        self.pieces += pieces
        return super().encode(pieces)


def read(tmp_path, content, encoding=None):
    """Return the pieces that the tokenizer is given."""
    (tmp_path / "data.txt").write_bytes(content)
    reading.read([str(tmp_path / "data.txt")], Options(encoding=encoding), recorder := Recorder(), 8, None)
    return [piece for piece in recorder.pieces if piece != recorder.end]


def sequences_of(tmp_path, contents, length):
    paths = [tmp_path / f"{i}.txt" for i in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_text(content)
    tokens = reading.read(list(map(str, paths)), Options(), Bytes(), length, tmp_path / "tokens").tokens
    return Sequences(tmp_path / "tokens", tokens, length)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (codecs.BOM_UTF8, "utf-8"),
        (b"", "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (b"", "utf-16-le"),
        (b"", "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
    ],
)
def test_a_file_gives_the_same_pieces_however_it_was_saved(tmp_path, mark, encoding, newline):
    clean = read(tmp_path, TEXT.encode())
    assert len(clean) > 5 and "".join(clean) == TEXT
    assert read(tmp_path, mark + TEXT.replace("\n", newline).encode(encoding)) == clean


def test_marks_inside_joined_files_are_dropped(tmp_path):
    assert read(tmp_path, "one\n".encode("utf-8-sig") + "two\n".encode("utf-8-sig")) == ["one\ntwo\n"]


def test_a_named_encoding_is_used_unless_the_file_has_a_mark(tmp_path):
    assert read(tmp_path, "café".encode("cp1252"), "cp1252") == ["café"]
    for marked in "utf-8-sig", "utf-16", "utf-32":
        assert read(tmp_path, "🙂 café".encode(marked), "cp1252") == ["🙂 café"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_a_mark_need_not_start_with_ascii(tmp_path, encoding):
    poem = "一片冰心在玉壶 1\n" * 9
    assert "".join(read(tmp_path, poem.encode(encoding))) == poem


def test_text_without_any_space_is_still_read_in_bounded_pieces(tmp_path):
    pieces = read(tmp_path, b"x" * 200_000)
    assert "".join(pieces) == "x" * 200_000 and max(map(len, pieces)) <= 2 * text.PIECE_CHARACTERS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("ok\r\nna\xefve".encode("cp1252"), r"data.txt, line 2, column 3: the bytes ef are not utf-8.*--encoding"),
        (b"a\n" * 50_000 + "é".encode() * 40_000 + b"\xff", "line 50001, column 40001: the bytes ff"),
        ("one\né".encode()[:-1], "line 2, column 1: the bytes c3"),
        ("ab".encode("utf-16") + b"\x00\xdc", "line 1, column 3: the bytes 00 dc are not utf-16"),
        (b"some text and then\n" * 9 + b"\x00\x00\x01\x02", "line 10, column 1: a zero byte"),
        (b"a log, and what a crash left\n" * 9 + bytes(999) + b"more\n", "a zero byte"),
        (b"names\0from\0find\0with\0print0\0" * 99, "line 1, column 6: a zero byte"),
        (gzip.compress(b"text")[:-3], "data.txt is a damaged compressed file"),
        (lzma.compress(b"text")[:12] + bytes(range(40)), "data.txt is a damaged compressed file"),
        (b"\x28\xb5\x2f\xfd" + bytes(range(40)), "data.txt is a damaged compressed file"),
        (gzip.compress(gzip.compress(b"text")), "data.txt is compressed twice"),
        ("Привет, как дела? ".encode("cp1251") * 99, "line 1, column 1: the bytes cf .* are not utf-8.*--encoding"),
        (
            codecs.BOM_UTF16_BE + "a\n".encode("utf-16-be") * 50_000 + b"\xdc\x00",
            "line 50001, column 1: the bytes dc 00",
        ),
        (b"", "data.txt is empty"),
        (codecs.BOM_UTF8 + b" \r\n", "data.txt is empty"),
    ],
    ids=[
        "cp1252",
        "far in",
        "cut short",
        "surrogate",
        "binary",
        "run of zeros",
        "zeros between",
        "gzip",
        "xz",
        "zstd",
        "twice",
        "cp1251",
        "far in utf-16",
        "empty",
        "blank",
    ],
)
def test_a_bad_file_is_named_with_the_place_and_the_cause(tmp_path, content, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize("length", [1, 5, 13, 100])
def test_every_token_but_the_first_is_predicted_once_from_the_one_before(tmp_path, length):
    sequences = sequences_of(tmp_path, ["abcdefghijklm", "nopqrstuvwxyz"], length)
    batch = sequences.batch(range(len(sequences)))
    counted = batch.labels != IGNORED
    assert bytes(batch.labels[counted].tolist()) == b"bcdefghijklmnopqrstuvwxyz"
    assert bytes(batch.inputs[counted].tolist()) == b"abcdefghijklmnopqrstuvwxy"
    assert batch.tokens == 25 and counted.any(1).all() and batch.inputs.min() >= 0


def test_each_epoch_is_a_new_shuffle_of_all_that_is_not_held_out():
    order = SampleOrder(50, held_out=7, seed=3)
    first, second = order.take(0, 43), order.take(43, 43)
    assert len(set(order.held_out)) == 7
    assert sorted(first + order.held_out) == sorted(second + order.held_out) == list(range(50))
    assert first != second and first != SampleOrder(50, held_out=7, seed=4).take(0, 43)


def test_the_order_can_be_entered_anywhere():
    whole = SampleOrder(10, held_out=1, seed=0).take(0, 60)
    for position in (55, 3, 17, 9):
        assert SampleOrder(10, held_out=1, seed=0).take(position, 5) == whole[position : position + 5]


def test_any_split_runs_each_row_once_within_the_micro_batch():
    choose = random.Random(0)
    for _ in range(300):
        rows, ranks, micro_batch = choose.randint(1, 40), choose.randint(1, 9), choose.choice([None, 1, 2, 3, 7])
        batch = TokenBatch(torch.arange(rows)[:, None], torch.arange(rows)[:, None] + 1)
        shares = [batch.split(rank, ranks, micro_batch) for rank in range(ranks)]
        parts = [part for share in shares for part in share]
        assert sorted(row for part in parts for row in part.inputs[:, 0].tolist()) == list(range(rows))
        assert all(1 <= len(part) <= (micro_batch or rows) and part.labels.equal(part.inputs + 1) for part in parts)
        sizes = [sum(map(len, share)) for share in shares]
        assert max(sizes) - min(sizes) <= 1


def test_a_micro_batch_holds_rows_of_like_length_and_no_more_padding_than_they_need():
    lengths = torch.tensor([2, 9, 3, 8])
    labels = torch.where(torch.arange(9) < lengths[:, None], 1, IGNORED)
    assert [part.inputs.shape for part in TokenBatch(labels.clamp(0), labels).split(0, 1, 2)] == [(2, 9), (2, 3)]


def test_folders_and_patterns_give_their_data_files_in_order_and_name_the_others(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = ["d/a.TXT", "d/b.jsonl.gz", "d/sub[1]/c.csv"]
    unseen = ["d/.git/x.txt", "d/._a.txt", "d/old/run.json", "d/old/metrics.jsonl", "d/out/x.json"]
    for name in [*reversed(data), *unseen, "d/README.md", "d/logo.png", "d/blank.txt"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("" if "blank" in name else "x")
    (tmp_path / "d/sub[1]/up").symlink_to(tmp_path / "d")
    assert files.find(["d"], "d/out") == (data, ["d/README.md", "d/blank.txt", "d/logo.png"])
    (tmp_path / "d/sub[1]/up").unlink()
    assert files.find(["d/**/*.csv", "d/*.png", "d/sub[1]/c.csv"]).files == [data[2], "d/logo.png", data[2]]
    with pytest.raises(ConfigError, match="matches no file"):
        files.find(["d/*.parquet"])
