# isort: off
# Each line of this group registers an analysis: as `cutaway.NAME`, and as a command, in this order.
from .analyses.heads.analysis import heads as heads
from .analyses.transplant.analysis import transplant as transplant
from .analyses.lego.analysis import lego as lego
from .analyses.knockout.analysis import knockout as knockout
from .analyses.patch_activations.analysis import patch_activations as patch_activations
from .analyses.find_circuit.analysis import find_circuit as find_circuit
from .analyses.attribute_logits.analysis import attribute_logits as attribute_logits
from .analyses.probe_layers.analysis import probe_layers as probe_layers
from .analyses.registers.analysis import registers as registers
from .analyses.lesion.analysis import lesion as lesion
from .analyses.stream.analysis import stream as stream
from .analyses.features.analysis import features as features
from .analyses.diff.analysis import diff as diff
from .analyses.depth.analysis import depth as depth
from .analyses.landscape.analysis import landscape as landscape
from .analyses.shatter.analysis import shatter as shatter
from .analyses.toy.analysis import toy as toy
from .analyses.gpt.analysis import gpt as gpt

# isort: on
from .activations import collect_activations as collect_activations
from .analyses.registers.export import patch_features as patch_features
from .attention_view import AttentionView as AttentionView
from .attention_view import plot_attention as plot_attention
from .data.batching import Batch as Batch
from .errors import CutawayError as CutawayError
from .hooks.replay import Variant as Variant
from .models.loading import load as load
from .models.model import Model as Model
from .models.pruning import reorder as reorder
from .models.registers import LearnableRegisters as LearnableRegisters
from .models.registers import RegisterNeurons as RegisterNeurons
from .report.chart import plot_heatmap as plot_heatmap
from .report.comparison import side_by_side as side_by_side
from .report.export import save_figure as save_figure
from .report.result import Result as Result
from .report.result import Section as Section
from .report.result import open_run as open_run
from .runtime.analysis import analysis as analysis
from .runtime.context import RunContext as RunContext
from .runtime.distributed import across_processes as across_processes
from .runtime.series import Tracker as Tracker
from .tasks.base import Example as Example
from .tasks.base import Task as Task
