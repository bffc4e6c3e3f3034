"""The logit lens of one input: the model's output head, applied to every token after every block."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import pandas as pd
import torch
from torch import Tensor

from cutaway.analyses.attribute_logits.logits import iter_logit_chunks
from cutaway.data.pairs import PairBatch
from cutaway.errors import UnsupportedModelError
from cutaway.evaluation.answers import AnswerScorer
from cutaway.hooks.replay import Variant
from cutaway.hooks.sites import RESID_POST
from cutaway.interventions.block_ablation import list_logit_lens_layers
from cutaway.models.model import Model


def summarize_outputs(model: Model, scorer: AnswerScorer, outputs: Iterable[Tensor], batch: PairBatch) -> Tensor:
    """Returns `summarize_logits` for the rows of all of the model's `outputs`."""
    rows = (model.convert_to_logits(output.flatten(0, -2)) for output in outputs)
    return torch.cat(
        [summarize_logits(model, logits, batch) for logits in iter_logit_chunks(rows, scorer.weight, scorer.bias)]
    )


def summarize_logits(model: Model, logits: Tensor, batch: PairBatch) -> Tensor:
    """Returns, for each row, the top class, its probability, and the answers' probability and best rank."""
    answer_ids, is_answer = batch.answer_ids[0].to(logits.device), (batch.answer_weights[0] > 0).to(logits.device)
    probabilities = logits.sigmoid() if model.task == "multi_label" else logits.softmax(1)
    top_probabilities, top_classes = probabilities.max(1)
    best_logits = logits[:, answer_ids].where(is_answer, -torch.inf).amax(1, keepdim=True)
    ranks = (logits > best_logits).sum(1) + 1 + 0 * top_probabilities  # NaN where the logits are
    return torch.stack([top_classes, top_probabilities, (probabilities[:, answer_ids] * is_answer).sum(1), ranks], 1)


def read_out_image_tokens(model: Model, batch: PairBatch, layers: Sequence[int]) -> Tensor | None:
    """Returns a ViT's (layer, token, class) output if all of its tokens were equal to each one. None for other models.

    That is the output head's prediction from that token, whether the head reads a class token or the patches' mean.
    """
    last_name = f"blocks.{model.depth - 1}.{RESID_POST}"
    with suppress(UnsupportedModelError, RuntimeError, IndexError):  # a head may need the whole grid
        token_count, streams = model.layout.prefix + 1, list[Tensor]()

        def replace_stream(value: Tensor, _: object) -> Tensor:
            return torch.cat([stream.to(value) for stream in streams], 1).transpose(0, 1).expand(-1, token_count, -1)

        recorders = {f"blocks.{layer}.{RESID_POST}": lambda value, _: streams.append(value.clone()) for layer in layers}
        with model.hooks(recorders), model.hooks({last_name: replace_stream}):
            return model(batch.inputs).reshape(len(layers), -1, model.output_shape[-1])
    return None


@torch.no_grad()
def build_lens_tables(
    model: Model,
    scorer: AnswerScorer,
    batch: PairBatch,
    input_tokens: Sequence[str],
    name_classes: Callable[[Sequence[int]], list[str]],
) -> dict[str, pd.DataFrame]:
    """Returns the tables "lens", for every position, and "output_lens", for the model's output alone.

    Args:
        model: The model.
        scorer: Applies its unembedding.
        batch: One input.
        input_tokens: Its tokens, if it is a text.
        name_classes: Returns the text of token ids or class indices.
    """
    layers = [layer for layer in list_logit_lens_layers(model) if layer >= 0]
    model.validate_replay()
    with scorer.defer_unembedding():
        outputs = model.sweep(batch.inputs, [Variant(range(layer + 1)) for layer in reversed(layers)], stack_size=1)
        values = summarize_outputs(model, scorer, outputs, batch).unflatten(0, (len(layers), -1)).flip(0)

    def build_table(values: Tensor, has_positions: bool) -> pd.DataFrame:
        index = pd.MultiIndex.from_product([layers, range(values.shape[1])], names=["layer", "position"])
        columns = ["token", "probability", "answer_probability", "answer_rank"]
        table = pd.DataFrame(values.flatten(0, 1).cpu().double().numpy(), index, columns).reset_index()
        token_ids = table.token.astype(int)
        table["token"] = pd.Series(name_classes(token_ids.tolist())).where(table.probability.notna())
        table = table.assign(token_id=token_ids).astype({"answer_rank": "Int64"})
        return table if has_positions else table.assign(position=pd.array([None] * len(table), "Int64"))

    if batch.output_positions is not None:
        lens = build_table(values, True)
        lens["input_token"] = [input_tokens[position] for position in lens.position]
        return {
            "lens": lens,
            "output_lens": lens[lens.position == int(batch.output_positions[0])].reset_index(drop=True),
        }
    lens = output_lens = build_table(values, False)
    if model.vision and (token_outputs := read_out_image_tokens(model, batch, layers)) is not None:
        token_values = summarize_outputs(model, scorer, [token_outputs], batch)
        lens = build_table(token_values.unflatten(0, (len(layers), -1)), True)
        rows, columns = model.layout.grid
        names = [
            *model.layout.prefix_names,
            *(f"patch {row}, {column}" for row in range(rows) for column in range(columns)),
        ]
        lens["input_token"] = names * len(layers)
    return {"lens": lens, "output_lens": output_lens}
