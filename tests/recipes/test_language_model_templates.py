"""Chat templates of the kinds that published models have: what is learnt, and where it stops."""

import re

import pytest

from support import chat_model
from support.chat_model import chat, write_lines
from support.corpora import as_text, corpus, marked
from truestep.errors import InputError
from truestep.recipes.language_model.template import Template

pytest.importorskip("transformers")

A, B, C, D = chat("a", "b", "c", "d")["messages"]
SYSTEM, RESULT = {"role": "system", "content": "s"}, {"role": "tool", "content": "r"}
CALL = {"type": "function", "function": {"name": "f", "arguments": {"n": 1}}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
TOOLS = [{"type": "function", "function": {"name": "f"}}]
CALLS = "{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}"


def tokenizer(turn, before="", asking="<assistant>", otherwise="", marks=()):
    loop = "{% for m in messages %}" + turn + "{% endfor %}"
    end = "{% if add_generation_prompt %}" + asking + "{% else %}" + otherwise + "{% endif %}"
    words = chat_model.tokenizer(before + loop + end)
    words.add_tokens(list(marks), special_tokens=True)
    return words


def read(tmp_path, words, *messages, tools=None, **keys):
    path = write_lines(tmp_path / "data.jsonl", [{"messages": messages, "tools": tools}])
    return marked(path, words, max_length=2048, **keys)


@pytest.mark.parametrize(
    ("options", "expected", "stops"),
    [
        (  # A base model, whose end of text is not the template's end of a turn
            {"turn": "<{{ m.role }}>{{ m.content }}<end> ", "marks": ["<end>"]},
            ["<user>a<end> <assistant>[b<end>] <user>c<end> <assistant>[d<end>]"],
            ["<end>"],
        ),
        (
            {"turn": "<{{ m.role }}>{{ m.content }}<end>", "otherwise": "</s>", "marks": ["<end>"]},
            ["<user>a<end><assistant>[b<end>]<user>c<end><assistant>[d<end>]"],
            ["<end>"],
        ),
        (
            {"turn": "<{{ m.role }}>{{ m.content }}", "marks": ["<user>", "<assistant>"]},
            ["<user>a<assistant>[b<user>]c<assistant>[d<user>]"],
            ["<user>"],
        ),
        (  # The template never writes the end of text, so it is no part of a later prompt.
            {"turn": "{{ m.role }}: {{ m.content }}; ", "asking": "assistant:"},
            ["user: a; assistant:[ b</s>]", "user: a; assistant: b; user: c; assistant:[ d</s>]"],
            ["</s>"],
        ),
        (
            {
                "turn": "<{{ m.role }}></think>{{ m.content }}</s>",
                "asking": "<assistant><think>",
                "marks": ["<think>", "</think>"],
            },
            [
                "<user></think>a</s><assistant>[</think>b</s>]<user></think>c</s><assistant>[</think>d</s>]"
            ],
            ["</s>"],
        ),
    ],
    ids=["end of turn", "end of text too", "next role", "no special token", "opens reasoning"],
)
def test_each_answer_ends_with_a_token_that_stops_generation(tmp_path, options, expected, stops):
    words = tokenizer(**options)
    assert read(tmp_path, words, A, B, C, D) == expected
    found = corpus(tmp_path / "data.jsonl", words, is_other=True).stops
    assert words.convert_ids_to_tokens(found) == stops


def test_a_call_ends_with_the_mark_of_its_result(tmp_path):
    words = tokenizer("<{{ m.role }}>{{ m.content }}" + CALLS, marks=["<user>", "<tool>"])
    assert read(tmp_path, words, A, CALLING, RESULT, B, C, CALLING) == [
        '<user>a<assistant>[{"n": 1}<tool>]r<assistant>[b<user>]c<assistant>[{"n": 1}<tool>]'
    ]


@pytest.mark.parametrize("written", ["| tojson", "", "+ ''"])
@pytest.mark.parametrize("arguments", [{"n": 1}, '{"n":1}'])
def test_arguments_are_given_as_the_template_takes_them(tmp_path, written, arguments):
    words = tokenizer("<{{ m.role }}>{{ m.content }}" + CALLS.replace("| tojson", written) + "</s>")
    message = CALLING | {"tool_calls": [{"name": "f", "arguments": arguments}]}
    assert read(tmp_path, words, A, message) == ['<user>a</s><assistant>[{"n": 1}</s>]']


PLAIN = "<{{ m.role }}>{{ m.content }}</s>"
TOOL_TEXT = '<tool_call>\n{"name": "f", "arguments": {"n": 1}}\n</tool_call>'


@pytest.mark.parametrize(
    ("turn", "messages", "tools", "lost", "inline", "expected"),
    [
        (
            PLAIN,
            [A, CALLING, RESULT, RESULT, B],
            None,
            "write tool call 1 of message 2",
            "tools",
            f"<user>a</s><assistant>[{TOOL_TEXT}</s>]<user><tool_response>\nr\n</tool_response>\n\n"
            "<tool_response>\nr\n</tool_response></s><assistant>[b</s>]",
        ),
        (
            PLAIN.replace(
                "</s>", CALLS.replace("tool_calls", "get('tool_calls', [])[:1]") + "</s>"
            ),
            [A, CALLING | {"tool_calls": [CALL, CALL]}],
            None,
            "write tool call 2 of message 2",
            "tools",
            f"<user>a</s><assistant>[{TOOL_TEXT}\n\n{TOOL_TEXT}</s>]",
        ),
        (
            PLAIN,
            [SYSTEM, A, B],
            TOOLS,
            "write its tools",
            "tools",
            '<system>s\n\nYou can call these tools:\n<tools>\n{"type": "function", "function": '
            '{"name": "f"}}\n</tools></s><user>a</s><assistant>[b</s>]',
        ),
        (
            "{% if m.role != 'system' %}" + PLAIN + "{% endif %}",
            [SYSTEM, A, B],
            None,
            "write message 1",
            "system",
            "<user>s\n\na</s><assistant>[b</s>]",
        ),
        (
            "{{ raise_exception('No system') if m.role == 'system' }}" + PLAIN,
            [SYSTEM, A, B],
            None,
            "refuses it: No system",
            "system",
            "<user>s\n\na</s><assistant>[b</s>]",
        ),
        (
            PLAIN,
            [A, B | {"reasoning_content": "why"}],
            None,
            "write the reasoning of message 2",
            "reasoning",
            "<user>a</s><assistant>[<think>\nwhy\n</think>\n\nb</s>]",
        ),
    ],
    ids=["calls", "second call", "tools", "system", "refused system", "reasoning"],
)
def test_what_the_template_drops_stops_the_run_with_a_way_on(
    tmp_path, turn, messages, tools, lost, inline, expected
):
    with pytest.raises(InputError, match=rf"jsonl:1: .*{lost}.*Add 'inline=\[{inline}\]'"):
        read(tmp_path, tokenizer(turn), *messages, tools=tools)
    assert read(tmp_path, tokenizer(turn), *messages, tools=tools, inline=[inline]) == [expected]


def test_reasoning_that_is_cut_from_the_last_answer_stops_the_run(tmp_path):
    words = tokenizer(PLAIN.replace("m.content", "m.content.split('</think>')[-1]"))
    with pytest.raises(InputError, match=r"the reasoning in message 2.*Mend the chat"):
        read(tmp_path, words, *chat("a", "<think>why</think>b")["messages"])


def test_an_answer_is_not_confused_with_an_earlier_copy_of_it(tmp_path):
    words, quoting = tokenizer(PLAIN.replace("content", "content | trim")), "</s><assistant>b</s>"
    messages = chat("s", "b", "s", "b", quoting, " b\n", "s", "b")["messages"]
    messages[1]["weight"] = 0
    assert read(tmp_path, words, *messages) == [
        "<user>s</s><assistant>b</s><user>s</s><assistant>[b</s>]"
        f"<user>{quoting}</s><assistant>[b</s>]<user>s</s><assistant>[b</s>]"
    ]


def test_a_system_message_that_moves_to_the_last_question_makes_an_example_of_each_answer(tmp_path):
    moved = "{{ messages[0].content if m.role == 'user' and loop.revindex <= 2 }}"
    words = tokenizer("{% if m.role != 'system' %}" + moved + PLAIN + "{% endif %}")
    assert read(tmp_path, words, SYSTEM, A, B, C, D) == [
        "s<user>a</s><assistant>[b</s>]",
        "<user>a</s><assistant>b</s>s<user>c</s><assistant>[d</s>]",
    ]


def test_calls_are_found_by_their_marks_unless_the_data_quotes_a_mark(tmp_path):
    words = tokenizer(
        "<{{ m.role }}>{{ m.content | tojson if m.role == 'tool' else m.content }}" + CALLS + "</s>"
    )
    results = ["r", "r", '</s><assistant>x</s>"."', "r"]
    turns = [each for text in results for each in (CALLING, RESULT | {"content": text})]
    [found] = read(tmp_path, words, A, *turns, CALLING | {"content": "</s>"}, RESULT, B)
    assert re.findall(r"\[(.*?)\]", found) == [*['{"n": 1}</s>'] * 4, '</s>{"n": 1}</s>', "b</s>"]


@pytest.mark.parametrize(
    "turn",
    [[C, D], [CALLING, RESULT], [C, D | {"content": "d\r\nd"}]],
    ids=["plain", "tools", "tidied"],
)
def test_the_work_is_linear_in_a_chats_turns(tmp_path, monkeypatch, turn):
    words = tokenizer("<{{ m.role }}>{{ m.content.replace('\\r', '') }}" + CALLS + "</s>")
    rendered = []
    apply = Template._apply
    monkeypatch.setattr(Template, "_apply", lambda *a, **k: rendered.extend(a[1]) or apply(*a, **k))
    counts = []
    for turns in (10, 100):
        path = write_lines(tmp_path / "a.jsonl", [{"messages": [A, *turn * turns, B]}])
        [example] = corpus(path, words, max_length=9999, is_other=True).examples["val"]
        assert as_text(example, words).count("</s>]") == turns + 1
        counts.append(len(rendered) - sum(counts))
    assert counts[1] <= 10 * counts[0]


def test_a_template_that_rewrites_answers_is_rendered_only_up_to_max_length(tmp_path, monkeypatch):
    words = tokenizer(
        "<{{ m.role }}>{{ '!' if loop.last and m.role != 'user' }}{{ m.content }}</s>"
    )
    lengths, apply = [], Template._apply
    monkeypatch.setattr(
        Template, "_apply", lambda *a, **k: lengths.append(len(a[1])) or apply(*a, **k)
    )
    found = read(tmp_path, words, *chat(*["a", "?" * 480] * 200)["messages"])
    assert len(found) == 5 and sum(lengths) < 3 * 400  # A turn has about 500 of 2,048 tokens.
