"""Turns a conversation into tokens, with the checkpoint's own chat template."""

import datetime
import json
import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2.sandbox
from tokenizers import CompiledTokenizer

from ..errors import BadRequest
from .hub import Checkpoint

_MARK = uuid.uuid4().hex
"""It goes inside a special token that a message spells out, to tell it from the template's own."""


class ChatFormat:
    """A template is rendered as `transformers` renders it, in Jinja's sandbox."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: CompiledTokenizer) -> None:
        settings = checkpoint.read("tokenizer_config.json", dict[str, Any], {})
        self.named_tokens = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens.items()
        self._special = {token.content: id_ for id_, token in added if token.special}
        longest_first = sorted(self._special, key=len, reverse=True)
        self._any_special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        source = settings.get("chat_template")
        if checkpoint.has("chat_template.jinja"):
            source = checkpoint.text("chat_template.jinja")
        elif isinstance(source, list):
            source = {each["name"]: each["template"] for each in source}.get("default")
        try:
            self.template = _environment().from_string(source) if source else None
        except jinja2.TemplateSyntaxError as error:
            raise checkpoint.refusal(f"its chat template is not valid ({error})") from None

    def tokenize(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """A "<|im_end|>" in a message is only text, so a user cannot forge a turn."""
        assert self.template is not None
        marked = [{key: self._marked(text) for key, text in each.items()} for each in messages]
        text = self.template.render(
            messages=marked, add_generation_prompt=True, **self.named_tokens
        )
        if _MARK not in text:  # whole, since some tokenizers treat the start of a text specially
            return self._tokenizer.encode(text, add_special_tokens=False).ids
        ids = []
        for i, part in enumerate(self._any_special.split(text)):
            ids += [self._special[part]] if i % 2 else self._as_text(part.replace(_MARK, ""))
        return ids

    def _marked(self, text: str) -> str:
        return self._any_special.sub(lambda found: found[0][0] + _MARK + found[0][1:], text)

    def _as_text(self, text: str) -> list[int]:
        options = {"add_special_tokens": False, "encode_special_tokens": True}
        return self._tokenizer.encode(text, **options).ids  # type: ignore[arg-type]


def _environment() -> jinja2.Environment:
    def refuse(message: str) -> NoReturn:
        raise BadRequest(f"the model's chat template refuses these messages: {message}")

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda x, **how: json.dumps(x, **{"ensure_ascii": False} | how)
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return environment
