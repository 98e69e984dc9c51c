"""Text as a view of token ids: the tokenizer, chat templates, the splice and reply parsers."""

from trueroll.chat.forcing import call_grammar
from trueroll.chat.parser import ReplyParser, parse_reply
from trueroll.chat.splice import ReasoningPolicy, Spliced, next_prompt
from trueroll.chat.text import TextStream, add_text
from trueroll.chat.tokenizer import Tokenizer

__all__ = ["Tokenizer", "next_prompt"]  # What the manual shows. The rest is for trueroll's other packages.
