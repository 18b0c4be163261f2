"""The operations: workspace, DVC stages, Prefect flow, MLflow, BentoML and the command line."""
