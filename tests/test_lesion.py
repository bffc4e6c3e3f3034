import copy
from functools import partial

import numpy as np
import pandas as pd
import pytest
import tiny
import tiny_resnets
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import kendalltau
from torch import nn

import cutaway
from cutaway.errors import CutawayError
from cutaway.evaluation.scorer import Scorer
from cutaway.interventions.block_ablation import compute_kendall_tau
from cutaway.models.pruning import reorder
from cutaway.tasks.prose import load_sample_prose

TEXTS = [text[: 30 + 7 * index].strip() for index, text in enumerate(load_sample_prose()[:6])]
PIXELS, CLASSES = torch.rand(6, 3, 32, 32, generator=torch.Generator().manual_seed(0)), torch.arange(6) % 5


@pytest.fixture(scope="module")
def llama():
    return tiny.build_text_model("llama", num_hidden_layers=4)


@pytest.fixture(scope="module")
def full_result(llama):
    return cutaway.lesion(llama, TEXTS, experiments=["all"], draws=3, remove=2, order=[0, 2, 2, 1])


@torch.no_grad()
def compute_reference_loss(module, tokenizer, texts=TEXTS, order=None):
    """Returns the transformers loss, pooled over tokens, with the block list rebuilt in `order` if given."""
    if order is not None:
        module = copy.deepcopy(module)
        module.model.layers = nn.ModuleList(module.model.layers[layer] for layer in order)
        module.config.num_hidden_layers = len(order)
    rows = [torch.tensor([tokenizer.encode(text)]) for text in texts]
    total = sum(module(row, labels=row, use_cache=False).loss * (row.shape[1] - 1) for row in rows)
    return total.item() / sum(row.shape[1] - 1 for row in rows)


def parse_indices(text):
    return [int(number) for number in text.split(",")]


@pytest.mark.parametrize("library", tiny_resnets.RESNET_LIBRARIES)
def test_resnet_block_deletion_keeps_projection_and_relu(library):
    model = tiny_resnets.build_resnet_model(library)
    table = cutaway.lesion(model, (PIXELS, CLASSES), experiments=["delete"], batch_size=4).tables["deletions"]
    assert table.block.tolist() == list(range(-1, 6))
    with torch.no_grad():
        logits = [tiny_resnets.compute_reference_logits(model.module, PIXELS, [block]) for block in table.block]
    assert table.loss.tolist() == pytest.approx([F.cross_entropy(z, CLASSES).item() for z in logits], abs=1e-5)
    assert table.accuracy.tolist() == pytest.approx([(z.argmax(1) == CLASSES).double().mean().item() for z in logits])
    assert (table.kl[0], table.agreement[0], table.change[0]) == (0, 1, 0) and (table.kl[1:] > 0).all()


def test_experiments_match_model_with_rebuilt_block_list(llama, full_result):
    def build_swap_order(row):
        return [{row.first: row.second, row.second: row.first}.get(layer, layer) for layer in range(4)]

    orders = {
        "deletions": lambda row: [layer for layer in range(4) if layer != row.block],
        "random_draws": lambda row: [layer for layer in range(4) if layer not in parse_indices(row.blocks)],
        "swaps": build_swap_order,
        "shuffle_draws": lambda row: parse_indices(row.order),
        "repeats": lambda row: sorted([*range(4), row.block]),
        "runs": lambda row: [layer for layer in range(4) if not 0 <= layer - row.start < row.length],
        "order": lambda row: [0, 2, 2, 1],
    }
    for name, build_order in orders.items():
        for row in list(full_result.tables[name].itertuples())[-3:]:
            assert row.loss == pytest.approx(
                compute_reference_loss(llama.module, llama.tokenizer, order=build_order(row)), abs=1e-4
            ), name
    assert (len(full_result.tables["swaps"]), len(full_result.tables["runs"])) == (6, 10)


@pytest.mark.parametrize(("part", "path"), [("attention", "self_attn.o_proj"), ("mlp", "mlp.down_proj")])
def test_sublayer_deletion_matches_zeroed_output_projection(llama, full_result, part, path):
    module = copy.deepcopy(llama.module)
    module.model.layers[1].get_submodule(path).weight.data.zero_()
    loss = full_result.tables["sublayers"].set_index(["block", "part"]).loss[1, part]
    assert loss == pytest.approx(compute_reference_loss(module, llama.tokenizer), abs=1e-4)


def test_random_ablation_level_is_mean_of_its_draws(full_result):
    for means, draws, level in (("random", "random_draws", "deleted"), ("shuffles", "shuffle_draws", "swaps")):
        expected = full_result.tables[draws].groupby(level).loss.mean()
        assert full_result.tables[means].loss.tolist() == pytest.approx(expected.tolist())
    assert full_result.tables["random_draws"].blocks.nunique() > 3


@given(st.permutations(range(7)))
def test_kendall_tau_matches_scipy(order):
    assert compute_kendall_tau(order) == pytest.approx(kendalltau(order, range(7)).statistic)


def test_tables_are_independent_of_batch_size_and_other_experiments(llama, full_result):
    shuffle_only = cutaway.lesion(llama, TEXTS, experiments=["shuffle"], draws=3, batch_size=6)
    for name in ("shuffles", "shuffle_draws"):
        pd.testing.assert_frame_equal(shuffle_only.tables[name], full_result.tables[name], atol=1e-4)
    with_spare = cutaway.lesion(llama, TEXTS[:1], experiments=["shuffle"], draws=3, seed=1, spare=[0])
    assert all(parse_indices(order)[0] == 0 for order in with_spare.tables["shuffle_draws"].order)
    assert with_spare.tables["shuffles"].loss_low.isna().all()  # one input has no interval


def test_variants_compute_common_prefixes_once(llama):
    calls = []
    cutaway.lesion(llama, TEXTS[:1], experiments=[])  # triggers model validation, which runs only once
    with llama.hooks({"*.hook_resid_post": lambda stream, site: calls.append(len(stream))}):
        result = cutaway.lesion(llama, TEXTS[:1], experiments=["delete", "swap", "random"])
    swaps = [[{a: b, b: a}.get(layer, layer) for layer in range(4)] for a in range(4) for b in range(a)]
    deleted = [[], *([layer] for layer in range(4)), *map(parse_indices, result.tables["random_draws"].blocks)]
    orders = swaps + [[layer for layer in range(4) if layer not in deleted_layers] for deleted_layers in deleted]
    assert len(calls) == len({tuple(order[: end + 1]) for order in orders for end in range(len(order))})


def test_invalid_block_order_raises_before_data_is_loaded():
    model = tiny_resnets.build_resnet_model()
    for apply_order in (
        lambda order: cutaway.lesion(model, [], order=order),
        lambda order: reorder(model, order),
    ):
        with pytest.raises(CutawayError, match="Block 3 cannot follow block 1"):
            apply_order([0, 1, 3, 2, 4, 5])


def test_reordered_model_keeps_call_signature(llama):
    module = tiny_resnets.build_resnet_module("torchvision")
    logits = reorder(module, [0, 1, 1, 3, 4, 5], transform=tiny_resnets.RESNET_TRANSFORM)(PIXELS)
    torch.testing.assert_close(
        logits, tiny_resnets.compute_reference_logits(module, PIXELS, [2], [0, 1, 1, 2, 3, 4, 5])
    )
    assert logits.requires_grad
    inputs, reordered = llama.tokenizer(TEXTS[:2], return_tensors="pt", padding=True), reorder(llama, [0, 3])
    assert torch.equal(reordered(**inputs), reordered(inputs["input_ids"], attention_mask=inputs["attention_mask"]))


def test_greedy_search_removes_identity_blocks():
    model = tiny.build_text_model("llama", num_hidden_layers=5)
    for layer in (1, 3):
        block = model.module.model.layers[layer]
        block.self_attn.o_proj.weight.data.zero_(), block.mlp.down_proj.weight.data.zero_()
    result = cutaway.lesion(model, TEXTS, remove=2, measure="kl", experiments=[])
    final = result.tables["removals"].query("deleted == 2").set_index("strategy")
    assert final.blocks[["greedy", "last"]].tolist() == ["1,3", "3,4"]
    assert final.kl["greedy"] < 1e-6 < min(final.kl["last"], final.kl["random"])
    assert result.finding.startswith("Removing blocks 1, 3")


def test_search_selects_on_one_split_and_evaluates_on_held_out_split(llama, full_result):
    texts = full_result.tables["split"].groupby("role").name.agg(list)
    assert len(texts["choosing"]) == len(texts["held-out"]) == 3
    first_round = full_result.tables["search"].query("round == 1")
    assert first_round.chosen[first_round.loss.idxmin()]
    block = first_round.block[first_round.loss.idxmin()]
    order = [layer for layer in range(4) if layer != block]
    held_out_loss = full_result.tables["removals"].query("strategy == 'greedy'").loss.iloc[0]
    for role, loss in (("choosing", first_round.loss.min()), ("held-out", held_out_loss)):
        assert loss == pytest.approx(
            compute_reference_loss(llama.module, llama.tokenizer, texts[role], order), abs=1e-4
        )


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "gpt_neo"])
def test_pruned_checkpoint_has_reported_loss_and_working_kv_cache(family, tmp_path):
    result = cutaway.lesion(
        tiny.build_text_model(family), TEXTS[:2], remove=1, spare=[1, 2], experiments=[], out=tmp_path
    )
    module = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", attn_implementation="eager")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    assert module.config.num_hidden_layers == 2
    assert compute_reference_loss(module, tokenizer, TEXTS[:2]) == pytest.approx(
        result.tables["pruned"].loss[1], abs=1e-4
    )
    prompt = torch.tensor([tokenizer.encode(TEXTS[0])])
    assert torch.equal(*(module.generate(prompt, max_new_tokens=6, use_cache=cache) for cache in (True, False)))


@pytest.mark.parametrize(("family", "changes"), [("gpt2", {"scale_attn_by_inverse_layer_idx": True}), ("t5", {})])
def test_checkpoint_is_not_saved_if_it_would_load_as_different_model(family, changes):
    model = tiny.build_text_model(family, **changes)
    result = cutaway.lesion(model, TEXTS[:2], remove=1, spare=[1, 2], experiments=[])
    assert not result.files and "No checkpoint is saved" in result.notes[-1]


def test_model_and_rng_state_are_unchanged():
    module = tiny_resnets.build_resnet_module("timm").train()
    original_state_dict, rng_state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    model = cutaway.load(module, transform=tiny_resnets.RESNET_TRANSFORM)
    cutaway.lesion(model, PIXELS, experiments=["all"], remove=1, draws=2)
    cutaway.stream(model, PIXELS, draws=2)
    cutaway.features(model, PIXELS, layers=[1], channels=[0])
    for name, value in module.state_dict().items():
        assert torch.equal(value, original_state_dict[name]) and value.stride() == original_state_dict[name].stride()
    assert all(submodule.training and "forward" not in vars(submodule) for submodule in module.modules())
    assert all(weight.requires_grad and weight.grad is None for weight in module.parameters())
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_residual_net_tolerates_block_deletion_and_plain_net_does_not():
    points = torch.randn(300, 6, generator=torch.Generator().manual_seed(0))
    classes, accuracies = points[:, :3].argmax(1), {}
    for shortcuts in (True, False):
        module = tiny_resnets.CustomResidualNet(shortcuts)
        optimizer = torch.optim.Adam(module.parameters(), 0.02)
        for _ in range(60):
            optimizer.zero_grad(), F.cross_entropy(module(points), classes).backward(), optimizer.step()
        model = cutaway.load(module, example=points[:2], blocks=["a", "b", "c"])
        accuracies[shortcuts] = cutaway.lesion(model, (points, classes)).tables["deletions"].accuracy
    assert min(accuracies[True][0], accuracies[False][0]) > 0.95
    assert accuracies[True][1:].min() > 0.85 and accuracies[False][1:].mean() < 0.6


def test_per_token_targets_are_supported(llama):
    ids = torch.randint(4, 400, (3, 9), generator=torch.Generator().manual_seed(0))
    targets = ids.flip(1).where(ids % 2 == 0, -100)
    table = cutaway.lesion(llama, (ids, targets), experiments=[]).tables["deletions"]
    assert table.loss[0] == pytest.approx(F.cross_entropy(llama(ids).mT, targets).item(), abs=1e-5)


def test_directories_matching_no_class_give_nan_accuracy(tmp_path):
    for name, image in zip("ab", tiny_resnets.make_noise_images(2), strict=True):
        (tmp_path / name).mkdir()
        image.save(tmp_path / name / "one.png")
    result = cutaway.lesion(tiny_resnets.build_resnet_model(), tmp_path)
    table = result.tables["deletions"]
    assert table.accuracy.isna().all() and table.loss.isna().all() and table.kl.notna().all()
    assert "No label" in result.notes[0]


def test_long_document_is_fully_scored_in_windows(llama):
    document = " ".join(load_sample_prose()[:3])
    result = cutaway.lesion(llama, [document], experiments=[], max_length=40)
    ids = llama.tokenizer.encode(document)
    windows = [torch.tensor([ids[:1] + ids[start : start + 39]]) for start in range(1, len(ids), 39)]
    losses = torch.cat([F.cross_entropy(llama(row)[0, :-1], row[0, 1:], reduction="none") for row in windows])
    assert len(losses) == len(ids) - 1 > 160
    assert result.tables["deletions"].loss[0] == pytest.approx(losses.mean().item(), abs=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"experiments": ["melt"]}, "Unknown experiment 'melt'"),
        ({"order": [0, 9]}, "no block 9"),
        ({"remove": 4}, "at most 3"),
        ({"remove": 0}, "at least 1"),
        ({"remove": 1, "count": 1}, "at least two distinct inputs"),
        ({"draws": 10**9}, "`draws`"),
        ({"repeats": [10**9]}, "`repeats`"),
        ({"spare": [4]}, "`spare` must list blocks between 0 and 3"),
        ({"measure": "cosine"}, "`measure=.cosine.` is not available.* Choose from"),
    ],
)
def test_invalid_options_raise(llama, options, message):
    with pytest.raises(CutawayError, match=message):
        cutaway.lesion(llama, TEXTS, **options)


def test_cli_loads_metric_from_file(cli, tmp_path):
    model_directory = tiny.save_text_model(tmp_path / "tiny", "gpt2")
    (tmp_path / "metric.py").write_text("def length(logits, batch):\n    return batch.real.sum(1)\n")
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    options = [
        "--data",
        tmp_path / "texts.txt",
        "--metric",
        f"{tmp_path}/metric.py:length",
        "--experiments",
        "delete,repeat",
    ]
    status, output, _ = cli("lesion", model_directory, *options, "--out", tmp_path / "run")
    assert status == 0 and "the metric" in output
    lengths = [len(tiny.build_tokenizer("gpt2").encode(text)) for text in TEXTS]
    assert pd.read_csv(tmp_path / "run" / "repeats.csv").metric.tolist() == pytest.approx([np.mean(lengths)] * 3)


def test_interrupted_search_resumes_without_repeating_batches(tmp_path, monkeypatch):
    run_lesion = partial(
        cutaway.lesion, tiny.save_text_model(tmp_path / "tiny", "gpt2"), TEXTS[:4], remove=1, batch_size=1
    )
    score_plans, calls = Scorer.score_plans, []

    def interrupt_sixth_call(*arguments):
        calls.append(None)
        if len(calls) == 6:
            raise KeyboardInterrupt
        return score_plans(*arguments)

    monkeypatch.setattr(Scorer, "score_plans", interrupt_sixth_call)
    with pytest.raises(KeyboardInterrupt):
        run_lesion(out=tmp_path / "run")
    resumed = run_lesion(out=tmp_path / "run")
    assert len(calls) == 1 + 4 + 2 + 2 + 4  # interrupted call, deletions, search, held-out inputs, all inputs
    for name, table in run_lesion().tables.items():
        pd.testing.assert_frame_equal(resumed.tables[name], table)


def test_saved_run_renders_every_experiment(full_result, open_report, tmp_path):
    full_result.save(tmp_path / "run")
    page = open_report(cutaway.open_run(tmp_path / "run"))
    assert page.locator(".js-plotly-plot").count() == len(full_result.figures) == 18


def test_checkpoint_is_not_saved_if_remaining_block_loses_tensor():
    # Only block 0 has no norm before attention. transformers 5.9 requires both layer types in the remaining blocks.
    module = tiny.build_text_module("modernbert", global_attn_every_n_layers=2).bfloat16()
    model = cutaway.load(module, tokenizer=tiny.build_tokenizer())
    result = cutaway.lesion(model, TEXTS[:2], remove=1, spare=[1, 2], experiments=[], draws=2)
    assert not result.files and "has no tensor for model.layers.1.attn_norm.weight" in result.notes[-1]


def test_blocks_sharing_module_are_not_swapped():
    result = cutaway.lesion(tiny.build_text_model("albert"), TEXTS[:2], experiments=["swap", "shuffle"])
    assert not {"swaps", "shuffles"} & result.tables.keys() and "worst pair" not in result.finding
    assert "share one module" in result.notes[-1]


def test_heatmap_color_range_is_symmetric_about_baseline():
    result = cutaway.lesion(tiny.build_text_model("gpt2"), ["a b c d", "b a d"], experiments=["runs"], measure="loss")
    baseline, changes = result.tables["deletions"].loss[0], [-3.0, -2.0, 1.0, 2.0, 4.0, 0.5]
    result.tables["runs"] = result.tables["runs"].assign(loss=baseline + np.array(changes), change=changes)
    heatmaps = [trace for figure in result.figures.values() for trace in figure.data if trace.type == "heatmap"]
    assert (heatmaps[0].zmin, heatmaps[0].zmax) == pytest.approx((-4, 4))
