import pytest
import torch

from farflung.schema.errors import UsageError
from farflung_services.recipes import corpus
from farflung_services.recipes.corpus import load_corpus

TEXT = "".join(f"line {number:05d} café\n" for number in range(3000))


def contents(path):
    loaded = load_corpus(path)
    return loaded.training.numpy().tobytes(), loaded.held_out.numpy().tobytes()


@pytest.fixture
def clean(tmp_path):
    path = tmp_path / "clean.txt"
    path.write_bytes(TEXT.encode())
    return path


def test_the_default_is_a_bounded_part_of_the_standard_library():
    training, held_out = contents(None)
    assert 1 << 20 < len(training) + len(held_out) <= corpus.LIBRARY_BYTES
    assert b"def " in held_out and b"class " in training


@pytest.mark.parametrize("size", [corpus.MIN_BYTES, 54_321, 1_000_003])
def test_every_byte_is_either_trained_on_or_held_out(size):
    parts = corpus._split(torch.arange(size))
    assert torch.equal(torch.cat([parts.training, parts.held_out]).sort().values, torch.arange(size))
    assert 200 <= len(parts.held_out) <= size // 10


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(clean, encoding, line_end):
    saved = clean.with_name("saved.txt")
    saved.write_bytes(("\ufeff" + TEXT).rstrip().replace("\n", line_end).encode(encoding))
    assert contents(saved) == contents(clean)


@pytest.mark.parametrize("encoding", ["latin-1", "gbk"])
def test_text_in_an_older_encoding_keeps_its_bytes(clean, encoding):
    clean.write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert corpus._read([clean], corpus.MAX_BYTES) == TEXT.encode(encoding)


def test_damaged_text_is_refused_by_name(clean):
    clean.write_bytes(TEXT.encode("utf-16") + b"\n")
    with pytest.raises(UsageError, match=r"clean\.txt is damaged utf-16.*save it as UTF-8"):
        load_corpus(clean)


def test_a_folder_reads_as_its_visible_text_files_in_name_order(clean, tmp_path):
    half = TEXT.index("line 01500")
    files = {"sub/a.md": TEXT[half:], "b.txt": "\ufeff" + TEXT[:half], ".git/x": "hidden", "c.png": "\0binary"}
    files["tokens.bin"] = "a\0bcde"
    for name, text in files.items():
        path = tmp_path / "folder" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
    assert contents(tmp_path / "folder") == contents(clean)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "No such file"), (b"", "no text"), (b" \n" * 5000, "no text"), (b"\0" * 5000, "no text"), (b"a", "2000")],
    ids=["missing", "empty", "blank", "binary", "short"],
)
def test_unusable_data_is_refused_by_name(tmp_path, content, message):
    path = tmp_path / "data.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(UsageError, match=rf"data\.txt.*{message}"):
        load_corpus(path)


def test_too_much_text_is_refused_and_not_cut_short(clean, monkeypatch):
    monkeypatch.setattr(corpus, "MAX_BYTES", 5000)
    with pytest.raises(UsageError, match="too much"):
        load_corpus(clean)
