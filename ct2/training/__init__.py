"""A plain PyTorch trainer, independent of Ray and MLflow."""
