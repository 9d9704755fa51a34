"""Agent traces, preference pairs and rollouts, put together from tool chats and from solved problems."""

import itertools


def problems(plain):
    """The last question of each plain chat, with its answer."""
    return [tuple(message["content"] for message in row["messages"][-2:]) for row in plain]


def traces(tool_chats, solved, count, chats_each, tools=20):
    """Tool chats end to end under one list of tools, with a solution as the reasoning of every answer."""
    chats = [chat for chat in tool_chats if chat.get("tools")]
    declared = {tool["function"]["name"]: tool for chat in chats for tool in chat["tools"]}
    solutions = itertools.cycle(solution for _, solution in solved)

    def reasoned(message):
        return message | {"reasoning_content": next(solutions)} if message["role"] == "assistant" else message

    return [
        {
            "tools": list(declared.values())[:tools],
            "messages": [
                reasoned(message)
                for chat in itertools.islice(itertools.cycle(chats), first, first + chats_each)
                for message in chat["messages"]
                if message["role"] != "system"
            ],
        }
        for first in range(0, count * chats_each, chats_each)
    ]


def pairs(solved, count, shots):
    """A question after `shots` solved ones, with its own solution and that of another."""
    return [
        {"prompt": prompt, "chosen": answers[:1], "rejected": answers[1:]}
        for prompt, answers in _prompts(solved, count, shots, 2)
    ]


def rollouts(solved, count, shots, each=8):
    """A question after `shots` solved ones, with `each` solutions in place of sampled answers."""
    return [
        {"prompt": prompt, "completion": [answer]}
        for prompt, answers in _prompts(solved, count, shots, each)
        for answer in answers
    ]


def _prompts(solved, count, shots, answers):
    supply = itertools.cycle(solved)
    for _ in range(count):
        shown, asked = list(itertools.islice(supply, shots)), list(itertools.islice(supply, answers))
        text = "".join(f"{question}\n{solution}\n\n" for question, solution in shown) + asked[0][0]
        yield [{"role": "user", "content": text}], [{"role": "assistant", "content": answer} for _, answer in asked]
