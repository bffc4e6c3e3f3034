"""Tests `hook_embed`, `attn.hook_result` and `mlp.hook_pre`."""

import plain_models
import pytest
import tiny
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import cutaway
from cutaway.errors import UnsupportedModelError

IDS = torch.tensor([[5, 9, 5, 3, 11, 9], [7, 8, 8, 12, 6, 3]])
RESULT, Z = "blocks.1.attn.hook_result", "blocks.1.attn.hook_z"


def scale_head_1(value, site):
    return value * torch.tensor([1, -2, 1, 1])[: value.shape[2], None]


@pytest.mark.parametrize("family", ["gpt2", "bert", "opt", "falcon", "gemma2", "phi3"])
def test_editing_a_result_equals_editing_z_and_embeddings_are_table_rows(family):
    model = tiny.build_text_model(family)
    with model.record(RESULT, "hook_embed") as cache:
        baseline = model(IDS)
    assert_close(baseline, model(IDS), atol=1e-4, rtol=1e-4)
    assert cache[RESULT].shape == (2, 6, 4, 32)
    assert_close(cache["hook_embed"], model.module.get_input_embeddings()(IDS))
    variants = [cutaway.Variant(), *(cutaway.Variant(edits={name: scale_head_1}) for name in (Z, RESULT, RESULT))]
    _, expected, *outputs = model.sweep(IDS, variants)
    assert (expected - baseline).abs().max() > 0.01
    for actual in outputs:
        assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_gated_mlp_exposes_its_gate_and_wildcard_omits_results():
    model = tiny.build_text_model("llama")
    layer = model.module.model.layers[1]
    with model.record("*") as cache:
        model(IDS)
    normalized = layer.post_attention_layernorm(cache["blocks.1.hook_resid_mid"])
    assert_close(cache["blocks.1.mlp.hook_pre"], layer.mlp.gate_proj(normalized))
    assert set(model.sites) - set(cache) == {f"blocks.{layer}.attn.hook_result" for layer in range(3)}


@pytest.mark.parametrize(
    "style", ["module_per_head", "heads_before_batch", "torch_encoder", "sequence_first_inputs", "post_norm_lists"]
)
def test_hand_written_styles_give_standard_axes(style):
    module, weights = plain_models.build_style(style)
    model, layer = cutaway.load(module), weights.layers[1]
    with model.record("blocks.1.*", RESULT, "hook_embed") as cache:
        model(IDS)
    assert_close(cache["hook_embed"], weights.embedding(IDS))
    assert_close(cache[RESULT][:, :, 1], cache[Z][:, :, 1] @ layer.out.weight[:, plain_models.HEAD_SIZE :].T)
    assert_close(cache[RESULT].sum(2) + layer.out.bias, cache["blocks.1.hook_attn_out"])
    assert_close(F.gelu(cache["blocks.1.mlp.hook_pre"]), cache["blocks.1.mlp.hook_post"])


def test_embedding_edit_equals_other_tokens_and_result_has_the_stream_gradient():
    model = tiny.build_text_model("gpt2")
    with model.hooks({"hook_embed": lambda value, site: value.flip(1)}):
        actual = model(IDS)
    assert_close(actual, model(IDS.flip(1)))
    with model.record(RESULT, "blocks.1.hook_attn_out", Z, grad=True) as cache:
        gradients = cache.gradients(model(IDS)[:, -1, 7].sum())
    assert_close(gradients[RESULT][:, :, 2], gradients["blocks.1.hook_attn_out"])
    assert_close((gradients[RESULT] * cache[RESULT]).sum(-1), (gradients[Z] * cache[Z]).sum(-1))


def test_projection_that_interleaves_the_heads_raises():
    class InterleavedAttention(plain_models.FusedAttention):
        def forward(self, x):
            q, k, v = self.qkv(x).unflatten(-1, (3, plain_models.HEADS, -1)).permute(2, 0, 3, 1, 4)
            return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).permute(0, 2, 3, 1).flatten(2))

    model = cutaway.load(plain_models.Decoder(plain_models.Weights(), InterleavedAttention))
    with pytest.raises(UnsupportedModelError, match="reorders the heads"), model.record(RESULT):
        model(IDS)
