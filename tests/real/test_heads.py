import pytest
import reference
import torch
import transformers

import cutaway
from cutaway.tasks.prose import load_sample_prose

BERT = "google-bert/bert-base-uncased"


def get_top_head_scores(result, pattern, count=1):
    rows = result.tables["heads"].query("pattern == @pattern").nlargest(count, "score")
    return {f"{row.layer}.{row.head}": row.score for row in rows.itertuples()}


def test_bert_has_known_heads_and_report_under_10_mb(cli, tmp_path):
    status, output, _ = cli("heads", BERT, "--out", tmp_path)
    result = cutaway.open_run(tmp_path)
    assert status == 0 and output.startswith("Head 3.0 is the strongest duplicate-token (association) head")
    assert get_top_head_scores(result, "association") == pytest.approx({"3.0": 0.95}, abs=0.02)
    assert set(get_top_head_scores(result, "local", 2)) == {"2.0", "2.9"}
    assert (tmp_path / "report.html").stat().st_size < 10_000_000


def test_randomly_initialized_bert_has_no_detected_heads():
    torch.manual_seed(0)
    module = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(BERT))
    result = cutaway.heads(module, count=8)
    assert (
        result.finding.startswith("No duplicate-token (association) or local head")
        and not result.tables["heads"].detected.any()
    )


@pytest.mark.parametrize(
    "name",
    [
        BERT,
        "albert/albert-base-v2",
        "openai-community/gpt2",
        "FacebookAI/roberta-base",
        "distilbert/distilbert-base-uncased",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_scores_match_reference_on_file_of_mixed_lengths(name, tmp_path):
    texts = [
        " ".join(line.split()[:word_count])
        for line, word_count in zip(load_sample_prose(), (2, 40, 9, 21, 33), strict=False)
    ]
    (tmp_path / "texts.txt").write_text("\n".join(texts))
    model = cutaway.load(name)
    table = cutaway.heads(model, tmp_path / "texts.txt", batch_size=4).tables["heads"]
    assert cutaway.heads(model, count=2).tables["heads"].query("pattern == 'variable'").queries.min() > 15
    eager_module = transformers.AutoModel.from_pretrained(name, attn_implementation="eager", dtype=torch.float32)
    reference.assert_same_scores(table, reference.compute_reference_head_scores(eager_module, model.tokenizer, texts))
