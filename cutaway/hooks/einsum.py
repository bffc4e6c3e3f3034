"""Works out which axes of an attention einsum are the batch, the heads, the queries and the keys."""

from collections.abc import Callable, Sequence

Axes = tuple[int, ...]
ELLIPSIS_LABELS = "0123456789"


class Einsum:
    """The labels of an einsum of two activations.

    The `order_` methods return permutations to (batch, head, row, column), without the head if the heads are merged
    into the batch. A permutation is empty for a tensor that does not have those axes.

    Args:
        equation: The einsum's equation.
        shapes: The shapes of its operands.
        batch_size: The batch size of the trace.
        find_doubled_shapes: Returns the shapes for a doubled batch. Called only if sizes do not identify the batch.
    """

    def __init__(
        self, equation: str, shapes: Sequence[Axes], batch_size: int, find_doubled_shapes: Callable[[], Sequence[Axes]]
    ) -> None:
        inputs, _, output = equation.replace(" ", "").partition("->")
        terms = inputs.split(",")
        widths = [len(shape) - len(term) + 3 if "..." in term else 0 for term, shape in zip(terms, shapes, strict=True)]
        self.operands = [
            term.replace("...", ELLIPSIS_LABELS[10 - width :]) for term, width in zip(terms, widths, strict=True)
        ]
        self.output = output.replace("...", ELLIPSIS_LABELS[10 - max(widths) :])
        self.shapes, self.batch_size, self.find_doubled_shapes = shapes, batch_size, find_doubled_shapes
        self.sizes = self._map_sizes(shapes)

    def order_value_axes(self, pattern_index: int, token_count: int) -> list[Axes]:
        """Returns the permutations of the pattern, the values and the output, for the product of the first two."""
        pattern, value = self.operands[pattern_index], self.operands[1 - pattern_index]
        keys = [label for label in pattern if label in value and label not in self.output]
        channels = [label for label in value if label not in pattern]
        if (
            len(keys) != 1
            or len(channels) != 1
            or not (roles := self._order_roles(pattern, keys[0], value, token_count))
        ):
            return []
        leading, query, key, channel = roles[:-2], roles[-2], keys[0], channels[0]
        return [
            permute_labels(pattern, roles),
            permute_labels(value, leading + key + channel),
            permute_labels(self.output, leading + query + channel),
        ]

    def order_score_axes(self, key_axis: int, token_count: int) -> tuple[int, list[Axes]]:
        """Returns the index of the query operand, and the permutations of the scores, the queries and the keys."""
        key = self.output[key_axis] if self.output else ""
        query_index = int(key in self.operands[0])
        queries, keys = self.operands[query_index], self.operands[1 - query_index]
        channels = [label for label in queries if label not in self.output]
        if (
            key in queries
            or len(channels) != 1
            or not (roles := self._order_roles(self.output, key, keys, token_count))
        ):
            return 0, []
        leading, query, channel = roles[:-2], roles[-2], channels[0]
        return query_index, [
            permute_labels(self.output, roles),
            permute_labels(queries, leading + query + channel),
            permute_labels(keys, leading + key + channel),
        ]

    def _order_roles(self, pattern: str, key: str, key_operand: str, token_count: int) -> str:
        """Returns the labels of `pattern` as batch, head (if there is one), query and key; or "" if they are not."""
        queries = [label for label in pattern if label not in key_operand and self.sizes[label] == token_count]
        if not queries or self.sizes[key] != token_count or len(pattern) not in (3, 4):
            return ""
        leading = [label for label in pattern if label not in (queries[-1], key)]
        if len(leading) == 2 and self.sizes[leading[0]] == self.sizes[leading[1]]:
            doubled_sizes = self._map_sizes(self.find_doubled_shapes())
            leading.sort(key=lambda label: doubled_sizes[label] == self.sizes[label])
        else:
            leading.sort(key=lambda label: self.sizes[label] != self.batch_size)
        return "".join([*leading, queries[-1], key])

    def _map_sizes(self, shapes: Sequence[Axes]) -> dict[str, int]:
        pairs = (
            pair for term, shape in zip(self.operands, shapes, strict=True) for pair in zip(term, shape, strict=True)
        )
        return dict(sorted(pairs, key=lambda pair: pair[1]))  # the larger size wins over a broadcast 1


def permute_labels(labels: str, order: str) -> Axes:
    """Returns the permutation that puts `labels` in `order`, or () if they are not the same labels."""
    return tuple(map(labels.index, order)) if sorted(labels) == sorted(order) else ()
