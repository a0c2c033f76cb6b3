"""Say how good an embedding is: make a dataset with `from_store` or `from_arrays`, then run a probe or `evaluate`."""

from typing import TYPE_CHECKING

from slidewise.engine.core.lazy import lazy_names
from slidewise.probes.cohort.settings import Protocol, TableOptions
from slidewise.probes.solvers.settings import Compute, Linear, Retrieval, Robustness, Svm, Tsne

if TYPE_CHECKING:
    from slidewise.probes.cohort.annotations import Annotations as Annotations
    from slidewise.probes.cohort.dataset import Dataset as Dataset
    from slidewise.probes.cohort.dataset import from_arrays as from_arrays
    from slidewise.probes.cohort.stored import from_store as from_store
    from slidewise.probes.evaluation import evaluate as evaluate
    from slidewise.probes.linear import linear_probe as linear_probe
    from slidewise.probes.report.files import write_report as write_report
    from slidewise.probes.retrieval import retrieval_probe as retrieval_probe
    from slidewise.probes.robustness import robustness_probe as robustness_probe
    from slidewise.probes.scoring.results import Result as Result
    from slidewise.probes.study.run import run_study as run_study
    from slidewise.probes.svm import svm_probe as svm_probe
    from slidewise.probes.tile_scores import paint_scores as paint_scores
    from slidewise.probes.tsne import tsne_probe as tsne_probe

_MODULES = {
    "Annotations": "cohort.annotations",
    "Dataset": "cohort.dataset",
    "Result": "scoring.results",
    "evaluate": "evaluation",
    "from_arrays": "cohort.dataset",
    "from_store": "cohort.stored",
    "linear_probe": "linear",
    "paint_scores": "tile_scores",
    "retrieval_probe": "retrieval",
    "robustness_probe": "robustness",
    "run_study": "study.run",
    "svm_probe": "svm",
    "tsne_probe": "tsne",
    "write_report": "report.files",
}
__all__ = ["Compute", "Linear", "Protocol", "Retrieval", "Robustness", "Svm", "TableOptions", "Tsne"]
__all__ += list(_MODULES)
__getattr__ = lazy_names(__name__, _MODULES)
