"""Quantized attention maps of one input, and their encoding for the attention viewer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, Self

import numpy as np

from cutaway.report.page import decode_array, decode_image_data_url, encode_array, encode_jpeg_data_url
from cutaway.report.style import IMAGE_COLORSCALE, IMAGE_OUTLINE_COLOR, SEQUENTIAL_COLORSCALE, TARGET_COLOR

MASKED_KEY_CODE = 255  # any other code is 254 * sqrt(weight / the map's maximum)
ColorScaleName = Literal["linear", "log", "fit"]


@dataclass(frozen=True)
class AttentionMaps:
    """The attention of several heads on one input, at one byte for each weight.

    Attributes:
        name: The text, or the image's name.
        codes: (head, query, key) bytes. See `MASKED_KEY_CODE`.
        maxima: (head,) the weight that the largest code stands for.
        queries: The position of each stored query.
        tokens: The text's tokens, or the names of the image's tokens that precede its patches.
        length: The number of tokens of a text whose maps are truncated.
        second_start: The position at which the second text of a pair starts.
        grid: The (rows, columns) of an image's patches.
        picture: The (height, width, 3) pixels that the patches cover.
    """

    name: str
    codes: np.ndarray
    maxima: np.ndarray
    queries: Sequence[int]
    tokens: Sequence[str]
    length: int | None = None
    second_start: int | None = None
    grid: Sequence[int] | None = None
    picture: np.ndarray | None = None

    def decode_weights(self, head_index: int) -> np.ndarray:
        """Returns one head's (query, key) weights. A masked key's is NaN."""
        codes = self.codes[head_index]
        weights = self.maxima[head_index] * (codes / (MASKED_KEY_CODE - 1)) ** 2
        return np.where(codes == MASKED_KEY_CODE, np.nan, weights)

    def build_payload(self) -> dict[str, Any]:
        image_fields = {}
        if self.picture is not None:
            image_fields = {"picture": encode_jpeg_data_url(self.picture), "prefix": len(self.tokens)}
        arrays = {"codes": encode_array(self.codes), "maxima": self.maxima.tolist(), "keyCount": self.codes.shape[-1]}
        return vars(self) | arrays | image_fields

    @classmethod
    def from_payload(cls, payload: Mapping[str, Any]) -> Self:
        """Inverts `build_payload`."""
        codes = decode_array(payload["codes"], np.uint8).reshape(len(payload["maxima"]), -1, payload["keyCount"])
        picture = payload["picture"] and np.asarray(decode_image_data_url(payload["picture"]))
        arrays: dict[str, Any] = {"codes": codes, "maxima": np.array(payload["maxima"]), "picture": picture}
        return cls(**{field.name: payload[field.name] for field in fields(cls)} | arrays)


def choose_color_scale(maps: AttentionMaps) -> ColorScaleName:
    """Returns the default scale. Attention is spread over hundreds of patches, so images need a logarithmic one."""
    return "log" if maps.grid else "linear"


def build_attention_payload(
    inputs: Sequence[AttentionMaps],
    heads: Sequence[Sequence[int]],
    *,
    rollout_layers: Sequence[int] = (),
    scale: ColorScaleName | None = None,
    query: int | None = None,
    is_grouped_by_layer: bool = False,
) -> dict[str, Any]:
    """Returns the JSON-serializable `Section.payload` of the widget "attention_view".

    Args:
        inputs: The maps of each input: those of `heads`, then those of `rollout_layers`.
        heads: The (layer, head) of each map.
        rollout_layers: The last layer of each attention rollout.
        scale: The initial color scale.
        query: The position of the initially pinned query.
        is_grouped_by_layer: Show one layer at a time.
    """
    return {
        "inputs": [maps.build_payload() for maps in inputs],
        "titles": format_map_titles(heads, rollout_layers),
        "layers": [*(int(layer) for layer, _ in heads), *rollout_layers],
        "isGroupedByLayer": is_grouped_by_layer,
        "scale": scale or next(map(choose_color_scale, inputs), None),
        "query": query,
        "colors": {
            "text": SEQUENTIAL_COLORSCALE,
            "image": IMAGE_COLORSCALE,
            "target": TARGET_COLOR,
            "image_target": IMAGE_OUTLINE_COLOR,
        },
    }


def format_map_titles(heads: Sequence[Sequence[int]], rollout_layers: Sequence[int] = ()) -> list[str]:
    return [*(f"head {layer}.{head}" for layer, head in heads), *(f"rollout 0-{layer}" for layer in rollout_layers)]
