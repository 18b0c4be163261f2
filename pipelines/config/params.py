"""The settings tree: its schema, params.yaml, and the `--preset` and `--set` overrides."""

import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import Field, StringConstraints, ValidationError, field_validator
from ruamel.yaml import YAML, RoundTripRepresenter

from fire_core.data.source import SourceSettings
from fire_core.data.split import SplitSettings
from fire_core.data.synthetic import DemoSettings
from fire_core.documents import DocumentError, parse_yaml, read_yaml
from fire_core.errors import LookoutError
from fire_core.evaluation.comparison import GateSettings
from fire_core.settings import Settings
from fire_core.training.change_recipe import ChangeRecipe
from fire_core.training.presets import PRESETS, detect_default_preset, get_default_recipe, get_preset_recipes
from fire_core.training.recipe import Recipe
from fire_core.training.verifier_recipe import VerifierRecipe
from pipelines.config.warm_start import Parent
from pipelines.workspace import layout
from pipelines.workspace.files import write_text

_REMOVABLE_SECTIONS = ("models", "sources")  # whose entries `--set SECTION.NAME=null` removes
_ABSENT = object()  # a key that one side of a merge lacks; None is a valid value

# A model's name becomes part of a shell command, a path and a dotted key.
ModelName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z][A-Za-z0-9_-]{0,63}$")]
# A registered model's name becomes part of an MLflow query and a models:/ URI.
RegistryName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z][A-Za-z0-9_.-]{0,63}$")]
# A source's name is a directory name.
SourceName = Annotated[str, StringConstraints(pattern=r"^[^./\x00][^/\x00]*$")]


class Params(Settings):
    """The content of params.yaml."""

    preset: str | None = None  # chosen by the first run
    sources: dict[SourceName, SourceSettings] = Field(default_factory=dict)
    demo: DemoSettings = DemoSettings()
    split: SplitSettings = SplitSettings()
    models: dict[ModelName, Recipe] = Field(default_factory=dict)
    verifier: VerifierRecipe | None = VerifierRecipe()  # trains only if val has negatives; None turns it off
    false_alarm_rate: float = Field(0.03, ge=0, le=1)  # of val's negative images; thresholds are chosen to meet it
    change: ChangeRecipe | None = ChangeRecipe()  # trains only if there is footage; None turns it off
    false_alerts_per_day: float = Field(1, gt=0)  # for each camera; alert thresholds are chosen on val to meet it
    launcher: str | None = None  # replaces `python` in the train stage
    warm_start: int | str = "off"
    parent: Parent = Parent()
    gate: GateSettings = GateSettings()
    model_name: RegistryName = "fire-lookout"  # in MLflow's registry; also names the experiment
    bento_export: str | None = Field(None, min_length=1)  # a directory or URL that receives each champion's bento

    @field_validator("preset")
    @classmethod
    def _check_preset(cls, preset: str | None) -> str | None:
        if preset is not None and preset not in PRESETS:
            raise ValueError(f"{preset!r} is not one of {', '.join(PRESETS)}")
        return preset

    @field_validator("warm_start", mode="before")
    @classmethod
    def _parse_warm_start(cls, value: Any) -> Any:
        if value is None or value is False:  # YAML 1.1 tools convert an unquoted `off` to false
            return "off"
        return int(value) if isinstance(value, str) and value.isdecimal() else value

    @field_validator("bento_export")
    @classmethod
    def _reject_credentials(cls, location: str | None) -> str | None:
        if location and urlsplit(location).password:
            raise ValueError("params.yaml is logged to MLflow, so pass credentials in environment variables instead")
        return location

    @property
    def is_demo(self) -> bool:
        return not self.sources

    def resolve_recipe(self, recipe: Recipe) -> Recipe:
        """Return `recipe` as it will train: without sources, at the size of the demo scenes."""
        if not self.is_demo:
            return recipe
        return validate_settings(Recipe, recipe.model_dump() | {"size": self.demo.size}, "demo")

    def resolve_change_recipe(self) -> ChangeRecipe | None:
        """Return `change` as it will train: without sources, briefly, since the generated footage is simple."""
        if not (self.change and self.is_demo):
            return self.change
        limits = {"epochs": min(self.change.epochs, 3), "steps": min(self.change.steps, 60)}
        return self.change.model_copy(update=limits)


def validate_settings[Tree: Settings](settings_class: type[Tree], tree: Any, origin: str) -> Tree:
    """Return `tree` as a `settings_class`, or raise a one-line LookoutError that begins with `origin`."""
    try:
        return settings_class.model_validate(tree)
    except ValidationError as error:
        first_error = error.errors()[0]
        key = ".".join(str(part) for part in first_error["loc"] if part != "[key]")
        reason = (
            "no such setting"
            if first_error["type"] == "extra_forbidden"
            else first_error["msg"].removeprefix("Value error, ")
        )
        raise LookoutError(": ".join(filter(None, (origin, key, reason)))) from error


class _PlainRepresenter(RoundTripRepresenter):
    """Writes null explicitly, and quotes the strings that YAML 1.1 parses as booleans."""

    def represent_data(self, data: Any) -> Any:
        if data is None:
            return self.represent_scalar("tag:yaml.org,2002:null", "null")
        if isinstance(data, str) and data.lower() in ("on", "off", "yes", "no"):
            return self.represent_scalar("tag:yaml.org,2002:str", data, style='"')
        return super().represent_data(data)


def write_yaml(path: Path, tree: Mapping[str, Any]) -> None:
    """Write `tree` to `path`, keeping the comments and key order of an existing file."""
    yaml = YAML()
    yaml.width = 1000
    yaml.Representer = _PlainRepresenter
    text = io.StringIO()
    yaml.dump(_update_tree(yaml.load(path.read_bytes()) if path.exists() else None, tree), text)
    write_text(path, text.getvalue())


def _update_tree(old: Any, new: Any) -> Any:
    if not (old and isinstance(old, dict) and isinstance(new, Mapping)):
        return old if old == new else new
    for key in [key for key in old if key not in new]:
        del old[key]
    for key, value in new.items():
        old[key] = _update_tree(old.get(key), value)
    return old


def load_params() -> Params:
    """Read params.yaml. Without it, every setting has its default."""
    tree = read_yaml(layout.PARAMS) if layout.PARAMS.exists() else None
    return validate_settings(Params, tree or {}, str(layout.PARAMS))


def load_model_name() -> str:
    """Read `model_name` alone, so that a mistake in another setting does not prevent a rollback."""
    tree = read_yaml(layout.PARAMS) if layout.PARAMS.exists() else None
    selected = {"model_name": tree["model_name"]} if isinstance(tree, dict) and "model_name" in tree else {}
    return validate_settings(Params, selected, str(layout.PARAMS)).model_name


def save_params(params: Params, base: Params | None = None) -> None:
    """Write `params` to params.yaml.

    `base` is what the caller loaded before making its changes. If it is given, only those changes are written, and
    every key that was edited in the file since then keeps its edited value.
    """
    tree = params.model_dump(mode="json")
    if base is not None:
        tree = _merge_changes(base.model_dump(mode="json"), tree, load_params().model_dump(mode="json"))
    write_yaml(layout.PARAMS, tree)


def _merge_changes(base: Any, changed: Any, on_disk: Any) -> Any:
    """Return the three-way merge of two versions of `base`. In a conflict, `on_disk` wins."""
    if on_disk == base:
        return changed
    if not all(isinstance(node, dict) for node in (base, changed, on_disk)):
        return on_disk
    merged = {
        key: _merge_changes(*(node.get(key, _ABSENT) for node in (base, changed, on_disk))) for key in on_disk | changed
    }
    return {key: value for key, value in merged.items() if value is not _ABSENT}


def apply_preset(params: Params, preset: str | None) -> Params:
    """Replace the models with those of `preset`, unless it is the current one. The first call picks a default."""
    if params.preset is not None and preset in (None, params.preset):
        return params
    preset_name = preset or detect_default_preset()
    tree = validate_settings(Params, params.model_dump() | {"preset": preset_name}, "--preset").model_dump()
    user_models = params.models if preset is None else {}
    return validate_settings(Params, tree | {"models": user_models or get_preset_recipes(preset_name)}, "--preset")


def apply_assignments(params: Params, assignments: Sequence[str], option: str = "--set") -> Params:
    """Apply `key=value` strings in order. They are validated together, and that error names `option`."""
    tree = params.model_dump(mode="json")
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not (key and equals):
            raise LookoutError(f"--set {assignment}: expected key=value")
        if key == "preset":
            raise LookoutError(f"--set {assignment}: use --preset")
        for path in _resolve_key(tree, key):
            _assign_value(tree, path, text, assignment)
    return validate_settings(Params, tree, option)


def _resolve_key(tree: dict[str, Any], key: str) -> list[list[str]]:
    section, _, rest = key.partition(".")
    if section not in tree and section in Recipe.model_fields:
        return [["models", model, *key.split(".")] for model in tree["models"]]
    if section == "sources" and rest:
        # A source is named after a directory, so its name may contain dots.
        names = [name for name in tree["sources"] or () if f"{rest}.".startswith(f"{name}.")]
        if not names:
            raise LookoutError(f"--set {key}: no such source; add one with `lookout data add PATH`")
        name = max(names, key=len)
        return [["sources", name, *rest.removeprefix(name).split(".")[1:]]]
    return [key.split(".")]


def _assign_value(tree: dict[str, Any], path: list[str], text: str, assignment: str) -> None:
    *parents, leaf = path
    if path[0] == "models" and path[2:] == ["architecture"] and path[1] not in tree["models"]:
        validate_settings(Recipe, {"architecture": text}, f"--set {assignment}")
        tree["models"][path[1]] = get_default_recipe(text, tree["preset"]).model_dump(mode="json")
    node = tree
    for part in parents:
        if not isinstance(node.get(part), dict):
            hint = f"no such model; add it with models.{part}.architecture=NAME" if node is tree["models"] else None
            raise LookoutError(f"--set {assignment}: {hint or 'no such setting'}")
        node = node[part]
    value = _parse_value(text, node.get(leaf))
    if len(parents) == 1 and parents[0] in _REMOVABLE_SECTIONS and value is None:
        if node.pop(leaf, None) is None:
            raise LookoutError(f"--set {assignment}: {leaf} is not one of the {parents[0]}")
    elif not parents and leaf in _REMOVABLE_SECTIONS and not isinstance(value, dict):
        raise LookoutError(f"--set {assignment}: name one of them, as in {leaf}.NAME=null")
    else:
        node[leaf] = value


def _parse_value(text: str, current: Any) -> Any:
    """Parse a number, boolean, null or bracketed value as YAML. Anything else, such as a path, stays a string."""
    if isinstance(current, list) and text and not text.startswith("[") and text != "null":
        return [_parse_value(item.strip(), None) for item in re.split("[,:]", text)]
    if not re.fullmatch(r"[\[{].*[\]}]|[\w.+-]*", text):
        return text
    try:
        value = parse_yaml(text, "--set")
    except DocumentError:
        return text
    return value if value is None or isinstance(value, int | float) or text[0] in "[{" else text
