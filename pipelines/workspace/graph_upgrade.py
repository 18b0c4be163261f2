"""Upgrade a dvc.yaml that the user has edited, keeping their stages, entries and comments."""

import io
from typing import Any

from ruamel.yaml import YAML, YAMLError

from fire_core.errors import LookoutError
from fire_core.logs import log_message
from pipelines.workspace import layout
from pipelines.workspace.files import write_text

_OUTPUT_KEYS = ("outs", "metrics", "plots")
_CODE_LINKS = f"{layout.STATE}/code/"
_BACKUP = layout.STATE / "dvc.yaml.before-upgrade"


def upgrade_edited_graph(template_text: str) -> None:
    """Add the template's missing stages, dependencies, parameters and outputs to dvc.yaml.

    Log the lines to add and raise LookoutError if a stage of the user's has the name of a new one.
    """
    text = layout.DVC_YAML.read_text(encoding="utf-8-sig")
    try:
        graph = _create_yaml().load(text)
        stages, template = graph["stages"], _create_yaml().load(template_text)["stages"]
    except (YAMLError, KeyError, TypeError) as error:
        raise LookoutError(f"{layout.DVC_YAML}: it has no readable `stages`; repair it, or delete it") from error
    before = _dump_yaml(graph)
    output_stages = {path: name for name, stage in template.items() for path in _list_outputs(_get_body(stage))}
    for index, (name, template_stage) in enumerate(template.items()):
        if name not in stages:
            stages.insert(min(index, len(stages)), name, template_stage)
        elif ("do" in stages[name]) == ("do" in template_stage) and _is_same_stage(stages[name], template_stage):
            _merge_stage(name, _get_body(stages[name]), _get_body(template_stage), output_stages)
        else:
            for line in _dump_yaml({name: template_stage}).splitlines():
                log_message(f"  {line}")
            raise LookoutError(f"{layout.DVC_YAML}: rename your stage {name}, and add the lines above under `stages`")
    if (after := _dump_yaml(graph)) != before:
        write_text(_BACKUP, text)
        write_text(layout.DVC_YAML, after)
        log_message(f"Added this release's stages to the edited {layout.DVC_YAML}. The previous file is {_BACKUP}.")


def _is_same_stage(stage: Any, template_stage: Any) -> bool:
    """Return whether `stage` is an edit of `template_stage`, and not an unrelated stage of the same name."""
    body, template_body = _get_body(stage), _get_body(template_stage)
    return template_body["cmd"] in str(body.get("cmd")) or bool(_list_outputs(body) & _list_outputs(template_body))


def _merge_stage(name: str, body: Any, template_body: Any, output_stages: dict[str, str]) -> None:
    outputs = _list_outputs(body)
    for key in ("deps", "params", *_OUTPUT_KEYS):
        entries, template_entries = body.get(key) or [], template_body.get(key, [])
        for entry in list(entries):
            path = _get_path(entry)
            is_moved = key in _OUTPUT_KEYS and output_stages.get(path, name) != name
            if is_moved or (path.startswith(_CODE_LINKS) and entry not in template_entries):
                entries.remove(entry)
        for entry in template_entries:
            if entry not in entries and not (key in _OUTPUT_KEYS and _get_path(entry) in outputs):
                entries.append(entry)
                body[key] = entries


def _get_body(stage: Any) -> Any:
    return stage.get("do", stage)


def _list_outputs(body: Any) -> set[str]:
    return {_get_path(entry) for key in _OUTPUT_KEYS for entry in body.get(key) or []}


def _get_path(entry: Any) -> str:
    """Return the path of an entry, which is a string or a mapping from the path to its options."""
    return entry if isinstance(entry, str) else next(iter(entry))


def _create_yaml() -> YAML:
    yaml = YAML()
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.preserve_quotes, yaml.width = True, 1000
    return yaml


def _dump_yaml(document: Any) -> str:
    _create_yaml().dump(document, stream := io.StringIO())
    return stream.getvalue()
