import copy

import pytest
import torch
from tiny_vision import HIDDEN_SIZE, IMAGE_SIZE, VISION_FAMILIES, build_timm_vit, build_vision_module

import cutaway
from cutaway import CutawayError, LearnableRegisters, RegisterNeurons
from cutaway.errors import UnsupportedModelError
from cutaway.hooks.outputs import extract_output_tensor

PIXELS = torch.randn(3, 3, IMAGE_SIZE, IMAGE_SIZE, generator=torch.Generator().manual_seed(0))
NEURONS = RegisterNeurons([(0, 3), (1, 9), (1, 4, -1)])
FIXED_POSITION_FAMILIES = ("beit", "timm-rotary")


def compute_reference_logits(module, pixels, tokens, neurons=()):
    """Runs a timm ViT manually, with `tokens` appended last and each of `neurons` moved there per image."""
    stream = module._pos_embed(module.patch_embed(pixels))
    token_count = stream.shape[1]
    stream = torch.cat([stream, tokens.expand(len(pixels), -1, -1)], 1)
    for layer, block in enumerate(module.blocks):
        stream = stream + block.attn(block.norm1(stream))
        activations = block.mlp.act(block.mlp.fc1(block.norm2(stream))).clone()
        for _, neuron_index, sign in (neuron for neuron in neurons if neuron.layer == layer):
            for image_activations in activations:
                extreme = (max if sign > 0 else min)(image_activations[:token_count, neuron_index].tolist())
                image_activations[:, neuron_index] = 0
                image_activations[token_count, neuron_index] = extreme
        stream = stream + block.mlp.fc2(activations)
    return module.forward_head(module.norm(stream[:, :token_count]))


@torch.no_grad()
def test_register_neurons_match_reference_implementation_per_image():
    module = build_timm_vit("vit_tiny_patch16_224", global_pool="avg").eval()  # would pool a leftover register
    for weight in module.blocks.parameters():
        weight.mul_(4)
    baseline, expected = (
        module(PIXELS),
        compute_reference_logits(module, PIXELS, torch.zeros(1, HIDDEN_SIZE), NEURONS.neurons),
    )
    assert not torch.allclose(
        expected, compute_reference_logits(module, PIXELS, torch.zeros(1, HIDDEN_SIZE)), atol=1e-3
    )
    with NEURONS.added_to(module):
        torch.testing.assert_close(module(PIXELS), expected)
        torch.testing.assert_close(module(PIXELS[2:]), expected[2:])
    assert torch.equal(module(PIXELS), baseline)


@pytest.mark.parametrize("family", sorted(VISION_FAMILIES.keys() - {*FIXED_POSITION_FAMILIES, "mae"}))
def test_outputs_keep_shapes_and_are_independent_of_batch(family):
    module = build_vision_module(family)
    baseline = extract_output_tensor(module(PIXELS))
    with NEURONS.added_to(module):
        batched, unbatched = extract_output_tensor(module(PIXELS)), extract_output_tensor(module(PIXELS[1:2]))
    assert batched.shape == baseline.shape and not torch.equal(batched, baseline)
    torch.testing.assert_close(unbatched, batched[1:2], atol=1e-4, rtol=1e-4)


def test_hidden_states_keep_shapes_at_untraced_image_size():
    module, pixels = build_vision_module("dinov2-gated"), torch.zeros(2, 3, 16, 40)
    with NEURONS.added_to(module):
        states = module(pixels, output_hidden_states=True).hidden_states
    assert {state.shape for state in states} == {(2, 1 + 4 * 10, HIDDEN_SIZE)}


@pytest.mark.parametrize("family", FIXED_POSITION_FAMILIES)
def test_models_with_fixed_token_count_raise(family):
    with (
        pytest.raises(UnsupportedModelError, match="cannot take an added token"),
        NEURONS.added_to(build_vision_module(family)),
    ):
        pass


def test_exception_inside_added_to_restores_model():
    model = cutaway.load(build_vision_module("timm"))
    baseline = model(PIXELS)
    with pytest.raises(CutawayError, match="already has added"), NEURONS.added_to(model), NEURONS.added_to(model):
        pass
    assert torch.equal(model(PIXELS), baseline)
    with NEURONS.added_to(model):
        assert not torch.equal(model(PIXELS), baseline)


def test_saved_neurons_round_trip_and_invalid_model_or_file_raises(tmp_path):
    RegisterNeurons(NEURONS.neurons, {"name": "donor", "widths": [128] * 3}).save(tmp_path / "neurons.json")
    loaded = RegisterNeurons.load(tmp_path)
    assert loaded.neurons == NEURONS.neurons
    with pytest.raises(CutawayError, match="found in donor"):
        loaded.added_to(build_vision_module("vit"))
    with pytest.raises(CutawayError, match="no neuron 999"):
        RegisterNeurons([(0, 999)]).added_to(build_vision_module("timm"))
    for content in ("", "[1]", '{"neurons": [{"layer": "x", "number": 1}]}'):
        (tmp_path / "neurons.json").write_text(content)
        with pytest.raises(CutawayError, match="Cannot read register neurons"):
            RegisterNeurons.load(tmp_path)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_learnable_register_gradients_match_reference_implementation(checkpointing):
    module = build_vision_module("timm").train()
    registers = LearnableRegisters(module, 3)
    reference_registers = copy.deepcopy(registers)
    sum(
        compute_reference_logits(module, pixels, reference_registers.tokens).square().sum()
        for pixels in PIXELS.split(2)
    ).backward()
    module.set_grad_checkpointing(checkpointing)
    with registers.added_to(module, in_stream=checkpointing):
        sum(module(pixels).square().sum() for pixels in PIXELS.split(2)).backward()
    assert module.training and len(registers.tokens.grad.unique(dim=0)) == 3
    torch.testing.assert_close(registers.tokens.grad, reference_registers.tokens.grad, atol=1e-6, rtol=1e-3)


def test_gradient_checkpointing_without_in_stream_raises():
    module = build_vision_module("timm").train()
    module.set_grad_checkpointing()
    with LearnableRegisters(module).added_to(module), pytest.raises(CutawayError, match="in_stream=True"):
        module(PIXELS).sum().backward()
