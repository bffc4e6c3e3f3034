"""Cases for `patch_activations`, with TransformerLens as the peer, and for `find_circuit`."""

from functools import partial

from case_registry import Peer, Workload, load_cached_model, register_case
from paired_passes import run_attribution_passes, run_circuit_passes, run_patching_passes, write_pairs
from random_models import save_gpt2
from transformer_lens_baseline import load_bridge, run_patching_sweep

CIRCUIT_COUNT = 60  # about as many as `find_circuit` runs with one method and two draws


def build_patching_workload(component: str, first_difference: int, scale: int) -> Workload:
    directory = save_gpt2()
    model, pairs = load_cached_model(directory), write_pairs(2 * scale, first_difference)
    description = f"GPT-2, {component} sweep, {2 * scale} pairs of 15 tokens that differ from token {first_difference}"
    run_peer = partial(run_patching_sweep, load_bridge(directory), pairs, component)
    peer = Peer("`patching`", run_peer, lambda result: result.tables["effects"].effect)
    run_lower_bound = partial(run_patching_passes, model, pairs, component)
    options = {"data": pairs.path, "components": [component]}
    return Workload("patch_activations", description, run_lower_bound, [directory], options=options, peer=peer)


for component in ("residual", "head"):
    for name, first_difference in (("late", 10), ("early", 0)):
        register_case(f"patch_activations_{component}_{name}")(
            partial(build_patching_workload, component, first_difference)
        )


@register_case("find_circuit")
def build_circuit_workload(scale: int) -> Workload:
    directory = save_gpt2()
    model, pairs = load_cached_model(directory), write_pairs(4 * scale, 10)

    def run_lower_bound() -> None:
        run_attribution_passes(model, pairs.select_first(2 * scale))
        run_circuit_passes(model, pairs.select_first(2 * scale), CIRCUIT_COUNT)

    options = {"data": pairs.path, "methods": ["eap-ig"], "draws": 2}
    description = f"GPT-2, {4 * scale} pairs of 15 tokens that differ from token 10"
    return Workload("find_circuit", description, run_lower_bound, [directory], options=options)
