import copy

import pytest
import tiny
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import cutaway
from cutaway import CutawayError, Variant
from cutaway.backends import kernels
from cutaway.hooks import Network

IDS = torch.tensor([[5, 9, 5, 30, 41, 9], [77, 8, 8, 12, 60, 3]])
INPUTS = {"input_ids": IDS}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def snapshot_module_state(module):
    return [
        (
            path,
            submodule.training,
            set(vars(submodule)),
            list(submodule._forward_hooks),
            list(submodule._forward_pre_hooks),
        )
        for path, submodule in module.named_modules()
    ]


@pytest.mark.parametrize("family", tiny.TEXT_CONFIGS)
def test_hook_points_are_consistent_and_each_edit_changes_output(family):
    model = tiny.build_text_model(family)
    with model.record("blocks.1.*", "blocks.2.hook_resid_pre") as cache:
        baseline = model(INPUTS)
    activations = {name.rpartition("hook_")[2]: value for name, value in cache.items() if name.startswith("blocks.1")}
    assert model.depth == 3 and activations["pattern"].shape == (2, 4, 6, 6)
    assert activations["q"].shape == activations["k"].shape == activations["v"].shape == (2, 6, 4, 8)
    assert_close(activations["attn_scores"].softmax(-1)[..., :6], activations["pattern"])
    assert_close(torch.einsum("bhqk,bkhd->bqhd", activations["pattern"], activations["v"]), activations["z"])
    assert_close(activations["resid_post"], cache["blocks.2.hook_resid_pre"])
    if family in tiny.CAUSAL_LM_CONFIGS:
        assert_close(
            activations["resid_pre"] + activations["attn_out"] + activations["mlp_out"], activations["resid_post"]
        )
        assert not activations["pattern"].triu(1).any()
    if "resid_mid" in activations:
        assert_close(activations["resid_pre"] + activations["attn_out"], activations["resid_mid"])
    assert model.task == (
        "causal" if family in tiny.CAUSAL_LM_CONFIGS else "masked" if family in tiny.MASKED_LM_CONFIGS else "features"
    )
    for name in (name for name in model.sites if name.startswith("blocks.1.")):
        with model.hooks({name: lambda value, site: value.flip(0)}):
            assert ((model(INPUTS) - baseline).abs().amax((1, 2)) > 1e-4).all(), name


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_query_key_and_neuron_hook_points_match_submodule_outputs(implementation):
    model = tiny.build_text_model("bert", attn_implementation=implementation)
    layer = model.module.bert.encoder.layer[1]
    with model.record("blocks.1.*", "bert.encoder.layer.1.intermediate") as cache:
        model(INPUTS)
    stream = cache["blocks.1.hook_resid_pre"]
    assert_close(cache["blocks.1.attn.hook_q"].flatten(2), layer.attention.self.query(stream))
    assert_close(cache["blocks.1.attn.hook_k"].flatten(2), layer.attention.self.key(stream))
    assert_close(cache["blocks.1.mlp.hook_post"], cache["bert.encoder.layer.1.intermediate"])


def test_uniform_pattern_edit_equals_zeroed_query_weights():
    model, edited_module = tiny.build_text_model("bert"), tiny.build_text_module("bert")
    for tensor in edited_module.bert.encoder.layer[1].attention.self.query.parameters():
        tensor.data[16:24] = 0

    def make_uniform(pattern, site):
        return pattern.index_fill(1, torch.tensor([2]), 1 / 6)

    with model.hooks({"blocks.1.attn.hook_pattern": make_uniform}):
        assert_close(model.module(IDS).logits, edited_module(IDS).logits)


def test_grouped_query_key_edit_affects_only_selected_head():
    model = tiny.build_text_model("llama")
    with model.record("blocks.0.attn.hook_pattern") as before:
        model(INPUTS)
    edit = {"blocks.0.attn.hook_k": lambda keys, site: keys.index_fill(2, torch.tensor([0]), 0)}
    with model.hooks(edit), model.record("blocks.0.attn.hook_pattern") as after:
        model(INPUTS)
    changed = (before["blocks.0.attn.hook_pattern"] != after["blocks.0.attn.hook_pattern"]).any((0, 2, 3))
    assert changed.tolist() == [True, False, False, False]


def test_edit_in_shared_module_does_not_affect_earlier_calls():
    model = tiny.build_text_model("albert")
    with model.record("*hook_pattern") as before:
        model(INPUTS)
    with (
        model.hooks({"blocks.1.mlp.hook_post": lambda neurons, site: 0 * neurons}),
        model.record("*hook_pattern") as after,
    ):
        model(INPUTS)
    assert [torch.equal(before[name], after[name]) for name in before] == [True, True, False]


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_half_precision_attention_scores_do_not_overflow(implementation):
    module = tiny.build_text_module("bert", hidden_size=128, num_attention_heads=2, attn_implementation=implementation)
    model = cutaway.load(module.half())
    edits = dict.fromkeys(
        ["blocks.0.attn.hook_q", "blocks.0.attn.hook_k"], lambda value, site: torch.full_like(value, 40)
    )
    with model.hooks(edits), model.record("blocks.0.attn.hook_pattern") as cache:
        assert model(INPUTS).isfinite().all()
    torch.testing.assert_close(
        cache["blocks.0.attn.hook_pattern"].float(), torch.full((2, 2, 6, 6), 1 / 6), atol=1e-3, rtol=0
    )


def test_cache_gradients_match_autograd_and_leave_weight_grads_unset():
    model = tiny.build_text_model("gpt2", attn_implementation="eager")
    with model.record("blocks.1.attn.hook_pattern", "blocks.0.hook_resid_post", grad=True) as cache:
        actual = cache.gradients(model(INPUTS)[:, -1, 7].sum())
    native_output = model.module(IDS, output_attentions=True, output_hidden_states=True)
    expected = torch.autograd.grad(
        native_output.logits[:, -1, 7].sum(), [native_output.attentions[1], native_output.hidden_states[1]]
    )
    assert_close(actual["blocks.1.attn.hook_pattern"], expected[0])
    assert_close(actual["blocks.0.hook_resid_post"], expected[1])
    assert all(weight.grad is None for weight in model.module.parameters())


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_module_state_is_restored_after_hook_raises(error):
    module, hook_calls = tiny.build_text_module("gpt2").train(), []
    block = module.transformer.h[1]
    block.register_forward_hook(lambda *_: hook_calls.append(1))
    block.forward = instance_forward = block.forward  # an instance attribute, as Accelerate sets
    before, model = snapshot_module_state(module), cutaway.load(module)
    baseline = model(INPUTS)

    def raise_error(value, site):
        raise error

    for name in ("blocks.1.attn.hook_pattern", "blocks.1.mlp.hook_post", "lm_head"):
        with pytest.raises(error), model.hooks({name: raise_error}):
            model(INPUTS, order=[2, 1])
    hook_calls.clear()
    assert snapshot_module_state(module) == before and block.forward is instance_forward and not Network.active_networks
    assert torch.equal(model(INPUTS), baseline) and hook_calls == [1]


def test_invalid_hooks_raise_specific_errors():
    model, noop_hook = tiny.build_text_model("mixtral"), lambda value, site: None
    cases = {
        "blocks 0 to 2": {"blocks.3.hook_resid_post": noop_hook},
        "closest are blocks.0.attn.hook_pattern": {"blocks.0.attn.hook_patern": noop_hook},
        "no hook point blocks.0.mlp.hook_post": {"blocks.0.mlp.hook_post": noop_hook},
        "reached the hook at blocks.1.attn.hook_z": {"blocks.1.attn.hook_z": noop_hook},
        "returned shape": {"blocks.0.attn.hook_z": lambda value, site: value[0]},
    }
    for message, hooks in cases.items():
        with pytest.raises(CutawayError, match=message), model.hooks(hooks):
            model(INPUTS, order=[0, 2])


def test_recording_survives_in_place_operations_and_preserves_training_buffers():
    module = torchvision.models.resnet18().train()
    before, model = copy.deepcopy(module.state_dict()), cutaway.load(module, image_size=32)
    with model.record("layer1.0.bn2", "blocks.0.hook_branch_out") as cache:
        model(model.example)
    assert cache["layer1.0.bn2"].min() < 0
    assert torch.equal(cache["layer1.0.bn2"], cache["blocks.0.hook_branch_out"])
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)
    with pytest.raises(CutawayError, match="runs 2 times"), model.record("layer1.0.relu"):
        pass


@given(st.lists(st.lists(st.integers(0, 2), max_size=5), min_size=1, max_size=5))
def test_block_orders_match_reference_loop_with_per_block_masks(orders):
    model = tiny.build_text_model("gemma2")  # its blocks alternate between sliding-window and full attention
    decoder = model.module.model
    for order, output in zip(orders, model.sweep(INPUTS, [Variant(order) for order in orders]), strict=True):
        stream, distance = decoder.embed_tokens(IDS), torch.arange(6)[:, None] - torch.arange(6)
        position_embeddings = decoder.rotary_emb(stream, torch.arange(6)[None])
        for layer in order:
            visible = (distance >= 0) & (distance < (6 if layer == 1 else 4))
            mask = torch.where(visible, 0.0, -torch.inf)[None, None]
            stream = decoder.layers[layer](stream, attention_mask=mask, position_embeddings=position_embeddings)
        assert_close(output, 30 * torch.tanh(model.module.lm_head(decoder.norm(stream)) / 30))


@pytest.mark.parametrize("family", tiny.TEXT_CONFIGS)
def test_block_deletion_equals_identity_block(family):
    model, saved_streams = tiny.build_text_model(family), []
    skip_hooks = {
        "blocks.0.hook_resid_pre": lambda stream, site: saved_streams.append(stream.clone()),
        "blocks.0.hook_resid_post": lambda stream, site: saved_streams.pop(),
    }
    with model.hooks(skip_hooks):
        expected = model(INPUTS)
    assert_close(model(INPUTS, order=[1, 2]), expected)


def test_sweep_computes_each_common_prefix_once():
    model, executed_layers = tiny.build_text_model("llama"), []
    variants = [Variant(order) for order in ([0, 1, 2], [0, 2], [0, 2, 1], [1, 2], [0, 1])]
    with model.hooks({"*hook_resid_post": lambda stream, site: executed_layers.append(site.layer)}):
        assert len(list(model.sweep(INPUTS, variants))) == 5
    assert executed_layers == [0, 1, 2, 2, 1, 1, 2]


class CustomBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.up, self.down = nn.Linear(8, 24), nn.Linear(8, 20), nn.Linear(20, 8)

    def forward(self, x):
        q, k, v = self.qkv(x).view(*x.shape[:2], 3, 2, 4).permute(2, 0, 3, 1, 4)
        x = x + ((q @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2)
        return x + self.down(self.up(x).relu())


class CustomTransformer(nn.Module):
    def __init__(self, sums_all_layers=False, noise=0.0):
        super().__init__()
        self.unused, self.tower = (
            nn.ModuleList(nn.Identity() for _ in range(9)),
            nn.ModuleList([CustomBlock(), CustomBlock()]),
        )
        self.sums_all_layers, self.noise = sums_all_layers, noise

    def forward(self, x):
        streams = [x := block(x) for block in self.tower]
        return (sum(streams) if self.sums_all_layers else x) + self.noise * torch.randn_like(x)


def test_custom_architecture_exposes_all_hook_points():
    network = Network(CustomTransformer(), torch.randn(2, 5, 8))
    assert [(block.path, block.head_count, block.neuron_count, len(block.sites)) for block in network.blocks] == [
        ("tower.0", 2, 20, 12),
        ("tower.1", 2, 20, 12),
    ]


def test_control_flow_that_differs_from_trace_is_rejected():
    module = CustomTransformer()
    network, block = Network(module, torch.randn(2, 5, 8)), module.tower[1]
    block.qkv.register_forward_pre_hook(lambda _, args: args[0] + args[0] if len(args[0]) == 3 else None)
    with pytest.raises(CutawayError, match="change with its input"), network.record("blocks.1.hook_attn_out"):
        network(torch.randn(3, 5, 8))


class KeySharingBlock(nn.Linear):
    def __init__(self, keys, index):
        super().__init__(8, 8)
        self.keys, self.index = keys, index

    def forward(self, stream):
        key = self.keys.pop() if self.index else 0
        self.keys[:] = [stream.tanh()]
        return stream + super().forward(stream + key)


def test_unsupported_architectures_are_rejected():
    example = torch.randn(2, 5, 8)
    with pytest.raises(CutawayError, match="other operations between their stages"):
        Network(CustomTransformer(sums_all_layers=True), example)(example, order=[1, 0])
    with pytest.raises(CutawayError, match="Sequential's blocks cannot be replayed"):
        keys = []  # each block leaves its input here for the next one
        Network(nn.Sequential(*(KeySharingBlock(keys, index) for index in range(3))), example)(example, order=[0])
    with pytest.raises(CutawayError, match="random in evaluation mode"):
        Network(CustomTransformer(noise=1.0), example)
    with pytest.raises(CutawayError, match="no residual blocks in Sequential"):
        Network(nn.Sequential(nn.Linear(8, 8), nn.ReLU()), example)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
def test_onednn_linear_matches_torch_in_output_and_gradients(monkeypatch):
    monkeypatch.setattr(kernels, "MAX_UNPADDED_ROW_COUNTS", 0)  # so that the 260 rows are padded
    torch.manual_seed(0)
    tensors = [torch.randn(shape, requires_grad=True) for shape in [(4, 65, 96), (128, 96), (128,)]]

    def compute_derivatives(linear):
        output = linear(*tensors)
        differentiable_gradients = torch.autograd.grad(output.square().mean(), tensors, create_graph=True)
        gradients = torch.autograd.grad(output.square().mean(), tensors, retain_graph=True)
        return output, gradients, torch.autograd.grad(differentiable_gradients[1].square().sum(), tensors)

    assert_close(compute_derivatives(kernels._try_onednn_linear), compute_derivatives(F.linear))
