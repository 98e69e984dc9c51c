"""A model's vocabulary together with its chat template."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from trueroll.chat.formats import merges_reasoning
from trueroll.chat.images import messages_with_images, outline_messages
from trueroll.chat.loading import load
from trueroll.chat.notations import has_unknown_notation
from trueroll.chat.template import ChatTemplate, Conversation
from trueroll.chat.vocabulary import Vocabulary
from trueroll.chat.warnings import WARNINGS
from trueroll.core import Image, ModelError, Prompt, RequestError
from trueroll.core.messages import Message, Tools, check_tools, images_of
from trueroll.host.model_files import ModelFiles, read_text
from trueroll.vision import ImageLimits, ImageProcessor, takes_no_images

logger = logging.getLogger(__name__)

_RESERVED = ("messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template")


class Tokenizer(Vocabulary):
    """Thread-safe. Messages are OpenAI chat messages, and tools are in chat form."""

    def __init__(
        self,
        files: ModelFiles,
        chat_template: str | Path | None,
        parse_control_tokens: bool,
        trust_remote_code: bool = False,
    ) -> None:
        config = files.read_json("tokenizer_config.json")
        loaded = load(files, config, trust_remote_code)
        super().__init__(loaded)
        self.name = files.name
        self._class_name = config.get("tokenizer_class") or "PreTrainedTokenizerFast"
        self.parse_control_tokens = parse_control_tokens
        own_eos = () if self.eos_token_id is None else (self.eos_token_id,)
        self.stop_ids = frozenset((*files.stated_eos_ids(), *own_eos))  # Ids on which the model ends a turn.
        own = chat_template is None
        self.response_template: dict[str, Any] | None = config.get("response_template") if own else None
        self.image_processor = ImageProcessor.load(files)  # None if the model takes no images.
        placeholder_ids = self.image_processor.placeholder_ids if self.image_processor else ()
        placeholders = [self.token_text(token) for token in placeholder_ids]
        if chat_template is None:
            sources = _own_templates(files, config)
            if self.image_processor and (of_processor := _processor_template(files)):
                # As in vLLM. Qwen2.5-VL's processor knows only of images, and its tokenizer only of tools.
                if sources.get("default", of_processor) != of_processor:
                    sources.setdefault("tool_use", sources["default"])
                sources["default"] = of_processor
        else:
            sources = _given_template(chat_template)
        self._templates = {
            name: ChatTemplate(
                source, self, parse_control_tokens, _own_renderer(loaded.pretrained), placeholders
            )
            for name, source in sources.items()
            if name in ("default", "tool_use")
        }
        self._warned: set[str] = set()

    @classmethod
    def load(
        cls,
        model: str | Path,
        chat_template: str | Path | None = None,
        parse_control_tokens: bool = False,
        trust_remote_code: bool = False,
    ) -> Self:
        """`model` is a Hugging Face name or a folder; `chat_template` is a Jinja file, or Jinja itself.

        `trust_remote_code` lets a tokenizer that comes as Python code with the model run.
        """
        return cls(ModelFiles(model).of_tokenizer(), chat_template, parse_control_tokens, trust_remote_code)

    def template(self, tools: Tools = None) -> ChatTemplate:
        found = self._templates.get("tool_use" if tools else "default") or self._templates.get("default")
        if found is None:
            raise RequestError(
                f"The model {self.name!r} has no chat template. Give --chat-template, or send text or ids.",
                "messages",
            )
        return found

    def description(self) -> dict[str, Any]:
        """The special tokens and the chat template in use, under their names in tokenizer_config.json."""
        template = self._templates.get("default")
        return {
            "tokenizer_class": self._class_name,
            **dict.fromkeys(("bos_token", "eos_token", "unk_token", "pad_token")),
            **self.named_tokens,
            "chat_template": None if template is None else template.source,
        }

    def render(self, messages: Sequence[Any], tools: Tools = None, **options: Any) -> list[int]:
        """The prompt's ids, as transformers' apply_chat_template gives them. Options: see `conversation`."""
        return list(self.prompt(messages, tools, **options).token_ids)

    def prompt(self, messages: Sequence[Any], tools: Tools = None, **options: Any) -> Prompt:
        """The ids of `render`, with the place of each image among them."""
        return self.encode_conversation(self.conversation(messages, tools, **options))

    def encode_conversation(self, conversation: Conversation) -> Prompt:
        ids = self.encode(conversation.text(), add_special_tokens=False)
        return self.expand(ids, images_of(conversation.messages) if conversation.has_images else ())

    def expand(self, rendered_ids: Sequence[int], images: Sequence[Image], offset: int = 0) -> Prompt:
        """A template's ids, with each placeholder expanded. `offset` is added to the spans."""
        if not images:
            return Prompt(rendered_ids)
        processor = self.require_image_processor()
        if (shown := rendered_ids.count(processor.placeholder_id)) != len(images):
            raise RequestError(
                f"The chat template writes {shown} image placeholder(s) for {len(images)} image(s). Send the "
                "images in user messages, or give --chat-template with one that shows them all.",
                "messages",
            )
        return processor.expand(rendered_ids, images, offset)

    def require_image_processor(self, where: str = "messages") -> ImageProcessor:
        if self.image_processor is None:
            raise takes_no_images(self.name, where)
        return self.image_processor

    def conversation(
        self,
        messages: Sequence[Any],
        tools: Tools = None,
        *,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        image_limits: ImageLimits | None = None,
    ) -> Conversation:
        """Check a request for a prompt. add_generation_prompt is on unless the last message is continued.

        This blocks while it fetches and decodes the messages' images.
        """
        (read, sources), tools = outline_messages(messages), check_tools(tools)
        self.check_length(sum(len(part) for message in read for part in message.texts))
        if has_images := bool(images_of(read)):
            self.require_image_processor()
        if sources:
            read = messages_with_images(messages, sources, image_limits or ImageLimits())
        if continue_final_message and add_generation_prompt:
            raise RequestError(
                "continue_final_message needs add_generation_prompt to be false.", "continue_final_message"
            )
        variables = {} if chat_template_kwargs is None else chat_template_kwargs
        if not isinstance(variables, Mapping) or not variables.keys().isdisjoint(_RESERVED):
            raise RequestError(
                f"chat_template_kwargs must be an object, and may not set {', '.join(_RESERVED)}.",
                "chat_template_kwargs",
            )
        template = self.template(tools)
        if any(message.role == "tool" for message in read) and template.ignores_tool_results:
            raise RequestError(
                "The chat template leaves out tool messages, so the model would not see these results. Send "
                "them as user messages, or give --chat-template with one that supports tools.",
                "messages",
            )
        generate = not continue_final_message and add_generation_prompt is not False
        warnings = self._warnings(template, read, tools)
        return Conversation(
            template, read, tools, variables, generate, continue_final_message, warnings, has_images
        )

    def _warnings(self, template: ChatTemplate, messages: Sequence[Message], tools: Tools) -> tuple[str, ...]:
        """Names for what is lost of this conversation or its reply. Each is logged once."""
        found = []
        if tools and template.ignores_tools:
            found.append("template_ignores_tools")
        if template.folds_system(messages):
            found.append("system_folded")
        if tools and has_unknown_notation(template) and not self.response_template:
            found.append("calls_not_parsed")
        if not self.response_template and merges_reasoning(template):
            found.append("reasoning_not_parsed")
        self.log_once(found)
        return tuple(found)

    def log_once(self, warnings: Iterable[str]) -> None:
        for name in warnings:
            if name not in self._warned:
                self._warned.add(name)
                logger.warning("%s: %s", name, WARNINGS[name])


def _own_renderer(pretrained: Any) -> Callable[..., str] | None:
    """A model's own code may prepare what the template is shown, as Kimi's does with tools."""
    apply = getattr(pretrained, "apply_chat_template", None)
    return None if apply is None or apply.__module__.startswith("transformers.") else apply


def _own_templates(files: ModelFiles, config: Mapping[str, Any]) -> dict[str, str]:
    if path := files.find("chat_template.jinja"):
        for_tools = files.find("additional_chat_templates/tool_use.jinja")
        return {"default": _read(path)} | ({"tool_use": _read(for_tools)} if for_tools else {})
    entry = config.get("chat_template") or []
    try:
        named = [{"name": "default", "template": entry}] if isinstance(entry, str) else entry
        return {template["name"]: "" + template["template"] for template in named}
    except (TypeError, KeyError):
        raise ModelError(
            f"chat_template in the tokenizer_config.json of {files.name!r} is neither Jinja nor a list of "
            "named templates. Repair it or give --chat-template."
        ) from None


def _processor_template(files: ModelFiles) -> str | None:
    if files.find("chat_template.jinja"):  # That file serves the tokenizer and the processor alike.
        return None
    source = files.read_json("chat_template.json").get("chat_template")
    if not isinstance(source, str | None):
        raise ModelError(
            f"chat_template in the chat_template.json of {files.name!r} is not Jinja. Repair it or give "
            "--chat-template."
        )
    return source


def _given_template(template: str | Path) -> dict[str, str]:
    inline = isinstance(template, str) and ("{{" in template or "{%" in template)
    return {"default": str(template) if inline else _read(Path(template).expanduser())}


def _read(path: Path) -> str:
    try:
        source = read_text(path)  # Jinja itself reads any line ending as a newline.
    except (OSError, ValueError) as error:
        raise ModelError(
            f"Cannot read the chat template {path}: {error}. Give a Jinja file in UTF-8."
        ) from None
    if "{{" not in source:
        raise ModelError(f"{path} is not a chat template: it prints nothing. Give a Jinja file.")
    return source
