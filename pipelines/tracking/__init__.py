"""MLflow's runs and model registry, in the workspace's embedded store or on a server."""
