"""The acceptance log, the telemetry, and how a trace is drawn."""

import dataclasses
import html.parser
import io
import itertools
import json
import pickle
from unittest import mock

import numpy as np
import pytest
import rich.console

import specjax as sj
from specjax.trace import records
from tests.support.checkpoints import byte_tokenizer, counting, write_table

P, Q = np.array([0.2, 0.5, 0.3]), np.array([0.6, 0.35, 0.05])


@pytest.fixture(scope="module")
def sampled(table):
    options = {"draft": table(Q), "k": 3, "temperature": 1.0, "max_new_tokens": 30}
    return sj.generate(table(P), [[0, 0]] * 16, batch_size=16, **options)


def test_the_log_explains_every_token(sampled):
    for result in sampled:
        tokens = []
        for round_ in result.trace:
            start, reached = len(tokens), True
            for index, draft in enumerate(round_.drafts):
                p, q = P[draft.token], Q[draft.token]
                assert (draft.p, draft.q, draft.ratio) == pytest.approx((p, q, min(1, p / q)), 1e-4)
                assert draft.position == 2 + start + index
                if not reached:
                    assert (draft.verdict, draft.uniform) == ("discarded", None)
                    continue
                reached = draft.uniform < draft.ratio
                assert draft.verdict == ("accepted" if reached else "rejected")
                tokens += [draft.token] * reached
            if last := round_.terminal:
                kind = ("bonus", "target") if reached else ("correction", "residual")
                assert (last.kind, last.source, last.position) == (*kind, 2 + len(tokens))
                assert last.p == pytest.approx(P[last.token], 1e-4)
                tokens.append(last.token)
            assert round_.committed == len(tokens) - start
        assert tokens == result.tokens
    endings = {r.terminal and r.terminal.kind for result in sampled for r in result.trace}
    assert endings == {"bonus", "correction", None}


def test_no_record_is_built_until_its_trace_is_read(table, sampled, monkeypatch):
    options = {"draft": table(Q), "k": 3, "temperature": 1.0, "max_new_tokens": 30}
    with monkeypatch.context() as patch:
        patch.setattr(records, "DraftRecord", made := mock.Mock(wraps=records.DraftRecord))
        first, second, *_ = sj.generate(table(P), [[0, 0]] * 16, batch_size=16, **options)
        assert made.call_count == 0
        assert first.trace == sampled[0].trace != sampled[1].trace
        assert first.trace[0] is first.trace[0]
        unread = made.call_count
        assert len(second.trace) == second.stats.rounds
        assert made.call_count - unread == second.stats.proposed
    pickled = pickle.dumps(sampled[2].trace)
    assert pickle.loads(pickled) == sampled[2].trace and b"Tokenizer" not in pickled


def test_telemetry_agrees_with_the_log(sampled):
    slot = 2 * 2 * 4  # a key and a value, of one head of two float32 numbers
    for result in sampled:
        stats, drafts = result.stats, [d for round_ in result.trace for d in round_.drafts]
        assert stats.acceptance == sum(d.verdict == "accepted" for d in drafts) / len(drafts)
        assert stats.verified_positions == len(drafts) + len(result.trace)
        assert stats.tokens_per_position == 30 / stats.verified_positions
        assert stats.provisional_kv_bytes == slot * stats.verified_positions
        assert (stats.committed_kv_bytes, stats.profile) == (slot * 30, None)


def test_the_profile_changes_no_token(table, sampled):
    options = {"draft": table(Q), "k": 3, "temperature": 1.0, "max_new_tokens": 30}
    results = sj.generate(table(P), [[0, 0]] * 16, batch_size=16, profile=True, **options)
    assert results == sampled and len(results[0].trace) == len(sampled[0].trace)
    seconds = dataclasses.asdict(results[0].stats.profile)
    assert list(seconds) == ["prefill", "draft", "verify", "state"] and min(seconds.values()) > 0
    assert sum(seconds.values()) <= results[0].stats.seconds


@pytest.mark.thorough
def test_a_log_longer_than_its_buffer_is_whole(table):
    model = table(counting(), max_position_embeddings=700)
    result, empty = sj.generate(model, [[0], [0]], max_new_tokens=[600, 0])
    assert [round_.terminal.token for round_ in result.trace] == result.tokens
    assert (len(result.trace), len(empty.trace)) == (600, 0)


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    """A trace with each kind of token, whose text would do harm if it were obeyed."""
    tokenizer = byte_tokenizer()
    tokenizer["added_tokens"][1]["content"] = '"><script>[red]$x$\N{RIGHT-TO-LEFT OVERRIDE}'
    path = [*b"^\x1b\n", 257, *"é".encode(), *b"<&"]
    models = []
    for changes in {}, {ord("<"): 257}:
        following = dict(enumerate(range(258))) | dict(itertools.pairwise(path)) | changes
        folder = write_table(tmp_path_factory.mktemp("m"), np.eye(258)[list(following.values())])
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        models.append(sj.load(folder))
    return sj.generate(models[0], [ord("^")], draft=models[1], k=3, max_new_tokens=9)[0].trace


def test_a_terminal_tells_the_kinds_apart_and_obeys_nothing(hostile):
    text = '"><script>[red]$x$\\u202e'
    assert str(hostile).splitlines()[1:] == [
        f"    1    4  \\x1b\\n{text}[*…*]",
        f"    2    3  é<[-{text}-][+&+]",
        "    3    2  &&",
    ]
    console = rich.console.Console(file=io.StringIO(), width=200)
    console.print(hostile)
    assert console.file.getvalue() == f"{hostile}\n"
    assert "correction from residual" in hostile.table() and "\x1b" not in hostile.table()


def test_html_holds_the_models_text_as_text(hostile):
    tags, classes, texts = set(), [], []

    class Parser(html.parser.HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.add(tag)
            classes.append(dict(attributes).get("class"))

        def handle_data(self, data):
            texts.append((classes[-1], data))

    Parser().feed(hostile._repr_html_())
    assert tags == {"div", "span"}
    assert {
        ("specjax-accepted", "<"),
        ("specjax-rejected", '"><script>[red]$x$\\u202e'),
        ("specjax-correction", "&"),
        ("specjax-bonus", "…"),
    } < set(texts)
