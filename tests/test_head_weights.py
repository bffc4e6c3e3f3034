import pytest
import tiny
import torch

from cutaway.errors import UnsupportedModelError
from cutaway.hooks.head_weights import apply_rotary_embedding, find_head_weights, hook_attention_inputs
from cutaway.hooks.weight_rows import find_branch_writers, find_embedding_tables, find_untied_unembedding

INPUTS = {"input_ids": torch.randint(4, 99, (2, 12), generator=torch.Generator().manual_seed(0))}
# One family per QKV layout: separate, concatenated with (in, out) weights, interleaved by head, partially rotary,
# and grouped-query.
IS_ROTARY_BY_FAMILY = {"bert": False, "gpt2": False, "gpt_neox": True, "gptj": True, "phi3": True}


def record_attention_pattern(model):
    with model.record("blocks.1.attn.hook_pattern") as cache:
        model(INPUTS)
    return cache["blocks.1.attn.hook_pattern"]


@pytest.mark.parametrize("family", IS_ROTARY_BY_FAMILY)
def test_head_weights_reproduce_pattern_and_writes_affect_no_other_head(family):
    model, layer_inputs = tiny.build_text_model(family), {}
    for bias in (weight for weight in model.module.parameters() if weight.ndim == 1):
        bias.data += 0.1 * torch.randn_like(bias)
    model.module.requires_grad_(False)
    weights = find_head_weights(model, [1])[1]
    assert not any(weight.requires_grad for weight in model.module.parameters())
    assert weights.is_rotary == IS_ROTARY_BY_FAMILY[family]
    with hook_attention_inputs(model, {1: weights}, layer_inputs.__setitem__):
        before = record_attention_pattern(model)
    stream = torch.nn.functional.pad(layer_inputs[1], (0, 1), value=1.0)
    queries, keys = (
        apply_rotary_embedding(stream @ rows[2].read_weights().T, weights.rotation_step)
        for rows in (weights.query_rows, weights.key_rows)
    )
    torch.testing.assert_close(
        (weights.scale * queries @ keys.mT)[:, -1].softmax(-1), before[:, 2, -1], atol=1e-4, rtol=0
    )

    assert weights.find_heads_sharing_key(2) == ([3] if family == "phi3" else [])
    for rows, expected_heads in (
        (weights.query_rows[2], [2]),
        (weights.key_rows[2], [2, *weights.find_heads_sharing_key(2)]),
    ):
        rows.write_weights(rows.read_weights() * 2)
        after = record_attention_pattern(model)
        assert [head for head in range(4) if not torch.equal(after[:, head], before[:, head])] == expected_heads
        before = after


@pytest.mark.parametrize("family", ["qwen3", "olmo2", "bloom", "t5"])
def test_non_bilinear_attention_scores_are_rejected(family):
    with pytest.raises(UnsupportedModelError, match="mimic"):
        find_head_weights(tiny.build_text_model(family), [0])


def list_parameter_names(model, rows):
    names = {weight: name for name, weight in model.module.named_parameters()}
    return [item and ".".join(names[item.weight].split(".")[-2:]) for item in rows]


@pytest.mark.parametrize(
    ("family", "expected_tables", "first_position_row", "expected_writers"),
    [
        ("gpt2", ["wte.weight", "wpe.weight", None], 0, ["c_proj.weight", "c_proj.bias"]),
        ("opt", ["embed_tokens.weight", "embed_positions.weight", None], 2, ["out_proj.weight", "out_proj.bias"]),
        ("llama", ["embed_tokens.weight", None, "lm_head.weight"], None, ["o_proj.weight"]),
    ],
)
def test_tables_and_branch_writers_are_the_named_parameters(
    family, expected_tables, first_position_row, expected_writers
):
    model = tiny.build_text_model(family)
    tables = find_embedding_tables(model, tiny.VOCABULARY_SIZE)
    unembedding = find_untied_unembedding(model, tables, model.convert_to_logits)
    assert list_parameter_names(model, [tables.tokens, tables.positions, unembedding]) == expected_tables
    assert (tables.positions and int(tables.positions.row_indices[0])) == first_position_row
    assert list_parameter_names(model, find_branch_writers(model, [1])["blocks.1.hook_attn_out"]) == expected_writers


def test_projected_embeddings_are_not_located():
    assert find_embedding_tables(tiny.build_text_model("electra"), tiny.VOCABULARY_SIZE) is None


@pytest.mark.parametrize(("family", "offset"), [("gemma2", 1), ("olmo2", 0)])
def test_normalized_branch_is_written_by_the_gain_of_its_norm(family, offset):
    model = tiny.build_text_model(family)
    [writer] = find_branch_writers(model, [0])["blocks.0.hook_attn_out"]
    assert writer.weight is model.blocks[0].module.post_attention_layernorm.weight and writer.offset == offset
