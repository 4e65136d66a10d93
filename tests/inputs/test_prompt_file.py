import csv
import io
import json
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specjax.inputs.files import read_numbered, read_prompts

CHAT = [{"role": "user", "content": "hi"}]
FILES = {
    "jsonl": (
        '{"prompt": "café €5"}\n\n{"turns": ["a", "b"], "category": "qa"}\n'
        '{"messages": [{"role": "user", "content": "hi"}]}\n"bare"',
        [(1, "café €5"), (3, "a"), (4, CHAT), (5, "bare")],
    ),
    "json": (
        '[\n  "café €5",\n  {\n    "prompt": "a\\nb"\n  }, "c",\n\n  {"turns": ["d"]}\n]\n',
        [(2, "café €5"), (3, "a\nb"), (5, "c"), (7, "d")],
    ),
    "txt": ('café €5\n \n  "a", b; c \n', [(1, "café €5"), (3, '  "a", b; c ')]),
    "csv": (
        'id,prompt\n1,café €5\n,\n\n2,"a, ""b"";\n\nc"\n3,  d\n',
        [(2, "café €5"), (5, 'a, "b";\n\nc'), (8, "  d")],
    ),
    "tsv": ('prompt\tid\ncafé €5\t1\na, "b"; c\t2\n', [(2, "café €5"), (3, 'a, "b"; c')]),
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")

    def write_and_read(name, data, reader=read_prompts):
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return reader(folder / name)

    return write_and_read


@pytest.mark.parametrize("suffix", FILES)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_each_format_however_it_was_saved(read, suffix, newline):
    text, expected = FILES[suffix]
    name, text = f"p.{suffix.upper()} ", text.replace("\n", newline)
    for encoding in ("utf-8", "utf-16-le", "utf-16-be"):
        assert read(name, f"\ufeff{text}".encode(encoding), read_numbered) == expected
    assert read(name, text, read_numbered) == expected
    with pytest.warns(UserWarning, match="Windows-1252"):
        assert read(name, text.encode("cp1252"), read_numbered) == expected


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("p.json", '{"prompt": "a"}\n{"prompt": "b"}\n', ["a", "b"]),
        ("p.jsonl", '["a", {"prompt": "b"}]', ["a", "b"]),
        ("p.ndjson", '{\n "prompt": "a"\n}\n{\n "prompt": "b"\n}', ["a", "b"]),
        ("p.jsonl", '\ufeff"a"\n\ufeff"b"\n', ["a", "b"]),
        ("p.jsonl", '{"prompt": "a\u2028b\\ud83d\\ude00"}', ["a\u2028b\U0001f600"]),
        ("p.jsonl", '{" Prompt ": "a", "messages": null, "x": 1, "X": "\\ud83d"}', ["a"]),
        ("p.jsonl", '{"MESSAGES": [{"Role": "User ", " content": "hi"}]}', [CHAT]),
        ("p.txt", "a\u2028b\x0cc\x85d", ["a\u2028b\x0cc\x85d"]),
        ("p.txt", '["b", "a"] sorted is\nprompt', ['["b", "a"] sorted is', "prompt"]),
        ("p.txt", '{"a": 1} as YAML', ['{"a": 1} as YAML']),
        ("p.txt", "Use these words: cue, prompt, hint", ["Use these words: cue, prompt, hint"]),
        ("p.csv", 'ID; PROMPT \n1;a, b\n;\n2;"c; d"\n3; e', ["a, b", "c; d", " e"]),
        ("p.csv", 'id, "prompt"\n1, a\n2, "b, c"', ["a", "b, c"]),
        ("p.csv", '"id" ,"prompt" \n1,a', ["a"]),
        ("p.csv", "cost, net;prompt;user's\n1,5;a, b;c", ["a, b"]),
        ("p.csv", "a;b|c,prompt\n1,d", ["d"]),
        ("p.txt", "Où?", ["Où?"]),
        ("p.csv", "id\tprompt\n1\ta, b", ["a, b"]),
        ("p.tsv", "id,prompt\n1,a\tb", ["a\tb"]),
        ("p.csv", "sep=;\nprompt;a,prompt\nb, c;d", ["b, c"]),
        ("p.csv", ",prompt,\n0,a,\n1,b,", ["a", "b"]),
        ("p.csv", 'prompt,"two\nlines"\na,b', ["a"]),
        ("p.csv", 'prompt\na, b\n""\nc; d\n,,\n"e,\nf"\ng\th,', ["a, b", "c; d", "e,\nf", "g\th,"]),
    ],
)
def test_files_as_people_write_them(read, name, text, prompts):
    assert read(name, text) == prompts


@pytest.mark.parametrize("title", ["Prompts", "Our prompts, March", '"Best" ones;;', "# v2"])
@pytest.mark.parametrize("table", ["id,prompt\n1,a", "prompt;id\na;1", "prompt\na"])
def test_a_title_is_skipped_with_a_warning(read, title, table):
    with pytest.warns(UserWarning, match="header, line 3"):
        assert read("p.csv", f"{title}\n\n{table}", read_numbered) == [(4, "a")]


BAD = [
    ("p.jsonl", '"a"\n\n{"prompt": }\n', "line 3: invalid JSON at column 12"),
    ("p.jsonl", '"a"\n{"prompt": "b"\n"c"', "line 2: invalid JSON at line 3, column 1"),
    ("p.jsonl", '"a"\n"b" "c"', "line 2: invalid JSON: text follows the record"),
    ("p.jsonl", '["a", "b"]\n["c", "d"]', "line 2: text follows the array"),
    ("p.jsonl", '{"query": "a"}', 'line 1: a record needs a "prompt"'),
    ("p.jsonl", '{"prompt": "a", "messages": []}', 'has both "prompt" and "messages"'),
    ("p.jsonl", '{"turns": ["a"], "prompt": "b"}', 'has both "prompt" and "turns"'),
    ("p.jsonl", '{"prompt": "a", "prompt": "b"}', 'line 1: the key "prompt" appears twice'),
    ("p.jsonl", '{"prompt": "a", "Prompt ": "b"}', 'line 1: the key "prompt" appears twice'),
    ("p.jsonl", '{"messages": ["hi"]}', 'line 1: "messages" must list objects'),
    ("p.jsonl", '{"messages": [{"role": "user", "content": ""}]}', "line 1: the prompt is empty"),
    ("p.jsonl", '"a"\n{"prompt": " "}', "line 2: the prompt is empty"),
    (
        "p.jsonl",
        '{"messages": [{"role": "user", "content": "\\ud83d"}]}',
        "line 1: \\ud83d is half",
    ),
    ("p.json", '[\n"a",\n7]', "line 3: a record needs"),
    ("p.json", '[\n"a"\n"b"]', 'line 2: invalid JSON: expecting "," or "]"'),
    ("p.json", '[\n"a",\n"b"\n', 'line 3: invalid JSON: expecting "," or "]"'),
    ("p.json", '[\n"a",\n]', "line 2: invalid JSON: a comma follows the last element"),
    ("p.json", "[\n" + "[" * 200_000, "line 2: the record is nested too deeply"),
    ("p.json", "[ ]", "holds no prompts"),
    ("p.csv", "id,question\n1,a", "line 1: no column is named \"prompt\" in 'id,question'"),
    ("p.csv", "text,kind\na,prompt\nb,other", "line 1: this row is too wide for a title"),
    ("p.csv", "prompt, Prompt\na,b", 'line 1: 2 columns are named "prompt"'),
    ("p.csv", "Prompt\nid,prompt\n1,a", "line 2: a second header"),
    ("p.csv", "Prompt, v2\nid,prompt\n1,a", "line 2: a second header"),
    ("p.csv", "id,prompt\n1,a\nid,prompt\n2,b", "line 3: a second header"),
    ("p.csv", 'prompt\na\n"b\nc\n', "line 3: a quote is not closed"),
    ("p.csv", 'id,prompt\n1,"a\n2,"b"\n', "line 2: a quote is not closed"),
    ("p.csv", 'prompt\n"a", b', "line 2: a quote is not closed, or text follows"),
    ("p.csv", 'id,prompt\n1,"a\nb"\n2,c, d', "line 4: the row has more cells than the header's 2"),
    ("p.csv", "prompt,\na, b", "line 2: the row has more cells than the header's 1"),
    ("p.csv", "sep=;\nprompt\na; b", "line 3: the row has more cells"),
    ("p.csv", "id,prompt,kind\n1,a\nb,qa", "line 2: the row has only 2 of the header's 3 cells"),
    ("p.csv", "id,prompt\n1,a\n2, ", "line 3: the prompt is empty"),
    ("p.csv", "\n```csv\nprompt\na\n```\n", "line 2: the file is wrapped in a Markdown code fence"),
    ("p.csv", "id,prompt\n", "holds no prompts"),
    ("p.csv", "", "holds no prompts"),
    ("p.txt", '\n{"prompt": "a"}\n{"prom', "line 2: this is JSON"),
    ("p.txt", '[\n"a"\n]', "line 1: this is JSON"),
    ("p.txt", "Question ID\tPrompt\n1\ta".encode("utf-16"), "line 1: this is a header"),
    ("p.txt", " \n", "holds no prompts"),
    ("p.txt", "a\nb\0", "line 2: a NUL character"),
    ("p.txt", "a".encode("utf-16-le"), "line 1: a NUL character"),
    ("p.txt", "café\r".encode() + b"\xe9", "line 2: not UTF-8"),
    ("p.txt", "Привет".encode("cp1251"), "line 1: not UTF-8"),
    ("p.txt", "\u010a\n".encode("utf-16") + b"a", "line 2: not UTF-16"),
    ("p.xlsx", "", "must end in one of .jsonl, .ndjson, .json, .csv, .tsv, .txt"),
]


@pytest.mark.parametrize(("name", "data", "message"), BAD, ids=[f"{n} {m}" for n, _, m in BAD])
def test_a_bad_file_is_explained(read, name, data, message):
    with pytest.raises(ValueError, match=name) as caught:
        read(name, data)
    assert message in str(caught.value) and "\n" not in str(caught.value)


def test_a_folder_or_a_missing_file(tmp_path):
    with pytest.raises(ValueError, match="is a folder"):
        read_prompts(tmp_path)
    with pytest.raises(ValueError, match=r"p\.csv cannot be read: No such file"):
        read_prompts(tmp_path / "p.csv")


def test_a_file_past_the_limit_is_not_opened(read, monkeypatch):
    monkeypatch.setattr("specjax.inputs.files.text.MAX_BYTES", 2**20)
    assert read("p.txt", "x" * 2**20) == ["x" * 2**20]

    def without_opening(path):
        with monkeypatch.context() as patch:
            patch.setattr(Path, "open", None)
            return read_prompts(path)

    with pytest.raises(ValueError, match="is larger than 1 MiB"):
        read("p.txt", "x" * (2**20 + 1), without_opening)


def test_a_very_long_cell(read):
    limit, prompt = csv.field_size_limit(), "a, b\n" * 100_000
    assert read("p.csv", f'id,prompt\n1,"{prompt}"') == [prompt]
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize("suffix", FILES)
def test_a_small_file_takes_little_memory(read, suffix):
    tracemalloc.start()
    try:
        read(f"p.{suffix}", FILES[suffix][0])
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)
AWKWARD = st.sampled_from(list('""\',,;|\t\n\n \\[]{}é€\u2028\x85\x0c\U0001f600'))
PIECES = st.lists(AWKWARD | st.integers(14, 0xD7FF).map(chr), max_size=6).map("".join)
PROMPTS = st.lists(st.tuples(PIECES, PIECES).map("x".join), min_size=1, max_size=5)
BLANKS = st.integers(0, 2)


@st.composite
def saved(draw, text):
    text = text.replace("\n", draw(st.sampled_from(["\n", "\r\n", "\r"])))
    return text.encode(draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])))


@st.composite
def spelled(draw, name):
    case = draw(st.sampled_from([str.lower, str.title, str.upper]))
    return case(name) + " " * draw(BLANKS)


@st.composite
def laid_out(draw, head, entries, tail=""):
    """A file's bytes, with blank lines at random, and the line on which each entry starts."""
    text, numbers = head, []
    for entry in entries:
        text += "\n" * draw(BLANKS)
        numbers.append(text.count("\n") + 1)
        text += entry
    return draw(saved(text + tail)), numbers


@seeded
@given(PROMPTS, st.data())
def test_any_lines_of_text_come_back(read, prompts, data):
    prompts = [prompt.replace("\n", " ") + "." for prompt in prompts]
    raw, numbers = data.draw(laid_out("", [prompt + "\n" for prompt in prompts]))
    assert read("p.txt", raw, read_numbered) == list(zip(numbers, prompts, strict=True))


@seeded
@given(PROMPTS, st.booleans(), st.booleans(), st.sampled_from([None, 2]), st.data())
def test_any_records_come_back(read, texts, as_array, escaped, indent, data):
    entries, prompts = [], []
    for text in texts:
        chat = [{"role": "user", "content": text}]
        values = {"prompt": text, "turns": [text, "next"], "messages": chat}
        key = data.draw(st.sampled_from([None, *values]))
        record = {"id": 1, data.draw(spelled(key)): values[key]} if key else text
        entries.append(json.dumps(record, ensure_ascii=escaped, indent=indent))
        prompts.append(chat if key == "messages" else text)
    if as_array:
        raw, numbers = data.draw(laid_out("[", [e + "," for e in entries[:-1]] + entries[-1:], "]"))
    else:
        raw, numbers = data.draw(laid_out("", [entry + "\n" for entry in entries]))
    name = data.draw(st.sampled_from(["p.json", "p.jsonl"]))
    assert read(name, raw, read_numbered) == list(zip(numbers, prompts, strict=True))


@seeded
@given(PROMPTS, st.sampled_from(",;\t"), st.booleans(), BLANKS, BLANKS, st.data())
def test_any_table_comes_back(read, prompts, delimiter, quote_all, before, after, data):
    def row(prompt, other):
        quoting, out = csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL, io.StringIO()
        writer = csv.writer(out, delimiter=delimiter, quoting=quoting, lineterminator="\n")
        writer.writerow([other] * before + [prompt] + [other] * after)
        return out.getvalue()

    head = data.draw(st.sampled_from(["", f"sep={delimiter}\n"]))
    head += row(data.draw(spelled("prompt")), "other")
    raw, numbers = data.draw(laid_out(head, [row(p, data.draw(PIECES)) for p in prompts]))
    assert read("p.csv", raw, read_numbered) == list(zip(numbers, prompts, strict=True))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("suffix", FILES)
@seeded
@given(st.integers(0, 120), st.integers(0, 20), st.binary(max_size=3) | PIECES.map(str.encode))
def test_damage_gives_prompts_or_one_line_with_the_place(read, suffix, at, lost, added):
    raw = FILES[suffix][0].encode()
    raw = raw[: at % len(raw)] + added + raw[at % len(raw) + lost :]
    try:
        numbers, prompts = zip(*read(f"p.{suffix}", raw, read_numbered), strict=True)
    except ValueError as error:
        message = str(error).partition(f"p.{suffix}")[2]
        assert message.startswith((", line ", " holds no prompts")) and "\n" not in message
    else:
        assert all(prompts) and list(numbers) == sorted(numbers)
        assert numbers[0] >= 1 and numbers[-1] <= len(raw.splitlines())
