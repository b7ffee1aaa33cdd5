"""Converts between text and tokens, whole or as a stream."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from texpr.models import chat, tokenizer
from texpr.models.checkpoint import Checkpoint

_REPLACEMENT = "\ufffd"
_ESCAPED_BYTES = dict.fromkeys(range(0xDC80, 0xDD00), _REPLACEMENT)  # what "surrogateescape" makes of invalid bytes


class Text:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        loaded, self._special_tokens = tokenizer.load(checkpoint)
        self._tokenizer: Any = getattr(loaded, "compile", lambda: loaded)()  # a step since tokenizers 1
        self._byte_tokens = [self._tokenizer.token_to_id(f"<0x{byte:02X}>") for byte in range(256)]
        has_bytes = None not in self._byte_tokens[0x80:]
        self._bytes = {token: byte for byte, token in enumerate(self._byte_tokens) if has_bytes}

    def encode(self, text: str, special: bool = True) -> list[int]:
        valid = text.encode(errors="replace").decode()
        return list(self._tokenizer.encode(valid, add_special_tokens=special).ids)

    def chat(self, messages: chat.Messages) -> list[int]:
        """Returns the tokens of a conversation. The template writes any BOS token, so the tokenizer adds none."""
        return self.encode(chat.render(self._checkpoint, messages, self._special_tokens), special=False)

    def decode(self, tokens: Sequence[int]) -> str:
        """Returns the text without its special tokens, and with U+FFFD for bytes that are not UTF-8.

        The library would replace a whole run of byte-fallback tokens if one of them is invalid, valid characters
        included, so the invalid ones are replaced first.
        """
        valid: list[int] = []
        for are_bytes, run in itertools.groupby(filter(self._is_text, tokens), self._bytes.__contains__):
            if are_bytes:
                text = bytes(self._bytes[token] for token in run).decode(errors="surrogateescape")
                valid += [self._byte_tokens[byte] for byte in text.translate(_ESCAPED_BYTES).encode()]
            else:
                valid += run
        return str(self._tokenizer.decode(valid))

    def _is_text(self, token: int) -> bool:
        """Returns False for a special token, and for an id that pads the model's vocabulary."""
        decode = self._tokenizer.decode
        is_known = self._tokenizer.id_to_token(token) is not None
        return is_known and decode([token], skip_special_tokens=True) == decode([token], skip_special_tokens=False)

    def stream(self, before: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """Yields the text that `tokens` add to `before`, each piece as soon as its last character is whole.

        The library's DecodeStream does not serve: it raises on an invalid byte, drops an unfinished last character,
        and repeats a prompt that ends in one.
        """
        context, pending = list(before), []
        for token in tokens:
            pending.append(token)
            if (piece := self._added(context, pending)) and not piece.endswith(_REPLACEMENT):
                context, pending = pending, []
                yield piece
        if pending and (piece := self._added(context, pending)):
            yield piece

    def _added(self, context: list[int], new: list[int]) -> str:
        """Decodes `new` after `context`, which decides its leading space and may hold its first bytes."""
        shown, whole = self.decode(context), self.decode(context + new)
        same = next((n for n, (old, now) in enumerate(zip(shown, whole)) if old != now), len(shown))
        return whole[same:]
