"""Lays out a conversation as the model sees it, and finds the answers in that text.

Few chat templates mark their answers, so the template is asked: an answer is what it adds to the conversation before
it. Some rewrite earlier turns, to drop their reasoning for one. A conversation then makes several examples, so that
each answer follows the text that it would follow in use.
"""

from __future__ import annotations

import bisect
import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from naught.train.data.records import BadRecord, Chat, Message, check_characters
from naught.train.data.tokenizer import Example, Tokenizer

_QUESTION = [{"role": "user", "content": "?"}]
_STAND_IN = {"role": "assistant", "content": "\ue000"}  # No answer begins with this character.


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

    def examples(self, chat: Chat, most_characters: int) -> Iterator[Example]:
        """Yield the examples of a conversation, up to the first answer that begins beyond `most_characters`."""
        if chat.continues and self._tokenizer.template is None:
            prompt, completion = (message["content"] for message in chat.messages)
            text = prompt + completion + self._tokenizer.end
            yield Example(text, [(len(prompt), len(text))])
            return
        current = Example("", [])
        for index in chat.answers:
            text = self._render(chat.messages[: index + 1], chat.tools, asking=False)
            start, stop = self._start(chat, index, text), self._stop(text)
            ending = chat.messages[index]["content"].rsplit(maxsplit=1)[-1:]
            if stop <= start or not all(word in text[start:] for word in ending):
                raise BadRecord(f"the chat template leaves out message {index + 1}, an answer")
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
        parts = [f"Tools: {json.dumps(tools, ensure_ascii=False)}\n\n"] if tools else []
        for message in messages:
            calls = json.dumps(message["tool_calls"], ensure_ascii=False) if message.get("tool_calls") else ""
            end = self._tokenizer.end if message["role"] == "assistant" else "\n\n"
            parts.append(f"{message['role'].capitalize()}: {message['content']}{calls}{end}")
        return "".join(parts) + "Assistant:" * asking
