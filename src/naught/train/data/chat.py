"""Lays out a conversation as the model sees it, and finds the answers in that text.

Few chat templates mark their answers, so the template is asked: an answer is what it adds to the conversation before
it. Some rewrite earlier turns, to drop their reasoning for one. A conversation then makes several examples, so that
each answer follows the text that it would follow in use.
"""

from __future__ import annotations

import bisect
import dataclasses
import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

from naught.train.data.records import BadRecord, Chat, Message, check_characters, texts_in
from naught.train.data.tokenizer import Example, Tokenizer

_QUESTION = [{"role": "user", "content": "?"}]
_STAND_IN = {"role": "assistant", "content": "\ue000"}  # No answer begins with this character.
_WORD = re.compile(r"\w+")
_NOT_TEXT = ("role", "weight", "type", "id", "tool_call_id")  # Keys that are structure, in a message or a tool.


class Chats:
    """Turns conversations into examples with a tokenizer's chat template, or a plain layout without one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._specials = tokenizer, tuple(tokenizer.specials)
        # A template writes the opening token itself.
        self.opening = tokenizer.opening if tokenizer.template is None else ()

    def question(self, text: str, continues: bool) -> str:
        """Return what the model sees before it answers `text`."""
        if continues and self._tokenizer.template is None:
            return text
        return self._render([{"role": "user", "content": text}], None, asking=True)

    def with_tools_as_text(self, chat: Chat) -> Chat:
        """Return `chat` itself, or if the template drops its tools or their calls, a copy that has those as JSON."""
        messages, tools = list(chat.messages), chat.tools
        for index, message in enumerate(chat.messages[: chat.answers[-1] + 1]):
            if message.get("tool_calls") and self._ignores(chat, index, "tool_calls", index):
                calls = (call.get("function", call) if type(call) is dict else call for call in message["tool_calls"])
                lines = [*filter(None, [message["content"]]), *(json.dumps(c, ensure_ascii=False) for c in calls)]
                messages[index] = {**_without(message, "tool_calls"), "content": "\n".join(lines)}
        first = chat.messages[: chat.answers[0] + 1]
        if tools and self._renders_as(first, None, self._render(first, tools, asking=False)):
            messages[0], tools = {**messages[0], "content": _listed(tools) + messages[0]["content"]}, None
        same = tools is chat.tools and messages == list(chat.messages)
        return chat if same else dataclasses.replace(chat, messages=messages, tools=tools)

    def _ignores(self, chat: Chat, index: int, key: str, last: int) -> bool:
        """Whether the messages up to `last` give the same text without one key of the message at `index`."""
        messages = list(chat.messages[: last + 1])
        text = self._render(messages, chat.tools, asking=False)
        messages[index] = {"content": _STAND_IN["content"], **_without(messages[index], key)}
        return self._renders_as(messages, chat.tools, text)

    def _renders_as(self, messages: Sequence[Message], tools: Sequence[Any] | None, text: str) -> bool:
        try:
            return self._render(messages, tools, asking=False) == text
        except BadRecord:
            return False

    def _dropped(self, chat: Chat, first: int, last: int, text: str) -> Iterator[str]:
        """Name the parts of the messages from `first` to `last` that are not all in `text`, which ends with them."""
        if not first and not _holds(text, chat.tools):
            yield "some of the tools' descriptions"
        for index, message in enumerate(chat.messages[first : last + 1], first):
            for key, value in message.items():
                if key in _NOT_TEXT or not any(texts_in(value)):
                    continue
                # A short value may be in the text by chance, so the rarer parts are also taken away to see.
                usual = key == "content" and message["role"] in ("user", "assistant")
                if not _holds(text, value) or (not usual and self._ignores(chat, index, key, last)):
                    yield f"the {key} of {message['role']} messages"

    def examples(
        self, chat: Chat, most_characters: int, dropped: Callable[[str], None] = lambda part: None
    ) -> Iterator[Example]:
        """Yield the examples of a conversation, up to the first answer that begins beyond `most_characters`.

        `dropped` is told of each part that the template leaves out.
        """
        if chat.continues and self._tokenizer.template is None:
            prompt, completion = (message["content"] for message in chat.messages)
            text = prompt + completion + self._tokenizer.end
            yield Example(text, [(len(prompt), len(text))])
            return
        current, checked = Example("", []), 0
        for index in chat.answers:
            text = self._render(chat.messages[: index + 1], chat.tools, asking=False)
            start, stop = self._start(chat, index, text), self._stop(text)
            ending = chat.messages[index]["content"].rsplit(maxsplit=1)[-1:]
            if stop <= start or not all(word in text[start:] for word in ending):
                raise BadRecord(f"the chat template leaves out message {index + 1}, an answer")
            for part in self._dropped(chat, checked, index, text):
                dropped(part)
            checked = index + 1
            reached = current.answers[-1][1] if current.answers else 0
            if start < reached or not text.startswith(current.text[:reached]):
                yield current
                current = Example("", [])
            current = Example(text, [*current.answers, (start, stop)])
            if start > most_characters:
                break
        yield current

    def _start(self, chat: Chat, index: int, text: str) -> int:
        before = chat.messages[:index]
        if self._asks and text.startswith(prompt := self._render(before, chat.tools, asking=True)):
            return len(prompt)
        # The template's request for an answer is not how it writes one down, so see where another answer would differ.
        other = self._render([*before, _STAND_IN], chat.tools, asking=False)
        return bisect.bisect_left(range(len(text)), True, key=lambda last: not other.startswith(text[: last + 1]))

    def _stop(self, text: str) -> int:
        """A model stops at the token that ends its turn, and never writes the line break after it."""
        trimmed = text.rstrip()
        return len(trimmed if trimmed.endswith(self._specials) else text)

    @cached_property
    def _asks(self) -> bool:
        try:
            return self._render(_QUESTION, None, asking=True) != self._render(_QUESTION, None, asking=False)
        except BadRecord:
            return True

    def _render(self, messages: Sequence[Message], tools: Sequence[Any] | None, asking: bool) -> str:
        try:
            text = (self._tokenizer.template or self._plain)(messages, tools, asking)
        except Exception as error:  # A Jinja template can raise any exception.
            raise BadRecord(f"the chat template refuses the record: {str(error).strip().rstrip('.')}") from None
        check_characters(text, "the record")
        return text

    def _plain(self, messages: Sequence[Message], tools: Sequence[Any] | None, asking: bool) -> str:
        """The layout for a model without a chat template."""
        parts = [_listed(tools)] if tools else []
        for message in messages:
            calls = json.dumps(message["tool_calls"], ensure_ascii=False) if message.get("tool_calls") else ""
            end = self._tokenizer.end if message["role"] == "assistant" else "\n\n"
            parts.append(f"{message['role'].capitalize()}: {message['content']}{calls}{end}")
        return "".join(parts) + "Assistant:" * asking


def _listed(tools: Sequence[Any]) -> str:
    return f"Tools: {json.dumps(tools, ensure_ascii=False)}\n\n"


def _without(message: Message, key: str) -> Message:
    return {name: value for name, value in message.items() if name != key}


def _holds(text: str, value: Any) -> bool:
    """Whether `text` has every string in `value`: as it is, as JSON, or at least each of its words."""
    if isinstance(value, dict):
        return all(_holds(text, inner) for key, inner in value.items() if key not in _NOT_TEXT)
    if isinstance(value, list):
        return all(_holds(text, inner) for inner in value)
    if not isinstance(value, str) or value.strip() in text:
        return True
    if any(json.dumps(value, ensure_ascii=escaped)[1:-1] in text for escaped in (False, True)):
        return True
    return set(_WORD.findall(value)) <= set(_WORD.findall(text))
