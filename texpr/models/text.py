"""Between text and tokens: the tokenizer, the chat template and the tokens that end an answer."""

import datetime
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from texpr.errors import InvalidValue, MissingFile, ParseError, Unavailable, Unsupported
from texpr.models.checkpoint import INSTALL, Checkpoint

_CONTEXT = 8  # tokens before a new one, which decide how it is spelt


class Text:
    def __init__(self, checkpoint: Checkpoint) -> None:
        try:
            from tokenizers import Tokenizer
        except ImportError:
            raise Unavailable(f"reading and writing text needs {INSTALL}") from None
        if not (settings := checkpoint.json("tokenizer.json")):
            raise MissingFile(f"{checkpoint.name} has no tokenizer.json")
        self._checkpoint = checkpoint
        try:
            tokenizer = Tokenizer.from_str(json.dumps(settings | {"padding": None, "truncation": None}))
        except Exception as error:  # it raises nothing narrower
            raise ParseError(f"cannot read the tokenizer of {checkpoint.name}: {error}") from None
        self._tokenizer: Any = getattr(tokenizer, "compile", lambda: tokenizer)()  # a step since tokenizers 1

    def encode(self, text: str, special: bool = True) -> list[int]:
        valid = text.encode(errors="replace").decode()
        return list(self._tokenizer.encode(valid, add_special_tokens=special).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=True))

    def stream(self, before: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """Each piece of text once it is whole: a character may take several tokens."""
        shown, pending = list(before[-_CONTEXT:]), []
        for token in tokens:
            pending.append(token)
            if not (piece := self._after(shown, pending)).endswith("\ufffd"):
                shown, pending = (shown + pending if len(pending) > 1 or not piece else shown[-_CONTEXT:] + pending), []
                yield piece
        if pending:
            yield self._after(shown, pending)

    def _after(self, shown: list[int], new: list[int]) -> str:
        return self.decode(shown + new)[len(self.decode(shown)) :]

    def chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        try:
            from jinja2 import TemplateError
            from jinja2.sandbox import ImmutableSandboxedEnvironment
        except ImportError:
            raise Unavailable(f"a chat template needs {INSTALL}") from None
        settings = self._checkpoint.json("tokenizer_config.json")
        template = settings.get("chat_template")
        if template is None and (file := self._checkpoint.file("chat_template.jinja")):
            template = file.read_text(encoding="utf-8")
        if isinstance(template, list):
            template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
        if not template:
            raise Unsupported(f"{self._checkpoint.name} has no chat template")

        def refuse(message: str) -> NoReturn:
            raise InvalidValue(f"the chat template says: {message}")

        names = {
            k: v["content"] if isinstance(v, dict) else v for k, v in settings.items() if k.endswith("_token") and v
        }
        names |= {"raise_exception": refuse, "strftime_now": datetime.datetime.now().strftime}
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        try:
            text = environment.from_string(template).render(messages=messages, add_generation_prompt=True, **names)
        except TemplateError as error:
            raise ParseError(f"the chat template of {self._checkpoint.name} failed: {error}") from None
        return self.encode(text, special=False)
