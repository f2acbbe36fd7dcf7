"""What a record means: text to learn whole, or a conversation of which the answers are learnt."""

from __future__ import annotations

import json
import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

MOST_CHARACTERS = 16_000_000
MOST_NESTING = 100
MOST_MESSAGES = 1000

# The keys for each part of a record, best first. --columns names others.
KEYS = {
    "messages": ("messages", "conversations", "conversation"),
    "instruction": ("instruction",),
    "input": ("input", "context"),
    "output": ("output", "response", "completion", "answer"),
    "prompt": ("prompt", "question"),
    "completion": ("completion", "response", "answer", "output"),
    "text": ("text",),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools",),
}
# The part that decides a record's kind. Data sets often add a `text` or a `prompt` that repeats the other keys.
LEADING = ("messages", "instruction", "prompt", "text")
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation", "function"), "tool"),
}
_SURROGATE = re.compile("[\ud800-\udfff]")

Message = dict[str, Any]


class BadRecord(Exception):
    """What is wrong with one record, in words that follow its place. The records after it can still be read."""


class NothingToLearn(BadRecord):
    """An empty answer or text. Published data sets have a few, so it is worth a warning and no more."""


class Record(NamedTuple):
    place: str
    value: Any  # A reader puts a `BadRecord` here for one that it cannot parse.


@dataclass(frozen=True)
class Chat:
    kind: str
    messages: Sequence[Message]
    answers: Sequence[int]  # The messages that count in the loss.
    tools: Sequence[Any] | None = None
    continues: bool = False  # Without a chat template, the one answer simply follows the prompt.


def plain_key(key: object) -> str:
    return str(key).strip().lower()


def check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MOST_NESTING + 1):
        level = [each for each in level if isinstance(each, dict | list)]
        if not level:
            return
        level = [inner for each in level for inner in (each.values() if isinstance(each, dict) else each)]
    raise too_deep()


def too_deep() -> BadRecord:
    return BadRecord(f"the record is nested deeper than the limit of {MOST_NESTING} levels")


def too_long() -> BadRecord:
    return BadRecord(f"the record is longer than the limit of {MOST_CHARACTERS:,} characters")


class Schema:
    """Reads records by their keys. `columns`, from a part to a key, replaces the usual keys altogether."""

    def __init__(self, columns: Mapping[str, str]) -> None:
        self._keys = {part: (plain_key(key),) for part, key in columns.items()} or KEYS
        self._named = bool(columns)
        self.known = {key for keys in self._keys.values() for key in keys}

    def fits(self, keys: Iterable[object]) -> bool:
        """Whether records with these keys are of any kind."""
        present = set(map(plain_key, keys))
        return any(key in present for part in LEADING for key in self._keys.get(part, ()))

    def misfit(self, keys: Iterable[object]) -> str:
        listed = ", ".join(shown(key) for key in list(keys)[:12]) or "nothing"
        if self._named:
            return f"it has {listed}, but --columns asks for {', '.join(map(repr, sorted(self.known)))}"
        return (
            f"it has {listed}, but none of text, prompt, instruction, messages and conversations. To use other names, "
            "give them as in --columns prompt=query completion=reply"
        )

    def read(self, value: Any) -> str | Chat:
        if isinstance(value, BadRecord):
            raise value
        if not isinstance(value, dict):
            raise BadRecord(f'the record is {shown(value)}, not an object such as {{"text": "..."}}')
        fields = _Fields(value, self._keys)
        # A table gives every row every column, so a key that is set comes before one that is merely there.
        leading = [part for part in LEADING if fields.get(part) not in (None, "")] or list(filter(fields.has, LEADING))
        if not leading:
            raise BadRecord(f"the record is of no known kind: {self.misfit(value)}")
        if leading[0] == "text":
            return fields.to_learn("text")
        chat = {"messages": _conversation, "instruction": _alpaca, "prompt": _pair}[leading[0]](fields)
        if len(chat.messages) > MOST_MESSAGES:
            raise BadRecord(f"the record has {len(chat.messages):,} messages, and the limit is {MOST_MESSAGES:,}")
        if not chat.answers:
            raise BadRecord("the record has no answer to learn: no message of the assistant follows a question")
        return chat


class _Fields:
    """An object's values by part, whatever the letter case of its keys."""

    def __init__(self, value: Mapping[Any, Any], keys: Mapping[str, Sequence[str]]) -> None:
        self._value, self._keys = value, keys
        self._spellings: dict[str, list[Any]] = {}
        for key in value:
            self._spellings.setdefault(plain_key(key), []).append(key)

    def key(self, part: str) -> Any:
        found = [self._spellings[key] for key in self._keys.get(part, ()) if key in self._spellings]
        spellings = next((each for each in found if self._value[each[0]] is not None), found[0] if found else [None])
        if len(spellings) > 1:
            raise BadRecord(f"the keys {spellings[0]!r} and {spellings[1]!r} mean the same, so one would be lost")
        return spellings[0]

    def has(self, part: str) -> bool:
        return self.key(part) is not None

    def get(self, part: str) -> Any:
        return self._value.get(self.key(part))

    def text(self, part: str, needed: bool = True) -> str:
        if needed and not self.has(part):
            keys = ", ".join(map(shown, list(self._value)[:12]))
            raise BadRecord(f"there is no {self._keys.get(part, [part])[0]!r}, only {keys}")
        text = _text(self.get(part), repr(self.key(part)))
        if needed and not text.strip():
            raise BadRecord(f"{self.key(part)!r} is {'null' if self.get(part) is None else 'empty'}")
        return text

    def to_learn(self, part: str) -> str:
        if isinstance(value := self.get(part), str) and not value.strip():
            raise NothingToLearn(f"{self.key(part)!r} is empty")
        return self.text(part)

    def listed(self, part: str) -> list[Any]:
        """A list, which in a table's cell is JSON text."""
        value = self.get(part)
        if isinstance(value, str):
            value = _parsed(value, repr(self.key(part))) if value.strip() else None
        if not isinstance(value, list | None):
            raise BadRecord(f"{self.key(part)!r} is {shown(value)}, not a list")
        return value or []


def shown(value: Any) -> str:
    return "null" if value is None else reprlib.repr(value)


def _parsed(text: str, name: str) -> Any:
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep() from None
    except ValueError:
        raise BadRecord(f"{name} is {shown(text)}, which is not JSON") from None
    check_nesting(value)
    return value


def _text(value: Any, name: str) -> str:
    if value is None or type(value) is int:
        return "" if value is None else str(value)
    if not isinstance(value, str):
        # 12.50 and true have lost their spelling by now.
        raise BadRecord(f"{name} is {shown(value)}, not text")
    if len(value) > MOST_CHARACTERS:
        raise too_long()
    check_characters(value, name)
    return value


def check_characters(text: str, name: str) -> None:
    if not text.isascii() and (half := _SURROGATE.search(text)):
        raise BadRecord(f"{name} holds \\u{ord(half[0]):x}, which is half of a character, as when an emoji is cut")


def _opening(fields: _Fields) -> list[Message]:
    """The system message and the earlier turns, where they have keys of their own."""
    system = fields.text("system", needed=False)
    messages = [{"role": "system", "content": system}] if system.strip() else []
    for pair in fields.listed("history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRecord(f"'history' holds {shown(pair)}, not a question and its answer")
        messages += _turn(_text(pair[0], "'history'"), _text(pair[1], "'history'"))
    return messages


def _turn(question: str, answer: str) -> list[Message]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def _answers(messages: Sequence[Message], start: int = 0) -> list[int]:
    """An assistant's greeting answers nothing, and a `weight` of 0 keeps an answer as context alone."""
    asked = next((index for index, message in enumerate(messages) if message["role"] != "assistant"), len(messages))
    answers = [i for i in range(max(start, asked), len(messages)) if messages[i]["role"] == "assistant"]
    answers = [index for index in answers if messages[index].get("weight", 1)]
    for index in answers:
        if not messages[index]["content"].strip() and not messages[index].get("tool_calls"):
            raise NothingToLearn(f"message {index + 1}, an answer, is empty")
    return answers


def _alpaca(fields: _Fields) -> Chat:
    extra = fields.text("input", needed=False).strip()
    question = "\n\n".join(filter(None, [fields.text("instruction", needed=not extra).strip(), extra]))
    messages = _opening(fields) + _turn(question, fields.to_learn("output"))
    return Chat("Alpaca", messages, _answers(messages))


def _pair(fields: _Fields) -> Chat:
    kind, opening = "prompt and completion", _opening(fields)
    if not any(isinstance(fields.get(part), list) for part in ("prompt", "completion")):
        prompt, context = fields.text("prompt"), fields.text("input", needed=False).strip()
        messages = opening + _turn(f"{prompt}\n\n{context}" if context else prompt, fields.to_learn("completion"))
        return Chat(kind, messages, [len(messages) - 1], continues=not opening)
    prompt_side, completion_side = (
        _messages(fields.listed(part))
        if isinstance(fields.get(part), list)
        else [{"role": role, "content": fields.text(part)}]
        for part, role in (("prompt", "user"), ("completion", "assistant"))
    )
    if completion_side[: len(prompt_side)] == prompt_side:  # Preference data repeats the prompt.
        completion_side = completion_side[len(prompt_side) :]
    messages = opening + prompt_side + completion_side
    return Chat(kind, messages, _answers(messages, len(opening + prompt_side)), fields.listed("tools") or None)


def _conversation(fields: _Fields) -> Chat:
    messages = _messages(fields.listed("messages"))
    if not messages or messages[0]["role"] != "system":
        messages = _opening(fields) + messages
    kind = "ShareGPT" if plain_key(fields.key("messages")) == "conversations" else "messages"
    return Chat(kind, messages, _answers(messages), fields.listed("tools") or None)


_MESSAGE_KEYS = {
    "role": ("role", "from"),
    "content": ("content", "value", "text"),
    **{key: (key,) for key in ("weight", "name", "tool_calls", "tool_call_id", "reasoning_content", "thinking")},
}


def _messages(values: Sequence[Any]) -> list[Message]:
    messages = []
    for number, value in enumerate(values, 1):
        try:
            messages.append(_message(value))
        except BadRecord as error:
            raise BadRecord(f"in message {number}, {error}") from None
    return messages


def _message(value: Any) -> Message:
    if not isinstance(value, dict):
        raise BadRecord(f"there is {shown(value)}, not an object with a role and content")
    fields = _Fields(value, _MESSAGE_KEYS)
    message = {part: fields.get(part) for part in _MESSAGE_KEYS if fields.get(part) is not None}
    if (role := _ROLES.get(plain_key(fields.text("role")))) is None:
        raise BadRecord(f"the role {shown(message['role'])} is not one of {', '.join(_ROLES)}")
    if message.get("weight", 1) not in (0, 1):
        raise BadRecord(f"the weight is {shown(message['weight'])}, not 0 or 1")
    if calls := fields.listed("tool_calls"):
        message["tool_calls"] = [_call(each) for each in calls]
    else:
        message.pop("tool_calls", None)
    content = message.get("content")
    if isinstance(content, list):
        if other := [part for part in content if not isinstance(part, dict) or part.get("type", "text") != "text"]:
            raise BadRecord(f"the content has the part {shown(other[0])}, but only text can be trained on")
        content = "".join(_text(part.get("text"), "the content") for part in content)
    elif content is None and not calls:
        fields.text("content")
    return {**message, "role": role, "content": _text(content, "the content")}


def _call(call: Any) -> Any:
    """OpenAI's files hold a call's arguments as JSON text, and chat templates expect an object."""
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("arguments"), str):
        return call
    return {**call, "function": {**function, "arguments": _parsed(function["arguments"] or "{}", "'arguments'")}}
