"""Presents any object with `encode` and `decode`, such as a tiktoken encoding, as a transformers tokenizer."""

import inspect
from collections.abc import Sequence
from typing import Any

from cutaway.errors import CutawayError, get_error_first_line, raise_unless


class PlainTokenizer:
    """The part of the transformers tokenizer interface that cutaway uses. It adds no tokens to those of `encode`."""

    chat_template = pad_token_id = unk_token_id = eos_token_id = None
    model_max_length = float("inf")

    def __init__(self, encoding: Any) -> None:
        raise_unless(
            all(callable(getattr(encoding, name, None)) for name in ("encode", "decode")),
            f"`tokenizer` must be a name, a directory, or an object with the methods encode and decode, got a "
            f"{type(encoding).__name__}.",
        )
        self.encoding, self.mask_token_id = encoding, getattr(encoding, "mask_token_id", None)
        self.added_tokens_decoder: dict[int, Any] = {}
        special_tokens = getattr(encoding, "special_tokens_set", ())
        # tiktoken rejects a text that contains one of its special tokens, unless they are allowed.
        has_switch = special_tokens and "allowed_special" in inspect.signature(encoding.encode).parameters
        self.encode_options = {"allowed_special": "all"} if has_switch else {}
        self.all_special_ids: list[int] = [
            *getattr(encoding, "all_special_ids", ()),
            *(token_id for token in special_tokens for token_id in self.encode(token)),
        ]

    def __call__(
        self, texts: Any, *, return_offsets_mapping: bool = False, max_length: int | None = None, **_: Any
    ) -> Any:
        """Returns `input_ids`, and optionally `offset_mapping`, for a text or a list of texts."""
        from transformers import BatchEncoding

        items = [texts] if isinstance(texts, str) else texts
        raise_unless(
            all(isinstance(item, str) for item in items),
            "Sentence pairs need a transformers tokenizer, which knows how to join them.",
        )
        fields: dict[str, list[Any]] = {"input_ids": [self.encode(item)[:max_length] for item in items]}
        if return_offsets_mapping:
            fields["offset_mapping"] = list(map(self._find_offsets, items, fields["input_ids"]))
        return BatchEncoding({name: rows[0] for name, rows in fields.items()} if isinstance(texts, str) else fields)

    def encode(self, text: str) -> list[int]:
        try:
            encoded = self.encoding.encode(text, **self.encode_options)
        except Exception as error:  # typically a KeyError for a character outside the vocabulary
            raise CutawayError(
                f"`tokenizer` cannot encode {text[:60]!r}: {type(error).__name__}: {get_error_first_line(error)}. "
                "Pass `data` that its vocabulary covers."
            ) from error
        return [int(token_id) for token_id in getattr(encoded, "ids", encoded)]

    def decode(self, token_ids: Sequence[int]) -> str:
        return self.encoding.decode(list(map(int, token_ids)))

    def convert_ids_to_tokens(self, token_ids: Sequence[int]) -> list[str]:
        return [self.decode([token_id]) for token_id in token_ids]

    def num_special_tokens_to_add(self, pair: bool = False) -> int:
        return 0

    def _find_offsets(self, text: str, token_ids: Sequence[int]) -> list[tuple[int, int]]:
        """Returns each token's span in `text`, by searching for its decoded form. A token not found has no span."""
        offsets, position = [], 0
        for token in self.convert_ids_to_tokens(token_ids):
            start = text.find(token.strip(), position)
            is_next = token.strip() and start >= 0 and not text[position:start].strip()
            offsets.append((start, position := start + len(token.strip())) if is_next else (0, 0))
        return offsets
