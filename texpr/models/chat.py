"""Renders a conversation with a model's chat template, as transformers does."""

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from texpr.errors import InvalidType, InvalidValue, ParseError, TexprError, Unavailable, Unsupported
from texpr.models.checkpoint import INSTALL, Checkpoint

Messages = Sequence[Mapping[str, Any]]


def render(checkpoint: Checkpoint, messages: Messages, special_tokens: Mapping[str, str]) -> str:
    """Returns the text of `messages`, followed by the opening of the assistant's answer."""
    environment, source = _environment(), _default_template(checkpoint)
    variables = {"messages": [*map(_normalized, messages)], "tools": None, "documents": None, **special_tokens}
    try:
        return str(environment.from_string(source).render(variables, add_generation_prompt=True))
    except TexprError:
        raise
    except Exception as error:  # a template is a program, so it can raise anything
        raise ParseError(f"the chat template of {checkpoint.name} failed: {error}") from None


def _default_template(checkpoint: Checkpoint) -> str:
    """Returns the template named "default". One in a file of its own overrides the one in the tokenizer's config."""
    for name in ("additional_chat_templates/default.jinja", "chat_template.jinja"):
        if (path := checkpoint.file(name)) is not None:
            try:
                return path.read_text(encoding="utf-8")
            except UnicodeDecodeError as error:
                raise ParseError(f"{path} is not UTF-8: {error}") from None
    template = checkpoint.json("tokenizer_config.json").get("chat_template")
    if isinstance(template, list):
        template = {entry.get("name"): entry.get("template") for entry in template if isinstance(entry, dict)}
    if isinstance(template, dict):
        template = template.get("default")
    if not isinstance(template, str):
        raise Unsupported(f"{checkpoint.name} has no chat template, or none named default")
    return template


def _normalized(message: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the fields that are None, and gives any reasoning both of the names that templates read."""
    if not isinstance(message, Mapping):
        raise InvalidType(f"a chat message must be a dict with a role and content, not {message!r}")
    fields = {name: value for name, value in message.items() if value is not None}
    for name in ("reasoning_content", "thinking", "reasoning"):
        if name in fields:
            return {"thinking": fields[name]} | fields | {"reasoning_content": fields[name]}
    return fields


def _environment() -> Any:
    try:
        from jinja2 import ext, nodes, sandbox
    except ImportError:
        raise Unavailable(f"a chat template needs {INSTALL}") from None

    class Generation(ext.Extension):
        """A `generation` block marks the assistant's text for training, so here it only renders its body."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> nodes.Node:
            parser.stream.skip()
            return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=datetime.datetime.now().strftime)
    return environment


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Replaces Jinja's filter, which sorts keys, escapes HTML, and makes `+` escape the text beside it."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise InvalidValue(f"the chat template says: {message}")
