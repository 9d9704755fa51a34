import pytest

from tests.support.masks import TOOLS, answer, calling, exchanges, result, row, text_of, trained, user
from tests.support.tokenizers import stock
from turnpack import encode, prepare

SUMS = row(
    user("2+3?"), answer("5", reasoning_content="add"), user("Double it."), answer("10", reasoning_content="twice")
)
INLINE = exchanges("2+3?", "<think>\nadd\n</think>\n\n5", "Double it.", "<think>\ntwice\n</think>\n\n10")
FIRST, SECOND = "<think>\nadd\n</think>\n\n5<|im_end|>", "<think>\ntwice\n</think>\n\n10<|im_end|>"


def answers(name, conversation, **options):
    return [trained(example, stock(name)) for example in prepare([conversation], stock(name), **options)]


@pytest.mark.parametrize("history", ["keep_reasoning", "exact"])
@pytest.mark.parametrize("conversation", [SUMS, INLINE])
def test_each_answer_is_trained_once_and_with_its_reasoning(conversation, history):
    assert answers("qwen3", conversation, history=history) == [[FIRST], [SECOND]]


def test_as_rendered_gives_one_example_and_counts_what_is_lost(caplog):
    corpus = prepare([SUMS], stock("qwen3"), history="as_rendered")
    assert [trained(example, stock("qwen3")) for example in corpus] == [["5<|im_end|>", SECOND]]
    assert corpus.report.notes["reasoning not shown"].count == 1
    assert "reasoning not shown" in caplog.text


def test_encode_warns_when_a_trained_answer_loses_its_reasoning(recwarn):
    encode(SUMS, stock("qwen3"), train_on="last")
    assert not recwarn
    with pytest.warns(UserWarning, match="reasoning"):
        encode(SUMS, stock("qwen3"))


@pytest.mark.parametrize("history", ["keep_reasoning", "exact"])
@pytest.mark.parametrize("name", ["qwen3_8", "llama3"])  # one keeps all reasoning, the other never shows any
def test_nothing_is_split_where_that_gains_nothing(name, history):
    assert len(answers(name, SUMS, history=history)) == 1


def test_only_answers_that_are_trained_cause_a_split():
    assert answers("qwen3", SUMS, train_on="last") == [[SECOND]]
    muted = row(*SUMS["messages"][:1], SUMS["messages"][1] | {"weight": 0}, *SUMS["messages"][2:])
    assert answers("qwen3", muted) == [[SECOND]]


def test_an_answer_before_a_last_question_keeps_its_reasoning():
    assert answers("qwen3", row(*SUMS["messages"][:3])) == [[FIRST]]


def test_under_exact_each_answer_follows_the_prompt_that_a_server_builds():
    chat, kwargs = stock("qwen3"), {"enable_thinking": False}
    conversation = exchanges(*"abcdef", chat_template_kwargs=kwargs)
    assert len(prepare([conversation], chat)) == 1
    corpus = prepare([conversation], chat, history="exact")
    for example, index in zip(corpus, (1, 3, 5), strict=True):
        before = conversation["messages"][:index]
        prompt = chat.tokenizer.apply_chat_template(before, tokenize=False, add_generation_prompt=True, **kwargs)
        (said,) = trained(example, chat)
        assert text_of(example, chat) == prompt + said + "\n"


@pytest.mark.parametrize("history", ["keep_reasoning", "exact"])
@pytest.mark.parametrize("thought", [{}, {"reasoning_content": "Hm."}])
def test_a_long_run_of_calls_stays_one_example(history, thought):
    run = [message for n in range(30) for message in (calling({"port": f"p{n}"}, **thought), result(f"r{n}"))]
    conversation = row(user("a"), *run, answer("b", **thought), tools=TOOLS)
    assert [len(turns) for turns in answers("qwen3", conversation, history=history)] == [31]


def test_rounds_of_calls_are_split_only_between_rounds():
    one = [user("a"), calling({"port": "p"}, reasoning_content="x"), result("r"), answer("b", reasoning_content="y")]
    assert [len(turns) for turns in answers("qwen3", row(*one, *one, *one, tools=TOOLS))] == [2, 2, 2]
