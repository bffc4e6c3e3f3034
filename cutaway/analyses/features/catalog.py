"""Stores what the report needs to show any channel, within a size limit: token spans, or thumbnails of images."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from cutaway.analyses.features.activations import CONTEXT_TOKENS_AFTER, CONTEXT_TOKENS_BEFORE
from cutaway.analyses.features.browser import select_catalog_hits
from cutaway.analyses.features.images import make_thumbnail
from cutaway.data.batching import InputDataset
from cutaway.data.texts import TextDataset
from cutaway.models.model import Model
from cutaway.report.page import encode_jpeg_data_url

MAX_THUMBNAILS = 400


def build_span_catalog(texts: TextDataset, hits: pd.DataFrame, layer_stats: Mapping[int, Any]) -> dict[str, Any]:
    """Returns the tokens around each of the catalog's hits, and their activations in 255ths of the hit's.

    A token is an index into "catalog_vocabulary", or -1 beyond the ends of its text.
    """
    hits = select_catalog_hits(hits)
    input_indices, input_rows = np.unique(hits.input, return_inverse=True)
    padding = (CONTEXT_TOKENS_BEFORE, CONTEXT_TOKENS_AFTER)
    padded_texts = [np.pad(texts.token_rows[index][0], padding, constant_values=-1) for index in input_indices]
    starts = np.cumsum([0, *map(len, padded_texts)])[input_rows] + hits.position.to_numpy()
    token_ids = np.concatenate(padded_texts)[starts[:, None] + np.arange(sum(padding) + 1)]
    vocabulary = np.unique(token_ids[token_ids >= 0])
    spans = np.concatenate(
        [
            layer_stats[layer]["hits"]["span"].numpy()[rows["rank"], rows.channel]
            for layer, rows in hits.groupby("layer", sort=False)
        ]
    )
    fractions = np.nan_to_num(spans / hits.activation.clip(lower=1e-12).to_numpy()[:, None]).clip(0, 1)
    return {
        "catalog_vocabulary": decode_vocabulary(texts, vocabulary),
        "catalog_tokens": np.where(token_ids < 0, -1, np.searchsorted(vocabulary, token_ids)).astype("<i4"),
        "catalog_levels": (255 * fractions).round().astype(np.uint8),
        "catalog_peak": CONTEXT_TOKENS_BEFORE,
    }


def decode_vocabulary(texts: TextDataset, token_ids: np.ndarray) -> list[str]:
    return replace(texts, token_rows=[token_ids[None]]).decode_tokens(0)


def build_thumbnail_catalog(model: Model, data: InputDataset, hits: pd.DataFrame) -> dict[str, Any]:
    """Returns thumbnails of the images that occur most often in the catalog's hits, by input index."""
    assert model.vision
    input_indices = select_catalog_hits(hits).input.value_counts().index[:MAX_THUMBNAILS].tolist()
    thumbnails = {}
    for batch in data.iter_batches(data.make_batch_indices(indices=sorted(input_indices))):
        for index, pixels in zip(batch.index, batch.inputs["pixel_values"], strict=True):
            image = Image.fromarray(model.vision.denormalize_image(pixels))
            thumbnails[str(index)] = encode_jpeg_data_url(np.asarray(make_thumbnail(image)))
    return {"catalog_thumbnails": thumbnails, "catalog_image_size": image.size}
