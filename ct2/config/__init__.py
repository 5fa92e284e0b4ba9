"""The typed recipe. Each key is a YAML path, a flag and an MLflow parameter."""
