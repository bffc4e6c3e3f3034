"""A reference implementation of the head scores, which loops over texts and query positions."""

from collections import defaultdict

import numpy as np
import torch


def list_target_keys(pattern, ids, special_mask, query):
    if pattern == "broadcast":
        sink_keys = [key for key, is_special in enumerate(special_mask) if is_special] or [0]
        return [] if query in sink_keys else sink_keys
    rules = {
        "association": lambda key: key != query and ids[key] == ids[query],
        "local": lambda key: 1 <= abs(key - query) <= 2,
        "previous": lambda key: key == query - 1,
        "next": lambda key: key == query + 1,
        "induction": lambda key: 0 <= key - 1 < query and ids[key - 1] == ids[query],
    }
    return [key for key in range(len(ids)) if not special_mask[key] and rules[pattern](key)]


def compute_reference_head_scores(module, tokenizer, texts):
    """Returns {(layer, head, pattern): (score, chance)}, from the attentions of an eager transformers model."""
    sums = defaultdict(lambda: [0.0, 0.0, 0])
    for text in texts:
        ids = tokenizer(text)["input_ids"]
        special_mask = [token in tokenizer.all_special_ids for token in ids]
        with torch.no_grad():
            attentions = module(torch.tensor([ids]), output_attentions=True).attentions
        for layer, attention in enumerate(batch[0].double().numpy() for batch in attentions):
            for query in (query for query in range(len(ids)) if not special_mask[query]):
                visible_keys = set(np.flatnonzero(attention[:, query].sum(0) > 0))
                for pattern in ("association", "local", "previous", "next", "induction", "broadcast"):
                    if keys := [
                        key for key in list_target_keys(pattern, ids, special_mask, query) if key in visible_keys
                    ]:
                        total = sums[layer, pattern]
                        total[0] += attention[:, query, keys].sum(1)
                        total[1] += len(keys) / len(visible_keys)
                        total[2] += 1
    return {
        (layer, head, pattern): (score / query_count, chance / query_count)
        for (layer, pattern), (scores, chance, query_count) in sums.items()
        for head, score in enumerate(scores)
    }


def assert_same_scores(table, expected, tolerance=1e-4):
    scored_rows = table.dropna(subset="score").set_index(["layer", "head", "pattern"])
    assert set(scored_rows.index) == set(expected)
    actual = scored_rows.loc[list(expected), ["score", "chance"]].to_numpy()
    np.testing.assert_allclose(actual, list(expected.values()), atol=tolerance, rtol=0)
