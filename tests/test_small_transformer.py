import pytest
import torch

import cutaway
from cutaway.errors import CutawayError
from cutaway.models.nets.mixers import MIXER_CLASSES
from cutaway.models.nets.transformer import (
    SmallConfig,
    SmallTransformer,
    SmallTransformerForCausalLM,
    build_word_tokenizer,
)
from cutaway.tasks import lego
from cutaway.training.loop import fork_seeded_rng

INPUT_IDS = torch.randint(4, 12, (3, 9), generator=torch.Generator().manual_seed(0))


def build_transformer(model_class=SmallTransformer, **settings):
    with fork_seeded_rng(0):
        return model_class(SmallConfig(**{"hidden_size": 16, "num_hidden_layers": 3} | settings)).eval()


@pytest.mark.parametrize("mixer", MIXER_CLASSES)
def test_causal_model_does_not_attend_to_later_positions(mixer):
    model, edited_ids = build_transformer(SmallTransformerForCausalLM, mixer=mixer, causal=True), INPUT_IDS.clone()
    edited_ids[:, 5] += 1
    changed_mask = (model(INPUT_IDS).logits != model(edited_ids).logits).any(-1).any(0)
    assert changed_mask.tolist() == [False] * 5 + [True] + [mixer != "none"] * 3


@pytest.mark.parametrize("mixer", MIXER_CLASSES)
def test_padding_does_not_change_output(mixer):
    model, mask = build_transformer(mixer=mixer), (torch.arange(9) < 6).long().expand(3, -1)
    torch.testing.assert_close(model(INPUT_IDS, mask)[0][:, :6], model(INPUT_IDS[:, :6])[0])


def test_reusing_shared_attention_pattern_preserves_output_and_gradient():
    model, results = build_transformer(shared=True, qk_from="embedding"), []
    for reuse in (False, True):
        output = model(INPUT_IDS, reuse_pattern=reuse)[0]
        results.append((output, torch.autograd.grad(output[..., 0].sum(), model.blocks[0].attn.query.weight)))
    torch.testing.assert_close(*results)


def test_normalized_stream_matches_plain_loop_and_stays_bounded():
    model = build_transformer(shared=True, normalize_stream=True, mixer="none")
    [block] = model.blocks
    states = embedding = model.embedding_norm(model.tokens(INPUT_IDS) + model.positions.weight[:9])
    for _ in range(50):
        states = states + 0.2 * embedding
        states = states / states.square().mean(-1, keepdim=True).sqrt()
        states = states + block.mlp(block.mlp_norm(states))
    torch.testing.assert_close(model(INPUT_IDS, depth=50)[0], model.norm(states), atol=1e-4, rtol=1e-4)
    assert states.square().mean().sqrt() < 2


@pytest.mark.parametrize(
    ("qk_from", "normalize_stream"), [("stream", False), ("embedding", False), ("embedding", True)]
)
def test_saved_model_loads_with_all_hook_points(tmp_path, qk_from, normalize_stream):
    module = build_transformer(shared=True, qk_from=qk_from, normalize_stream=normalize_stream)
    module.save_pretrained(tmp_path)
    build_word_tokenizer(lego.LEGO_VOCABULARY).save_pretrained(tmp_path)
    model = cutaway.load(tmp_path)
    with model.record("*.hook_pattern", "*.hook_q", "*.hook_post", "*.hook_attn_out") as activations:
        torch.testing.assert_close(model({"input_ids": INPUT_IDS}), module(INPUT_IDS)[0])
    assert len(activations) == 12
    is_pattern_shared = torch.equal(
        activations["blocks.0.attn.hook_pattern"], activations["blocks.2.attn.hook_pattern"]
    )
    assert is_pattern_shared == (qk_from == "embedding")
    torch.testing.assert_close(model({"input_ids": INPUT_IDS}, order=[0, 1]), module(INPUT_IDS, depth=2)[0])


def test_lego_attention_heads_have_exact_patterns():
    model = cutaway.load(build_transformer(mixer="lego"), tokenizer=build_word_tokenizer(lego.LEGO_VOCABULARY))
    scores = cutaway.heads(model, count=4).tables["heads"].set_index(["head", "pattern"]).sort_index().score
    assert scores[0, "association"].min() > 0.9999 and scores[1, "broadcast"].min() > 0.9999
    assert scores[2, "association"].max() < 0.3


def test_depth_is_stochastic_only_in_train_mode():
    model, calls = build_transformer(shared=True, num_hidden_layers=5, min_depth=3), []
    model.blocks[0].register_forward_hook(lambda *_: calls.append(1))

    def sample_depths():
        for seed in range(20):
            calls.clear()
            with fork_seeded_rng(seed):
                model(INPUT_IDS)
            yield len(calls)

    assert set(sample_depths()) == {5}
    model.train()
    assert set(sample_depths()) == {3, 4, 5}


def test_no_grad_depth_adds_depth_and_block_still_receives_gradients():
    model = build_transformer(shared=True)
    with torch.autocast("cpu"):
        output = model(INPUT_IDS, no_grad_depth=2)[0]
        torch.testing.assert_close(output, model(INPUT_IDS, depth=5)[0])
    output[..., 0].sum().backward()
    assert all(weight.grad.any() for weight in model.blocks[0].mlp.parameters())


def test_depth_beyond_unshared_block_count_raises():
    with pytest.raises(CutawayError, match="shared"):
        build_transformer()(INPUT_IDS, depth=4)
