import pytest
import torch
import transformers

import cutaway
from cutaway.probes import head_scores
from cutaway.tasks import lego

BERT = "google-bert/bert-base-uncased"


@pytest.fixture(scope="module")
def bert():
    return cutaway.load(BERT)


def test_both_heads_transfer_to_every_layer_of_untrained_bert(bert, tmp_path):
    result = cutaway.transplant(bert, count=4, max_length=128, out=tmp_path)
    assert result.finding.startswith("With graft, all 24 heads transferred")
    assert result.tables["given"].donor_head[0] == "3.0"
    model = transformers.AutoModel.from_pretrained(tmp_path / "model", attn_implementation="eager")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    ids = tokenizer([sentence.text for sentence in lego.sample_sentences(16, seed=77)], return_tensors="pt")[
        "input_ids"
    ]
    with torch.no_grad():
        attention = model(ids, output_attentions=True).attentions
    variable_mask = torch.isin(ids, torch.tensor(tokenizer.convert_tokens_to_ids(list(lego.LEGO_VOCABULARY[:26]))))
    table = head_scores(attention, ids, special=ids < 103, variable=variable_mask)
    min_layer_scores = table.groupby(["pattern", "layer"]).score.max().groupby("pattern").min()
    assert min_layer_scores["variable"] >= 0.85 and min_layer_scores["local"] >= 0.9


def test_grafted_heads_learn_lego_chain_and_generalize_to_longer_chains(bert):
    result = cutaway.lego(donor=bert, arms=["graft"], seeds=[0], steps=600, test_count=200)
    final_accuracy = result.tables["accuracy"].query("step == 600").set_index(["depth", "variable"]).accuracy
    assert (
        final_accuracy[10][:4].min() >= 0.95 and final_accuracy[10][7] < 0.65 and final_accuracy[40][4:].mean() >= 0.85
    )
