from itertools import combinations
from math import comb

import pytest
import tiny
import tiny_resnets
import torch
import torch.nn.functional as F
from torch import nn

import cutaway

TEXTS = ["The river ran past the old mill.", "It rained.", "She wrote a long letter to her brother on Sunday."]


@pytest.fixture(scope="module")
def gpt2():
    return tiny.build_text_model("gpt2")


@pytest.fixture(scope="module")
def result(gpt2):
    return cutaway.stream(gpt2, TEXTS, batch_size=3)


@pytest.fixture(scope="module")
def reference_passes(gpt2):
    """Per text: token ids, the residual stream at each block boundary, and the loss gradient with respect to it."""
    body, passes = gpt2.module.transformer, []
    for text in TEXTS:
        ids = torch.tensor([gpt2.tokenizer.encode(text)])
        streams = [body.wte(ids) + body.wpe.weight[: ids.shape[1]]]
        for block in body.h:
            streams.append(block(streams[-1]))
        loss = F.cross_entropy(gpt2.module.lm_head(body.ln_f(streams[-1]))[0, :-1], ids[0, 1:], reduction="sum")
        passes.append((ids[0], torch.cat(streams).detach(), torch.cat(torch.autograd.grad(loss, streams))))
    return passes


def test_updates_are_measured_per_token_with_first_token_separate(result, reference_passes):
    table = result.tables["updates"].set_index("tokens")
    for group, tokens in (("first", slice(1)), ("rest", slice(1, None))):
        streams = torch.cat([streams[:, tokens] for _, streams, _ in reference_passes], 1)
        sizes = streams.diff(dim=0).norm(dim=-1) / streams[:-1].norm(dim=-1)
        assert table.update_size[group].tolist() == pytest.approx(sizes.mean(1).tolist(), rel=1e-4)
    # A text's last token predicts nothing, so it has no gradient and is excluded.
    cosines = torch.cat(
        [F.cosine_similarity(h.diff(dim=0), g[:-1], dim=-1)[:, 1:-1] for _, h, g in reference_passes], 1
    )
    assert table.gradient_cosine["rest"].tolist() == pytest.approx(cosines.mean(1).tolist(), abs=1e-4)
    similarity = result.tables["similarity"].set_index(["first", "second"]).streams
    assert similarity[-1, 1] == pytest.approx(F.cosine_similarity(streams[0], streams[2]).mean().item(), abs=1e-5)


def test_logit_lens_applies_final_unembedding_to_each_layer(gpt2, result, reference_passes):
    streams = torch.cat([streams[:, :-1] for _, streams, _ in reference_passes], 1)
    targets = torch.cat([ids[1:] for ids, _, _ in reference_passes])
    losses = [F.cross_entropy(gpt2.module.lm_head(gpt2.module.transformer.ln_f(h)), targets).item() for h in streams]
    assert result.tables["readout"].loss.tolist() == pytest.approx(losses, abs=1e-4)


def test_constant_scale_branches_give_binomial_gradient_fractions():
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(1e-3 * torch.eye(4))

        def forward(self, stream):
            return stream + F.linear(stream, self.weight)

    points = torch.randn(5, 4, generator=torch.Generator().manual_seed(0))
    model = cutaway.load(nn.Sequential(*(Scale() for _ in range(20))), example=points, task="classifier")
    paths = cutaway.stream(model, points, draws=2).tables["paths"]
    # The longest path's gradient is 1e-60 times the shortest's, which underflows float32.
    expected = [comb(20, length) * 1e-3**length / 1.001**20 for length in range(21)]
    assert paths.gradient_share.tolist() == pytest.approx(expected, rel=1e-4, abs=0)


def test_resnet_path_gradients_match_reference_with_detached_branches():
    model, classes = tiny_resnets.build_resnet_model("transformers"), torch.tensor([1, 3])
    pixels, module = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0)), model.module
    blocks = [block for stage in module.resnet.encoder.stages for block in stage.layers]
    sizes = {}

    def compute_gradient_norm(branches):
        stream = embedding = module.resnet.embedder(pixels)
        for layer, block in enumerate(blocks):
            branch, shortcut = block.layer(stream), block.shortcut(stream)
            sizes[layer] = (branch.flatten(1).norm(dim=1) / shortcut.flatten(1).norm(dim=1)).mean().item()
            stream = (branch + shortcut.detach() if layer in branches else branch.detach() + shortcut).relu()
        loss = F.cross_entropy(module.classifier(stream.mean((2, 3))), classes, reduction="sum")
        return torch.autograd.grad(loss, embedding)[0].double().flatten(1).norm(dim=1).mean().item()

    tables = cutaway.stream(model, (pixels, classes), draws=3).tables
    for length, draws in tables["path_draws"].groupby("length"):
        candidate_norms = [compute_gradient_norm(branches) for branches in combinations(range(6), length)]
        assert all(
            any(actual == pytest.approx(expected, rel=1e-3) for expected in candidate_norms) for actual in draws.norm
        )
    assert tables["updates"].update_size.tolist() == pytest.approx(list(sizes.values()), rel=1e-4)
    assert tables["readout"].dropna(subset="loss").layer.tolist() == [5]  # the last block reshapes


def test_unsupported_measures_are_missing_and_noted():
    headless = cutaway.stream(
        cutaway.load(tiny.build_text_module("bert").bert, tokenizer=tiny.build_tokenizer()), TEXTS
    )
    assert headless.tables["updates"].gradient_cosine.isna().all() and "no loss" in headless.notes[-1]
    points = torch.randn(4, 6)
    without_shortcuts = cutaway.stream(
        cutaway.load(tiny_resnets.CustomResidualNet(False), example=points, blocks=["a", "b", "c"], task="classifier"),
        points,
    )
    assert "paths" not in without_shortcuts.tables and "no paths" in without_shortcuts.notes[-1]
    assert headless.figures and without_shortcuts.figures


def test_report_renders_all_figures(result, open_report):
    assert open_report(result).locator(".js-plotly-plot").count() == len(result.figures) == 12
