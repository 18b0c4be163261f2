"""The stages of dvc.yaml: a module each, with a `run` that takes its section of the plan and calls fire_core."""
