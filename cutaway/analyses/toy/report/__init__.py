"""The reports of the four toys. Figures draw theory as lines, and simulation as dots or thin lines."""

from cutaway.analyses.toy.report.retrieval import build_retrieval_sections
from cutaway.analyses.toy.report.sgd import build_sgd_sections
from cutaway.analyses.toy.report.spiked import build_spiked_sections
from cutaway.analyses.toy.report.threshold import build_threshold_sections
from cutaway.report.result import Result, Section


def build_sections(result: Result) -> list[Section]:
    builders = {
        "toy.threshold": build_threshold_sections,
        "toy.spiked": build_spiked_sections,
        "toy.retrieval": build_retrieval_sections,
        "toy.sgd": build_sgd_sections,
    }
    return builders[result.run["page"]](result)
