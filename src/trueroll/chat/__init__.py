"""Text as a view of token ids: the tokenizer, chat templates, the splice and reply parsers."""

from trueroll.chat.text import TextStream, add_text, with_text
from trueroll.chat.tokenizer import Tokenizer

__all__ = ["TextStream", "Tokenizer", "add_text", "with_text"]
