"""Starts or joins a Ray cluster, runs work on it, and submits jobs to it."""
