"""The workspace's paths, relative to its root, which is the current directory."""

from dataclasses import dataclass
from pathlib import Path

from fire_core.inference.file_names import MODELS_DIRECTORY, WEIGHTS_FILE

PARAMS = Path("params.yaml")
DVC_YAML = Path("dvc.yaml")
DVC_LOCK = Path("dvc.lock")

# Versioned by DVC. dvc.yaml names the same paths.
STORE = Path("store")
INPUTS = STORE / "inputs"
INPUTS_DVC = STORE / "inputs.dvc"
SOURCES = INPUTS / "sources"
INPUT_SPLIT = INPUTS / "split"
INPUT_PARENT = INPUTS / "parent"
PARENT_COPIES = INPUT_PARENT / "versions"
PLAN = STORE / "plan.json"
DEMO = STORE / "demo"
MERGED = STORE / "merged"
SPLITS = STORE / "splits"
SPLIT_SUMMARY = SPLITS / "summary.json"
LEDGER = STORE / "ledger.jsonl"
DATA_REPORT = STORE / "data-report.html"
PACKS = STORE / "packs"
PARENT = STORE / "parent"
CHANGE = STORE / "change"

# Registered bundles, by version.
REGISTERED = MODELS_DIRECTORY
CHAMPION = REGISTERED / "champion"
DEFAULT_KEEP_COUNT = 5  # how many of the newest `prune` keeps

RECORDED_FOOTAGE = Path("recorded-footage")  # written by `watch --record`
VERDICTS = Path("verdicts")  # the frames of reviewed events, copied from the event store

# MLflow's default names, so that `mlflow` finds them without options.
MLFLOW_DATABASE = Path("mlflow.db")
MLFLOW_ARTIFACTS = Path("mlruns")

# Machine-local state, which is neither versioned nor shared.
STATE = Path(".lookout")
MARKER = STATE / "workspace.json"
ORIGINS = STATE / "origins.json"
PROMOTION_LOG = STATE / "promotions.jsonl"
FAILURE = STATE / "failure.json"
EVENT_DATABASE = STATE / "events.db"
CACHE = STATE / "cache"
CHECKPOINTS = STATE / "checkpoints"
ABLATION = STATE / "ablation"
DATA_CHANGES = STATE / "data-changes"
LOGS = STATE / "logs"
STAGE_OUTPUT = LOGS / "stage-output.txt"  # of the stage that is running
PREFECT_HOME = STATE / "prefect"
BENTOML_HOME = STATE / "bentoml"

KEEP_NAME = ".keep"  # DVC restores no empty directory, and a stage cannot depend on a missing one
WEIGHTS_NAME = WEIGHTS_FILE


def get_manifest_path(split: str) -> Path:
    """Return the path of the manifest of the images in `split`."""
    return SPLITS / f"{split}.jsonl"


def get_clip_manifest_path(split: str) -> Path:
    """Return the path of the manifest of the clips in `split`."""
    return SPLITS / f"{split}.clips.jsonl"


def get_parent_copy_path(version: int) -> Path:
    """Return the path at which DVC versions the weights of `version`, when they are a warm start's parent."""
    return PARENT_COPIES / f"{version}.safetensors"


@dataclass(frozen=True)
class ModelFiles:
    """The outputs of one model's train, export, predict and evaluate stages."""

    directory: Path

    @classmethod
    def from_name(cls, model: str) -> ModelFiles:
        """Return the paths for `model`, a key of `models` in params.yaml."""
        return cls(STORE / "models" / model)

    @property
    def trained(self) -> Path:
        return self.directory / "trained"

    @property
    def weights(self) -> Path:
        return self.trained / WEIGHTS_NAME

    @property
    def history(self) -> Path:
        return self.trained / "history.csv"

    @property
    def bundle(self) -> Path:
        return self.directory / "bundle"

    @property
    def predictions(self) -> Path:
        return self.directory / "predictions"

    @property
    def evaluation(self) -> Path:
        return self.directory / "evaluation"

    @property
    def metrics(self) -> Path:
        return self.evaluation / "metrics.json"
