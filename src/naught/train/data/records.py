"""What a record means: text to learn whole, or a conversation of which the answers are learnt."""

from __future__ import annotations

import json
import math
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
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
    "tools": ("tools", "functions"),
}
# The part that decides a record's kind. Data sets often add a `text` or a `prompt` that repeats the other keys.
LEADING = ("messages", "instruction", "prompt", "text", "input")
# What marks a record as one for preference training.
_PREFERENCE_KEYS = {"chosen": ("chosen",), "rejected": ("rejected",), "label": ("label", "kto_tag")}
_USE_TRL = "naught train does supervised fine-tuning: for DPO, KTO or GRPO, start a TRL script with `naught run`"
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
}
_SURROGATE = re.compile("[\ud800-\udfff]")

Message = dict[str, Any]


class BadRecord(Exception):
    """What is wrong with one record, in words that follow its place. The records after it can still be read."""


class NothingToLearn(BadRecord):
    """An empty answer or text. Published data sets have a few, so it is worth a warning and no more."""


class SpelledFloat(float):
    """A JSON number that remembers how it was written, as in 12.50."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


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


class Meaning(NamedTuple):
    content: str | Chat
    unread: Sequence[str]  # The parts of the record that hold other text.


def texts_in(value: Any) -> Iterator[str]:
    """Yield the strings in a value that are not blank, without the space around them."""
    if isinstance(value, str) and value.strip():
        yield value.strip()
    elif isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from texts_in(inner)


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
        self.marks = set() if columns else {key for keys in _PREFERENCE_KEYS.values() for key in keys}

    def fits(self, keys: Iterable[object]) -> bool:
        """Whether records with these keys are of any kind."""
        present = set(map(plain_key, keys))
        parts = {part for part, names in self._keys.items() if present.intersection(names)}
        return bool(parts & set(LEADING) - {"input"}) or {"input", "output"} <= parts

    def misfit(self, keys: Iterable[object]) -> str:
        listed = ", ".join(shown(key) for key in list(keys)[:12]) or "nothing"
        if self._named:
            return f"it has {listed}, but --columns asks for {', '.join(map(repr, sorted(self.known)))}"
        if {"chosen", "rejected"} <= set(map(plain_key, keys)):
            return f"it has {listed}, as preference data does. {_USE_TRL}"
        return (
            f"it has {listed}, but none of text, prompt, instruction, input with output, messages and conversations. "
            "To use other names, give them as in --columns prompt=query completion=reply"
        )

    def read(self, value: Any) -> Meaning:
        if isinstance(value, BadRecord):
            raise value
        if not isinstance(value, dict):
            raise BadRecord(f'the record is {shown(value)}, not an object such as {{"text": "..."}}')
        fields, marks = _Fields(value, self._keys), _Fields(value, {} if self._named else _PREFERENCE_KEYS)
        paired = all(any(texts_in(marks.get(part))) for part in ("chosen", "rejected"))
        asked = next((fields.key(part) for part in LEADING if fields.has(part)), "prompt") if paired else ""
        preference = BadRecord(
            f"the record is preference data, with a chosen and a rejected answer. {_USE_TRL}. To learn the chosen "
            f"answers alone, name the keys, as in --columns prompt={asked} completion=chosen"
        )
        try:
            content = self._content(fields, value)
        except BadRecord as error:
            raise preference if paired else error from None
        if isinstance(content, str):
            seen = [content]
        else:
            seen = [message["content"] for message in content.messages[: content.answers[-1] + 1]]
            if str(marks.get("label")).strip().lower() == "false":
                raise BadRecord(f"{marks.key('label')!r} is false, so the answer is one to avoid. {_USE_TRL}")
            # Some sets for fine-tuning keep the pair from which their answer was chosen.
            if paired and content.messages[content.answers[-1]]["content"].strip() not in texts_in(marks.get("chosen")):
                raise preference
            fields.left += [("messages after the last answer", m["content"]) for m in content.messages[len(seen) :]]
        unread = [
            name
            for name, part in fields.unread()
            if not all(any(text in each for each in seen) for text in texts_in(part))
        ]
        if isinstance(content, Chat) and marks.get("label") == 0:  # Either a class, or an answer to avoid.
            unread.append(f"the key {marks.key('label')!r}")
        return Meaning(content, list(dict.fromkeys(unread)))

    def _content(self, fields: _Fields, value: Mapping[Any, Any]) -> str | Chat:
        # A table gives every row every column, so a key that is set comes before one that is merely there.
        leading = [part for part in LEADING if fields.get(part) not in (None, "")] or list(filter(fields.has, LEADING))
        if not leading or not self.fits(value):
            raise BadRecord(f"the record is of no known kind: {self.misfit(value)}")
        if leading[0] == "text" or (leading[0] == "input" and fields.has("text") and not fields.has("output")):
            return fields.to_learn("text")
        chat = {"messages": _conversation, "prompt": _pair}.get(leading[0], _alpaca)(fields)
        if len(chat.messages) > MOST_MESSAGES:
            raise BadRecord(f"the record has {len(chat.messages):,} messages, and the limit is {MOST_MESSAGES:,}")
        if not chat.answers:
            raise BadRecord("the record has no answer to learn: no message of the assistant follows a question")
        return chat


class _Fields:
    """An object's values by part, whatever the letter case of its keys. It knows which were never taken."""

    def __init__(self, value: Mapping[Any, Any], keys: Mapping[str, Sequence[str]]) -> None:
        self._value, self._keys = value, keys
        self._spellings: dict[str, list[Any]] = {}
        for key in value:
            self._spellings.setdefault(plain_key(key), []).append(key)
        self._taken: set[Any] = set()
        self.left: list[tuple[str, Any]] = []  # What was not read inside the values that were taken.

    def unread(self, of: str = "") -> list[tuple[str, Any]]:
        """Return a name and the value of each part that was not read."""
        own = [(f"the key {shown(key)}{of}", value) for key, value in self._value.items() if key not in self._taken]
        return own + self.left

    def take(self, part: str) -> Any:
        self._taken.add(self.key(part))
        return self.get(part)

    def key(self, part: str) -> Any:
        found = [self._spellings[key] for key in self._keys.get(part, ()) if key in self._spellings]
        spellings = next((each for each in found if self._value[each[0]] is not None), found[0] if found else [None])
        if len(spellings) > 1:
            raise BadRecord(f"the keys {spellings[0]!r} and {spellings[1]!r} mean the same, so one would be lost")
        return spellings[0]

    def spelled(self) -> set[str]:
        return set(self._spellings)

    def has(self, part: str) -> bool:
        return self.key(part) is not None

    def get(self, part: str) -> Any:
        return self._value.get(self.key(part))

    def text(self, part: str, needed: bool = True) -> str:
        if needed and not self.has(part):
            keys = ", ".join(map(shown, list(self._value)[:12]))
            raise BadRecord(f"there is no {self._keys.get(part, [part])[0]!r}, only {keys}")
        text = _text(self.take(part), repr(self.key(part)))
        if needed and not text.strip():
            raise BadRecord(f"{self.key(part)!r} is {'null' if self.get(part) is None else 'empty'}")
        return text

    def to_learn(self, part: str) -> str:
        if isinstance(value := self.get(part), str) and not value.strip():
            raise NothingToLearn(f"{self.key(part)!r} is empty")
        return self.text(part)

    def listed(self, part: str) -> list[Any]:
        """A list, which in a table's cell is JSON text."""
        value = self.take(part)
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
    if value is None:
        return ""
    if isinstance(value, SpelledFloat):
        return value.spelling
    if isinstance(value, int | float | Decimal) and (isinstance(value, int) or math.isfinite(value)):
        return str(value).lower()
    if not isinstance(value, str):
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
    parts = [fields.text("instruction", needed=not extra and fields.has("instruction")).strip(), extra]
    # A `prompt` beside an instruction is mostly the same in some layout, but a `question` is what to answer.
    if plain_key(fields.key("prompt")) == "question" and isinstance(fields.get("prompt"), str):
        asked = fields.text("prompt", needed=False).strip()
        parts += [asked] * (not any(asked in part for part in parts))
    question = "\n\n".join(filter(None, parts)) or fields.text("input")
    messages = _opening(fields) + _turn(question, fields.to_learn("output"))
    return Chat("Alpaca", messages, _answers(messages))


def _pair(fields: _Fields) -> Chat:
    kind, opening = "prompt and completion", _opening(fields)
    if not any(isinstance(fields.get(part), list | dict) for part in ("prompt", "completion")):
        if not fields.has("completion") and {"solution", "ground_truth", "reward_model"} & fields.spelled():
            raise BadRecord(
                f"the record has a prompt but no completion, as data for RL does. {_USE_TRL}. To learn another key as "
                "the answer, name it, as in --columns prompt=prompt completion=solution"
            )
        prompt, context = fields.text("prompt"), fields.text("input", needed=False).strip()
        messages = opening + _turn(f"{prompt}\n\n{context}" if context else prompt, fields.to_learn("completion"))
        return Chat(kind, messages, [len(messages) - 1], continues=not opening)
    prompt_side, completion_side = (
        _messages(fields, part)
        if isinstance(fields.get(part), list | dict)
        else [{"role": role, "content": fields.text(part)}]
        for part, role in (("prompt", "user"), ("completion", "assistant"))
    )
    if completion_side[: len(prompt_side)] == prompt_side:  # Preference data repeats the prompt.
        completion_side = completion_side[len(prompt_side) :]
    messages = opening + prompt_side + completion_side
    return Chat(kind, messages, _answers(messages, len(opening + prompt_side)), fields.listed("tools") or None)


def _conversation(fields: _Fields) -> Chat:
    messages = _messages(fields, "messages")
    if not messages or messages[0]["role"] != "system":
        messages = _opening(fields) + messages
    kind = "ShareGPT" if plain_key(fields.key("messages")) == "conversations" else "messages"
    return Chat(kind, messages, _answers(messages), fields.listed("tools") or None)


_MESSAGE_KEYS = {
    "role": ("role", "from"),
    "content": ("content", "value", "text"),
    "reasoning_content": ("reasoning_content", "reasoning"),
    **{key: (key,) for key in ("weight", "name", "tool_calls", "function_call", "tool_call_id", "thinking")},
}
_PART_KEYS = {"type": ("type",), "text": ("text", "content", "value")}
_TEXT_PARTS = (None, "text", "input_text", "output_text")


def _messages(record: _Fields, part: str) -> list[Message]:
    messages = []
    for number, value in enumerate([record.take(part)] if type(record.get(part)) is dict else record.listed(part), 1):
        try:
            if not isinstance(value, dict):
                raise BadRecord(f"there is {shown(value)}, not an object with a role and content")
            messages.append(_message(fields := _Fields(value, _MESSAGE_KEYS)))
            record.left += fields.unread(" of a message")
        except BadRecord as error:
            raise BadRecord(f"in message {number}, {error}") from None
    return messages


def _message(fields: _Fields) -> Message:
    message = {part: fields.take(part) for part in _MESSAGE_KEYS if fields.get(part) is not None}
    if (role := _ROLES.get(written := plain_key(fields.text("role")))) is None:
        raise BadRecord(f"the role {shown(message['role'])} is not one of {', '.join(_ROLES)}")
    if message.get("weight", 1) not in (0, 1):
        raise BadRecord(f"the weight is {shown(message['weight'])}, not 0 or 1")
    content, calls = message.get("content"), fields.listed("tool_calls")
    if written == "function_call" and content:
        content, calls = "", calls + _function_calls(content)
    if older := message.pop("function_call", None):
        calls = calls + _function_calls(older)
    if calls:
        message["tool_calls"] = [_call(each) for each in calls]
    else:
        message.pop("tool_calls", None)
    if isinstance(content, list):
        content = "".join(_content_part(part, fields) for part in content)
    elif content is None and not calls:
        fields.text("content")
    return {**message, "role": role, "content": _text(content, "the content")}


def _content_part(part: Any, message: _Fields) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, dict) or (fields := _Fields(part, _PART_KEYS)).take("type") not in _TEXT_PARTS:
        raise BadRecord(f"the content has the part {shown(part)}, but only text can be trained on")
    text = fields.text("text", needed=False)
    message.left += fields.unread(" in a message's content")
    return text


def _function_calls(value: Any) -> list[Any]:
    """Return as tool calls what ShareGPT and OpenAI's older files hold: a name with arguments, or a list of such."""
    value = _parsed(value, "the function call") if isinstance(value, str) else value
    functions = value if isinstance(value, list) else [value]
    if not all(isinstance(each, dict) and "name" in each for each in functions):
        raise BadRecord(f"the function call is {shown(value)}, not an object with a name and arguments")
    return [{"type": "function", "function": {**each, "arguments": each.get("arguments", {})}} for each in functions]


def _call(call: Any) -> Any:
    """OpenAI's files hold a call's arguments as JSON text, and chat templates expect an object."""
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("arguments"), str):
        return call
    return {**call, "function": {**function, "arguments": _parsed(function["arguments"] or "{}", "'arguments'")}}
