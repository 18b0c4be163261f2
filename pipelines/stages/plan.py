"""Write the plan: for each stage, the settings and the code fingerprint that its result depends on."""

from typing import Any

from fire_core.fingerprint import compute_digest, fingerprint_code
from pipelines.config.params import Params, load_params
from pipelines.workspace import layout
from pipelines.workspace.files import write_json


def run() -> None:
    write_json(layout.PLAN, build_plan(load_params()))


def build_plan(params: Params) -> dict[str, Any]:
    """Return one section for each stage. dvc.yaml lists each section as a parameter of its stage."""

    def fingerprint_stage(stage: str) -> str:
        return fingerprint_code(f"pipelines.stages.{stage}:run")

    settings = params.model_dump(mode="json")
    change_recipe = params.resolve_change_recipe()
    recipes = {name: params.resolve_recipe(recipe) for name, recipe in params.models.items()}
    demo = (
        {"settings": settings["demo"], "code": fingerprint_code("fire_core.data.synthetic")} if params.is_demo else None
    )
    packs = {name: recipe.model_dump(include={"size", "enhancement"}) for name, recipe in recipes.items()}
    initialization_keys = {"architecture", "backbone", "backbone_weights", "distil"}
    return {
        # DVC compares mappings without their order, which decides between the labels of duplicate images.
        "merge": {
            "sources": settings["sources"],
            "source_order": list(params.sources),
            "demo": demo,
            "code": fingerprint_stage("merge"),
        },
        "split": {"settings": settings["split"], "demo": params.is_demo, "code": fingerprint_stage("split")},
        "report": {"code": fingerprint_stage("report")},
        "preprocess": {"models": packs, "code": fingerprint_stage("preprocess")},
        "parent": {
            "models": {name: recipe.model_dump(include=initialization_keys) for name, recipe in recipes.items()},
            "code": fingerprint_stage("parent"),
        },
        "train": {
            name: {"recipe": recipe.model_dump(mode="json"), "demo": params.is_demo, "code": fingerprint_stage("train")}
            for name, recipe in recipes.items()
        },
        "export": {
            "verifier": None if params.is_demo else settings["verifier"],  # so that the demo downloads nothing
            "false_alarm_rate": params.false_alarm_rate,
            "code": compute_digest(
                fingerprint_stage("preprocess"), fingerprint_stage("train"), fingerprint_stage("export")
            ),
        },
        "predict": {"code": fingerprint_stage("predict")},
        "evaluate": {"code": fingerprint_stage("evaluate")},
        "train_change": {
            "recipe": change_recipe and change_recipe.model_dump(mode="json"),
            "demo": params.is_demo,
            "code": fingerprint_stage("train_change"),
        },
        "export_change": {
            "code": compute_digest(fingerprint_stage("train_change"), fingerprint_stage("export_change"))
        },
        "evaluate_change": {
            "false_alerts_per_day": params.false_alerts_per_day,
            "code": fingerprint_stage("evaluate_change"),
        },
    }
