import pytest

from specjax.cli import prompt_file

RECORDS = """{"prompt": "café\u2028au lait"}

{"turns": ["first", "second"], "category": "qa"}
{"messages": [{"role": "user", "content": "hi"}]}
"""


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, data):
        (tmp_path / name).write_bytes(data)
        return prompt_file.read_prompts(tmp_path / name)

    return write_and_read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_json_lines_however_they_were_saved(read, encoding, newline):
    prompts = read("p.JSONL", RECORDS.replace("\n", newline).encode(encoding))
    assert prompts == ["café\u2028au lait", "first", [{"role": "user", "content": "hi"}]]


def test_text_from_an_old_windows_editor(read):
    with pytest.warns(UserWarning, match="Windows-1252"):
        assert read("p.txt", "café €5\r\n\r\n  two\r\n".encode("cp1252")) == ["café €5", "  two"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("p.jsonl", b'{"prompt": "a"}\n\n{"prompt": \n', "line 3: invalid JSON"),
        ("p.jsonl", b'{"question": "a"}', 'line 1: a record needs a "prompt"'),
        ("p.jsonl", b'{"prompt": "a", "messages": []}', "line 1: a record has both"),
        ("p.txt", b" \n", "holds no prompts"),
        ("p.txt", b"\x00\x01", "not text"),
        ("p.txt", "café\n".encode() + b"\xe9", "line 2 is not UTF-8"),
        ("p.txt", "Привет".encode("cp1251"), "line 1 is not UTF-8"),
        ("p.xlsx", b"", r"must be \.jsonl or \.txt"),
        ("p.txt", b"x" * 101, "larger than"),
    ],
)
def test_a_bad_file_is_explained(read, monkeypatch, name, data, message):
    monkeypatch.setattr(prompt_file, "MAX_BYTES", 100)
    with pytest.raises(ValueError, match=message):
        read(name, data)
