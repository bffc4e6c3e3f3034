import numpy as np
import pandas as pd
import pytest
import tiny
import torch

import cutaway
from cutaway.analyses.lego import report as lego_report
from cutaway.analyses.lego.config import LegoConfig, build_training_config
from cutaway.analyses.lego.models import Arm, ArmModelBuilder, LegoClassifier
from cutaway.analyses.lego.training import ArmTrainer
from cutaway.interventions.head_specs import build_head_specs
from cutaway.training import loop

SMALL_SETTINGS = {
    "variables": 3,
    "supervised": 2,
    "width": 64,
    "heads": 4,
    "depth": 2,
    "test_count": 50,
    "batch_size": 8,
}


def build_config(**overrides):
    options = LegoConfig(**{"dtype": "float32", "steps": 200} | overrides)
    return build_training_config("quick", "Z2", options, None, torch.device("cpu"))


@pytest.fixture(scope="module")
def plant_run(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("lego")
    settings = SMALL_SETTINGS | {"supervised": 1, "steps": 90, "batch_size": 16, "skew": 0, "dtype": "float32"}
    head_options = {"arms": ["plant"], "offsets": [3]}  # offset of the first variable's value
    return cutaway.lego(**head_options, seeds=[0], save_models=True, out=output_directory, **settings), output_directory


def test_training_fits_supervised_variables_in_every_table(plant_run):
    tables = plant_run[0].tables
    assert tables["runs"].fitted.all() and 0 < tables["runs"].steps_to_fit[0] <= 90
    accuracy = tables["accuracy"]
    assert list(accuracy.columns[:6]) == ["arm", "seed", "step", "depth", "variable", "accuracy"]
    assert set(accuracy.query("step == 90").depth) == {2, 4, 8, 12}
    assert accuracy.query("step == 0").accuracy.max() < 0.8
    probe_accuracy = tables["probes"].query("layer == 0").set_index("variable").accuracy
    assert probe_accuracy[0] > 0.95 and probe_accuracy[2] < 0.7
    before = tables["heads"].query("when == 'before' and pattern == 'variable'").groupby("head").score
    assert before.min()[0] > 0.9 and before.max()[3] < 0.2
    assert before.size()[0] == 2  # both layers


def test_report_renders_and_trained_models_load(plant_run, open_report):
    result, output_directory = plant_run
    assert "Linear probes by layer and variable" in open_report(cutaway.open_run(output_directory)).inner_text("body")
    assert cutaway.load(output_directory / "models" / "plant-0").depth == 2
    assert "plant: fits in 1 of 1 seeds" in result.finding


def test_arms_differ_only_in_treated_weights():
    builder = ArmModelBuilder(build_config(**SMALL_SETTINGS), None, build_head_specs((2, 1)), torch.device("cpu"))
    weights = {
        arm: builder.build_initialized_classifier(Arm(arm, 4), None).state_dict() for arm in ("random", "plant", "pin")
    }

    def find_changed_modules(arm):
        baseline_weights = weights["random"]
        return {
            name.split(".")[-2]
            for name, weight in weights[arm].items()
            if name not in baseline_weights or not weight.equal(baseline_weights[name])
        }

    assert find_changed_modules("plant") == {"query", "key"} and find_changed_modules("pin") == {"convolution"}


@pytest.mark.parametrize(("shared", "depths"), [(True, [1, 3, 8]), (False, [1, 3])])
def test_single_pass_logits_match_separate_pass_per_depth(shared, depths):
    config = build_config(**SMALL_SETTINGS | {"depth": 3, "shared": shared})
    builder = ArmModelBuilder(config, None, [], torch.device("cpu"))
    classifier, batch = builder.build_classifier(Arm("random", 0)), builder.encoder(config.sample_chains(5, 0))
    torch.testing.assert_close(
        classifier.compute_logits_by_depth(batch, depths),
        torch.stack([classifier(batch, depth=depth) for depth in depths]),
    )


@pytest.mark.slow
def test_interrupted_run_resumes_to_same_tables(tmp_path, monkeypatch):
    settings = SMALL_SETTINGS | {"arms": ["random", "mimic"], "seeds": [1], "steps": 8, "mimic_steps": 3, "group": "D3"}
    uninterrupted, steps, compute_loss = cutaway.lego(**settings), [], LegoClassifier.compute_loss

    def interrupt_thirteenth_step(*args):
        steps.append(1)
        if len(steps) == 13:
            raise KeyboardInterrupt
        return compute_loss(*args)

    monkeypatch.setattr(LegoClassifier, "compute_loss", interrupt_thirteenth_step)
    monkeypatch.setitem(loop.train_model.__kwdefaults__, "checkpoint_seconds", 0)
    with pytest.raises(KeyboardInterrupt):
        cutaway.lego(**settings, out=tmp_path)
    resumed = cutaway.lego(**settings, out=tmp_path)
    assert len(steps) == 17  # only the interrupted step runs twice
    for name, table in uninterrupted.tables.items():
        pd.testing.assert_frame_equal(resumed.tables[name], table, check_exact=True)


def test_pretrained_encoder_supports_every_arm_and_is_unchanged():
    model = tiny.build_text_model("bert", num_hidden_layers=1, num_attention_heads=2)
    weights = [weight.clone() for weight in model.module.parameters()]
    arms = ["pretrained", "graft", "pin"]
    result = cutaway.lego(model=model, donor=model, arms=arms, variables=2, seeds=[0], steps=2, hold=1, test_count=10)
    assert all(map(torch.equal, weights, model.module.parameters()))
    scores = result.tables["heads"].query("pattern == 'variable' and head == 0").set_index(["arm", "when"]).score
    assert (
        scores["pin", "after"] == pytest.approx(1) and scores["pretrained", "before"] != scores["pretrained", "after"]
    )
    assert "a KL term also holds" in result.finding


def test_hold_term_pulls_heads_to_targets_and_is_excluded_from_logged_loss():
    with torch.inference_mode():  # as an evaluation script might call it
        result = cutaway.lego(
            arms=["random", "held"], seeds=[0], steps=12, hold=5, learning_rate=0.02, **SMALL_SETTINGS
        )
    first = result.tables["losses"].query("step == 1").loss
    assert first.max() == pytest.approx(first.min(), abs=0.01)
    after = result.tables["heads"].query("when == 'after' and head == 1 and pattern == 'local'")
    scores = after.groupby("arm").score.mean()
    assert scores["held"] > scores["random"] + 0.1


@pytest.mark.parametrize(("name", "message"), [("three", "LAYER.HEAD"), ("9.0", "no head 9.0")])
def test_invalid_donor_head_raises(name, message):
    with pytest.raises(cutaway.CutawayError, match=message):
        cutaway.lego(donor=tiny.build_text_model("bert"), association=[name])


def build_accuracy_curves(*by_step):
    rows = [
        (100 * step, 5, variable, accuracy)
        for step, values in enumerate(by_step)
        for variable, accuracy in enumerate(values)
    ]
    return pd.DataFrame(rows, columns=["step", "depth", "variable", "accuracy"]).assign(sentences=200)


def test_extrapolation_is_evaluated_only_for_fitted_runs():
    config, final_accuracies = (
        build_config(variables=4, supervised=2),
        {"good": [1, 0.99, 0.9, 0.6], "poor": [1, 0.98, 1, 1]},
    )
    curves_by_arm = {
        arm: build_accuracy_curves([0.5] * 4, [0.5] * 4, end).assign(arm=arm, seed=0)
        for arm, end in final_accuracies.items()
    }
    runs = pd.DataFrame(
        {"arm": arm, "seed": 0, **lego_report.summarize_run(arm_curves, 5, config)}
        for arm, arm_curves in curves_by_arm.items()
    )
    table = lego_report.build_extrapolation_table(pd.concat(curves_by_arm.values()), runs, config)
    assert table.unsupervised_accuracy.tolist() == pytest.approx([0.75, np.nan], nan_ok=True)
    assert table.variables_beyond[0] == 1
    assert "No run of poor reached 99%" in lego_report.format_summary(runs, table, config)


@pytest.mark.parametrize(
    ("middle", "end", "shortcut", "steps"),
    [
        ([1, 0.5, 0.95], [1, 1, 1], True, 200),
        ([1, 0.95, 0.5], [1, 1, 1], False, 200),
        ([1, 0.5, 0.6], [1, 0.5, 0.6], False, np.nan),  # within sampling error for 200 sentences
        ([1, 0.5, 0.6], [1, 0.5, 0.7], True, np.nan),
        ([1, 1, 1], [1, 0.98, 1], False, np.nan),
    ],
)
def test_shortcut_is_detected_when_last_variable_leads_its_predecessor(middle, end, shortcut, steps):
    row = lego_report.summarize_run(
        build_accuracy_curves([0.5] * 3, middle, end), 5, build_config(variables=3, supervised=3)
    )
    assert row["shortcut"] is shortcut and row["steps_to_fit"] == pytest.approx(steps, nan_ok=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--variables 27", "1 to 26"),
        ("--variables 1", "at least 2"),
        ("--supervised 9", "between 1 and 8"),
        ("--arms pretrained", "needs --model"),
        ("--arms grafted", "Unknown arm 'grafted'"),
        ("--seeds -1", "non-negative integers"),
        ("--no-shared --test-depths 40", "shared block"),
        ("--model x --width 8", "--width"),
        ("--arms random --width 100 --heads 3", "does not divide"),
        ("--arms plant --copies 3", "only 3"),
        ("--batch-size 1000000000", "GB"),
    ],
)
def test_invalid_options_exit_before_creating_output_directory(cli, tmp_path, arguments, message):
    status, _, error = cli("lego", *arguments.split(), "--out", tmp_path / "run")
    assert status == 2 and message in error and not (tmp_path / "run").exists()


def test_looped_preset_has_offset_heads_codes_and_their_control():
    result = cutaway.lego(
        preset="looped", donor=tiny.build_text_model("bert"), variables=3, seeds=[0], steps=1, test_count=10
    )
    treatments = result.tables["arms"].set_index("arm").treatment
    assert treatments.index.tolist() == ["random", "embeddings", "graft"]
    assert all(part in treatments["graft"] for part in ("offset +2", "offset +3", "their own embeddings"))
    assert "a normalized stream" in result.tables["recipe"].value[0]


@pytest.mark.slow
def test_looped_preset_extrapolates_when_iterated_further():
    options = {
        "variables": 5,
        "supervised": 3,
        "steps": 300,
        "test_count": 100,
        "test_depths": [24],
        "dtype": "float32",
    }
    table = cutaway.lego(preset="looped", arms=["plant"], seeds=[0], **options).tables["extrapolation"]
    assert table.set_index("depth").worst_variable[24] > 0.9


def run_on_small_bert(**options):
    size = {"width": 32, "heads": 2, "depth": 2, "variables": 3, "test_count": 10, "dtype": "float32"}
    return cutaway.lego(**size | {"batch_size": 4, "steps": 3, "mimic_steps": 2} | options)


@pytest.mark.slow
def test_stacked_arms_have_the_losses_of_separate_runs():
    options = {"preset": "gpu", "arms": ["random", "plant"], "seeds": [0, 1], "learning_rate": 0.01}
    stacked, separate = (run_on_small_bert(stack=stack, **options).tables["losses"] for stack in (True, False))
    pd.testing.assert_frame_equal(stacked, separate, atol=1e-4)
    assert stacked.query("step == 3").loss.round(3).nunique() == 4


def build_paper_builder(**options):
    config = build_training_config("paper", "Z2", LegoConfig(**options), None, torch.device("cpu"))
    return ArmModelBuilder(config, None, build_head_specs((2, 1)), torch.device("cpu"))


def test_paper_preset_has_the_authors_model_and_200_epochs_in_every_arm():
    builder = build_paper_builder()
    model_config, config = builder.model_config, builder.training_config
    assert (model_config.model_type, model_config.intermediate_size, model_config.hidden_dropout_prob) == (
        "bert",
        3072,
        0.1,
    )
    settings = [(item.batch_size, item.steps) for item in map(config.adapt_to_arm, ("random", "mimic"))]
    assert settings == [(1000, 24_000), (400, 60_000)] and not config.hold and not config.skew


def test_paper_preset_trains_with_dropout_on_epochs_of_fixed_sentences(monkeypatch):
    monkeypatch.setattr("cutaway.analyses.lego.training.PAPER_SENTENCE_COUNT", 12)
    trainer = ArmTrainer(build_paper_builder(width=24, depth=1, batch_size=4, test_count=10), Arm("random", 0), None)
    first, second = (
        torch.cat([trainer.sample_training_batch(step).input_ids for step in steps]).tolist()
        for steps in (range(3), range(3, 6))
    )
    assert first != second and sorted(first) == sorted(second)
    batch, classifier = trainer.sample_training_batch(0), trainer.classifier
    assert not classifier.train()(batch).equal(classifier(batch)) and classifier.eval()(batch).equal(classifier(batch))


def test_embedding_control_differs_from_plant_only_in_queries_and_keys():
    config = build_training_config("quick", "Z2", LegoConfig(variables=3), 32, torch.device("cpu"))
    builder = ArmModelBuilder(config, tiny.build_text_model("bert"), build_head_specs((2, 1)), torch.device("cpu"))
    control, planted = (builder.build_initialized_classifier(Arm(arm, 1), None) for arm in ("embeddings", "plant"))
    weights = control.state_dict()
    changed = {name.split(".")[-2] for name, weight in planted.state_dict().items() if not weight.equal(weights[name])}
    assert changed == {"query", "key"} and config.hold == 0
    assert not planted.train().body.training
