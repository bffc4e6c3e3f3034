import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import reference
import timm
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from tiny_vision import build_vision_module

import cutaway
from cutaway.backends.devices import BACKENDS, CPU_BACKEND
from cutaway.hooks import attention as unfused
from cutaway.probes import PATTERNS, Tokens, head_scores
from cutaway.probes.heads import build_target_mask
from cutaway.probes.stats import estimate, tally

TEXTS = ["a b a", "the flour and the water and the salt and the flour", "c d d c d", "the", "b a b a b a b a b"]


def get_pattern_scores(result, pattern):
    return result.tables["heads"].query("pattern == @pattern").set_index(["layer", "head"])


@pytest.mark.parametrize("family", [*tiny.MASKED_LM_CONFIGS, *tiny.CAUSAL_LM_CONFIGS])
def test_scores_match_reference_implementation_on_mixed_lengths(family):
    table = cutaway.heads(tiny.build_text_model(family), TEXTS, batch_size=5).tables["heads"]
    eager = tiny.build_text_module(family, attn_implementation="eager")
    reference.assert_same_scores(
        table, reference.compute_reference_head_scores(eager, tiny.get_family_tokenizer(family), TEXTS)
    )


def test_padding_sensitive_model_is_not_padded():
    module = tiny.build_text_module("bert")
    module.bert.embeddings.register_forward_hook(lambda _, __, output: output + output.mean(1, keepdim=True))
    model = cutaway.load(module, tokenizer=tiny.build_tokenizer())
    assert not model.is_padding_invariant
    tables = [cutaway.heads(model, TEXTS, batch_size=size).tables["heads"] for size in (1, 5)]
    pd.testing.assert_frame_equal(*tables, atol=1e-5)


def test_head_scores_match_worked_example():
    ids = torch.tensor([[101, 7, 8, 7, 102]])
    attention = torch.full((1, 1, 5, 5), 0.2)
    attention[0, 0, 1] = torch.tensor([0.1, 0, 0.2, 0.7, 0])
    table = head_scores(attention, ids, special=ids > 100).set_index("pattern")
    expected = {"association": 0.45, "local": 1.7 / 3, "previous": 0.2, "induction": 0.2, "broadcast": 0.9 / 3}
    assert table.score[list(expected)].tolist() == pytest.approx(list(expected.values()))
    assert table.chance[["association", "local", "broadcast"]].tolist() == pytest.approx([0.2, 0.4, 0.4])
    assert table.loc["variable", ["score", "chance"]].isna().all()


@given(st.lists(st.lists(st.integers(0, 3), min_size=8, max_size=8), min_size=2, max_size=4), st.booleans())
def test_ideal_head_scores_one_and_uniform_head_scores_chance(rows, causal):
    ids = torch.tensor(rows)
    visible = torch.ones(8, 8).tril(0 if causal else 8)
    tokens = Tokens(ids >= 0, ids == 0, ids)
    for name, pattern in PATTERNS.items():
        ideal = build_target_mask(tokens, name, pattern) * visible + 1e-9 * visible
        heads = torch.stack([ideal, visible.expand_as(ideal)], 1)
        table = head_scores(heads / heads.sum(-1, keepdim=True), ids, special=ids == 0).query("pattern == @name")
        if table.queries.any():
            assert table.score.tolist() == pytest.approx([1, table.chance.iloc[0]], abs=1e-5)
        else:
            assert table.score.isna().all()


def test_repeated_bos_token_is_not_duplicate_token_target():
    result = cutaway.heads(tiny.build_text_model("llama"), ["[CLS] a b", "[CLS] c d"])
    assert get_pattern_scores(result, "association").score.isna().all()
    assert result.examples["inputs"][0]["tokens"] == ["[CLS]", "[CLS]", " a", " b"]


def test_intervals_are_student_t_over_inputs_and_accumulate_across_batches():
    values = torch.randn(9, generator=torch.Generator().manual_seed(0)).double()
    _, low, high = estimate(tally(values[:4]) + tally(values[4:]))
    assert (low, high) == pytest.approx(stats.t.interval(0.95, 8, values.mean(), stats.sem(values)))


def test_planted_heads_are_detected():
    model, current_inputs = tiny.build_text_model("bert"), {}
    model.module.register_forward_pre_hook(lambda _, __, inputs: current_inputs.update(inputs), with_kwargs=True)

    def plant_heads(pattern, site):
        ids, eye = current_inputs["input_ids"], torch.eye(pattern.shape[-1])
        duplicate_mask = (ids[:, :, None] == ids[:, None]) * (1 - eye) + 1e-6 * eye
        pattern = pattern.clone()
        pattern[:, 0], pattern[:, 3] = duplicate_mask / duplicate_mask.sum(-1, keepdim=True), eye.roll(1, 1)
        return pattern

    with model.hooks({"blocks.1.attn.hook_pattern": plant_heads}):
        result = cutaway.heads(model, count=8)
    assert result.finding.startswith("Head 1.0 is the strongest duplicate-token (association) head: it puts 100%")
    roles = result.tables["roles"].dropna(subset="role")
    assert roles[["layer", "head", "role"]].to_numpy().tolist() == [[1, 0, "association"], [1, 3, "next"]]
    assert roles.peak_offset.iloc[1] == 1


def test_random_model_has_no_detected_heads():
    result = cutaway.heads(tiny.build_text_model("bert", initializer_range=0.02), count=8)
    assert result.finding.startswith("No duplicate-token (association) or local head was found")
    assert not result.tables["heads"].detected.any()


def test_custom_pattern_works_from_python_and_from_file(cli, tmp_path):
    model_directory = tiny.save_text_model(tmp_path / "model", "gpt2")
    (tmp_path / "patterns.py").write_text("def two_back(tokens):\n    return tokens.offset == -2\n")
    status, *_ = cli(
        "heads",
        model_directory,
        "--count",
        4,
        "--patterns",
        f"{tmp_path}/patterns.py:two_back",
        "--out",
        tmp_path / "run",
    )
    result = cutaway.heads(model_directory, count=4, patterns={"two_back": lambda tokens: tokens.offset == -2})
    expected = result.tables["offsets"].query("offset == -2").eval("mass / query_fraction")
    assert status == 0
    for actual in (result, cutaway.open_run(tmp_path / "run")):
        np.testing.assert_allclose(get_pattern_scores(actual, "two_back").score, expected, atol=1e-6)
    with pytest.raises(cutaway.CutawayError, match="tensor of booleans"):
        cutaway.heads(model_directory, count=2, patterns=[lambda tokens: tokens.offset])


def test_head_scores_accepts_activation_cache_and_transformers_attentions():
    model = tiny.build_text_model("gpt2", attn_implementation="eager")
    ids = torch.tensor([model.tokenizer(text).input_ids for text in ("a b a c b", "c c d e d")])
    with model.record("*hook_pattern") as cache:
        model({"input_ids": ids})
    expected = cutaway.heads(model, ["a b a c b", "c c d e d"]).tables["heads"]
    for attention in (cache, model.module(ids, output_attentions=True).attentions):
        pd.testing.assert_frame_equal(head_scores(attention, ids), expected, atol=1e-5)


def build_vit_with_registers():
    torch.manual_seed(0)
    sizes = {"img_size": (32, 64), "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2, "reg_tokens": 2}
    return timm.create_model("vit_tiny_patch16_224", **sizes)


def test_local_pattern_on_images_uses_eight_neighbors_and_excludes_registers():
    model = cutaway.load(build_vit_with_registers())

    def attend_to_patch_below(pattern, site):
        return torch.eye(35).roll(8, 1).expand_as(pattern)

    with model.hooks({"blocks.0.attn.hook_pattern": attend_to_patch_below}):
        result = cutaway.heads(model, count=3)
    local = get_pattern_scores(result, "local").loc[0, 0]
    assert local.score == pytest.approx(3 / 4)  # the bottom row of the 4 x 8 grid has no patch below it
    assert local.chance == pytest.approx((4 * 3 + 16 * 5 + 12 * 8) / 32 / 35)
    assert get_pattern_scores(result, "broadcast").chance.iloc[0] == pytest.approx(3 / 35)
    assert get_pattern_scores(result, "association").score.isna().all()
    assert result.tables["roles"].loc[0, ["peak_rows_down", "peak_offset"]].tolist() == [1, 0]


def test_viewer_selects_clicked_head_and_shows_attention_to_later_tokens(open_report):
    model = tiny.build_text_model("bert")
    with model.hooks({"blocks.2.attn.hook_pattern": lambda p, site: torch.eye(p.shape[-1]).roll(1, 1).expand_as(p)}):
        page = open_report(cutaway.heads(model, ["a b a", "c d c"]))
    cell = page.locator("[data-name=next] .nsewdrag")
    box = cell.bounding_box()
    cell.click(position={"x": box["width"] * 3 / 8, "y": box["height"] * 5 / 6}, force=True)
    page.wait_for_selector(".summary:has-text('Head 2.1 puts 100.0%')")
    page.locator(".tokens span").nth(1).dispatch_event("pointerenter")
    assert page.locator(".tokens .target").all_text_contents() == [" b"]
    assert page.locator(".tokens .target").get_attribute("title") == "100.0%"
    rows = page.locator(".matrix .query-label").all_text_contents()
    assert sorted(row.strip() for row in rows) == ["[CLS]", "[SEP]", "a", "a", "b"]
    page.locator("th:text-is('next')").click()
    assert page.locator("tbody tr td").first.text_content() == "2"


def test_report_escapes_markup_in_tokens(open_report):
    markup_tokens = ["</script>", "<img/src=x/onerror=document.title='run'>", "<b>bold</b>"]
    tokenizer = tiny.transformers.PreTrainedTokenizerFast(tokenizer_object=tiny.build_tokenizer().backend_tokenizer)
    tokenizer.add_tokens(markup_tokens)
    module = tiny.build_text_module("bert", vocab_size=len(tokenizer))
    page = open_report(cutaway.heads(module, ["".join(markup_tokens * 2), "a b a"], tokenizer=tokenizer))
    assert page.locator(".tokens span").all_text_contents()[1:4] == markup_tokens
    assert {"</script>", "<img/src=x/…", "<b>bold</b>"} <= set(page.locator(".query-label").all_text_contents())
    assert page.title() == "cutaway heads"


def test_hovering_over_patch_shows_its_attention(open_report):
    model = cutaway.load(build_vit_with_registers())
    with model.hooks({"*hook_pattern": lambda pattern, site: torch.eye(35).roll(8, 1).expand_as(pattern)}):
        page = open_report(cutaway.heads(model, count=2))
    photograph = page.locator(".photograph")
    width, height = (photograph.bounding_box()[side] for side in ("width", "height"))
    photograph.hover(position={"x": 0.19 * width, "y": 0.12 * height})
    assert "100.0% goes to the targets" in page.locator(".readout").text_content()
    photograph.hover(position={"x": 0.62 * width, "y": 0.95 * height})
    assert " 0.0% goes to the targets" in page.locator(".readout").text_content()


def test_cli_writes_table_report_and_run_metadata(cli, tmp_path):
    model_directory = tiny.save_text_model(tmp_path / "my model", "albert")
    status, output, _ = cli("heads", model_directory, "--count", 6, "--seed", 3, "--out", tmp_path / "run")
    assert status == 0 and output.endswith(f"Report: {tmp_path / 'run' / 'report.html'}\n")
    table = pd.read_csv(tmp_path / "run" / "heads.csv")
    assert list(table.columns[:7]) == ["layer", "head", "pattern", "score", "low", "high", "chance"]
    pd.testing.assert_frame_equal(table, cutaway.heads(model_directory, count=6, seed=3).tables["heads"])
    run_metadata = json.loads((tmp_path / "run" / "run.json").read_text())
    assert (
        run_metadata["command"],
        run_metadata["seed"],
        run_metadata["inputs_per_process"],
        run_metadata["model"]["blocks"],
    ) == ("heads", 3, [6], 3)


def test_model_without_attention_raises_error_naming_it():
    with pytest.raises(cutaway.CutawayError, match=r"ResNet.*no attention"):
        cutaway.heads(timm.create_model("test_resnet"))


def test_large_attention_scores_are_not_mistaken_for_mask():
    model = tiny.build_text_model("bert")
    expected = get_pattern_scores(cutaway.heads(model, TEXTS), "local").loc[0, 1]
    with model.hooks({"blocks.0.attn.hook_q": lambda q, site: q * torch.tensor([1e4, 1, 1, 1e4])[:, None]}):
        pd.testing.assert_series_equal(get_pattern_scores(cutaway.heads(model, TEXTS), "local").loc[0, 1], expected)


def test_finding_reports_nan_attention():
    module = tiny.build_text_module("gpt2")
    module.transformer.h[1].attn.c_attn.weight.data[0, 0] = torch.nan
    assert cutaway.heads(module, TEXTS, tokenizer=tiny.build_tokenizer()).finding.startswith(
        "Attention is NaN from layer 1"
    )


def test_custom_module_accepts_text_with_tokenizer():
    block = torch.nn.TransformerEncoderLayer(16, 2, 24, batch_first=True)
    module = torch.nn.Sequential(torch.nn.Embedding(tiny.VOCABULARY_SIZE, 16), block).eval()
    table = cutaway.heads(module, TEXTS[:2], tokenizer=tiny.build_tokenizer("gpt2"), batch_size=2).tables["heads"]
    streams = [module[0](torch.tensor([tiny.build_tokenizer("gpt2")(text).input_ids])) for text in TEXTS[:2]]
    sink_attention = [block.self_attn(x, x, x, average_attn_weights=False)[1][0, :, 1:, 0].detach() for x in streams]
    np.testing.assert_allclose(
        table.query("pattern == 'broadcast'").score, torch.cat(sink_attention, 1).mean(1), atol=1e-5
    )


@pytest.mark.parametrize("family", ["bert", "gpt2", "mistral", "t5", "vit"])
@pytest.mark.parametrize("batch_size", [1, 5])  # 1: causal flag; 5: combined causal and padding mask
def test_chunked_attention_matches_unchunked(family, batch_size, monkeypatch):
    is_vision = family == "vit"
    model = (
        cutaway.load(build_vision_module("vit"), image_size=(32, 48)) if is_vision else tiny.build_text_model(family)
    )
    if family == "t5" and not model.module._supports_sdpa:
        pytest.skip("T5 has no fused attention in this version of transformers, so attention is not chunked")
    options = {"count": 3} if is_vision else {"data": TEXTS}
    unchunked = cutaway.heads(model, batch_size=batch_size, **options)
    monkeypatch.setitem(BACKENDS, "cpu", replace(CPU_BACKEND, attention_cells_per_chunk=1))
    monkeypatch.setattr(unfused, "QUERY_CHUNK_MULTIPLE", 3)
    query_counts = []
    with model.hooks(
        {"blocks.1.attn.hook_pattern": unfused.ChunkedReader(lambda value, _: query_counts.append(value.shape[2]))}
    ):
        chunked = cutaway.heads(model, batch_size=batch_size, **options)
    assert max(query_counts) == 3
    for name in ("heads", "offsets"):
        pd.testing.assert_frame_equal(chunked.tables[name], unchunked.tables[name], atol=1e-5)
    np.testing.assert_allclose(chunked.examples["attention1"], unchunked.examples["attention1"].astype(int), atol=1)
