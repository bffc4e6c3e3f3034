"""Maps the answer to a prompt to one token id or class index."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from cutaway.data.labels import match_labels_by_name
from cutaway.errors import CutawayError, raise_unless

CONTEXT_CHARACTERS = 24  # of a prompt's end, which suffice to tokenize its continuation
ATTACHED_ANSWER_PATTERN = re.compile(r"[\s.,;:!?)\]}%'\u2019\u201d-]")
OPEN_PROMPT_PATTERN = re.compile(r"""([\s(\[{\u201c\u2018/$-]|(^|\s)["'])\Z""")


def attach_answer(prompt: str, answer: str) -> str:
    """Returns the text by which `answer` continues `prompt`: with a space before it, if it is a new word.

    No space is added after a space or an opening bracket, before punctuation, between digits, or in a script that has
    no spaces.
    """
    characters = prompt[-1:] + answer[:1]
    is_attached = (
        ATTACHED_ANSWER_PATTERN.match(answer)
        or OPEN_PROMPT_PATTERN.search(prompt)
        or characters.isdigit()
        or any(unicodedata.east_asian_width(character) in "WF" for character in characters)
    )
    return answer if is_attached else f" {answer}"


class AnswerEncoder:
    """Tokenizes answers in the context of their prompts."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.encode_text = lru_cache(1 << 14)(lambda text: tokenizer.encode(text, add_special_tokens=False))

    def encode_continuation(self, prompt: str, answer: str) -> int:
        """Returns the id of the token by which `answer` continues `prompt`.

        Raises:
            CutawayError: If the answer is not one known token. The message continues "Row N".
        """
        context, continuation = prompt[-CONTEXT_CHARACTERS:], attach_answer(prompt, answer)
        context_ids, all_ids = self.encode_text(context), self.encode_text(context + continuation)
        if all_ids[: len(context_ids)] == context_ids:
            return self._require_one_token(all_ids[len(context_ids) :], answer)
        # The answer would merge with the prompt's last token, but the model can only append to that token.
        answer_ids = self.encode_text(continuation)
        raise_unless(
            self.tokenizer.decode(answer_ids) == continuation and not prompt.endswith(" "),
            f"has the answer {answer!r}, which merges with the end of the prompt into the tokens "
            f"{self.decode_tokens(all_ids[len(context_ids) - 1 :])}. Move that end into the answer.",
        )
        return self._require_one_token(answer_ids, answer)

    def encode_mask_filler(self, prompt: str, answer: str) -> int:
        """Returns the id of the token that `answer` becomes in the position of the mask token of `prompt`."""
        prefix = prompt.partition(self.tokenizer.mask_token)[0]
        if not prefix:
            return self._require_one_token(self.encode_text(answer.strip()), answer)
        return self.encode_continuation(prefix.rstrip(" "), " " * prefix.endswith(" ") + answer.strip())

    def merges_with_trailing_space(self, prompt: str, answer: str) -> bool:
        """Returns whether `prompt` ends in a space that the tokenizer would make a part of the answer's token."""
        context = prompt[-CONTEXT_CHARACTERS:]
        context_ids = self.encode_text(context) if prompt.endswith(" ") else []
        return bool(context_ids) and self.encode_text(context + answer.lstrip(" "))[: len(context_ids)] != context_ids

    def decode_tokens(self, token_ids: Sequence[int]) -> list[str]:
        return [self.tokenizer.decode([token_id]) for token_id in token_ids]

    def _require_one_token(self, token_ids: list[int], answer: str) -> int:
        raise_unless(
            len(token_ids) == 1,
            f"has the answer {answer!r}, which is {len(token_ids)} tokens: {self.decode_tokens(token_ids)}. An answer "
            "must be one token. Choose another, or keep the first token that tells it from the distractor.",
        )
        is_unknown = token_ids[0] == self.tokenizer.unk_token_id and answer.strip() != self.tokenizer.unk_token
        raise_unless(not is_unknown, f"has the answer {answer!r}, which is unknown to the tokenizer.")
        return token_ids[0]


def resolve_class_index(answer: object, class_names: Sequence[str] | None, class_count: int) -> int:
    """Returns the index of the class that `answer` names, or else that it is the number of.

    Raises:
        CutawayError: If there is no such class. The message continues "Row N".
    """
    if isinstance(answer, str):
        label = answer.strip()
        if label in (matches := match_labels_by_name([label], class_names or ())):
            return matches[label]
        answer = int(float(label)) if re.fullmatch(r"\d+(\.0+)?", label) else answer
    if isinstance(answer, int) and 0 <= answer < class_count:
        return int(answer)
    examples = f", or a unique class name such as {class_names[0]!r}" if class_names else ""
    raise CutawayError(f"has the answer {answer!r}. Expected an index from 0 to {class_count - 1}{examples}.")
