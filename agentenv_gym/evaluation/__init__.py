"""Scoring a model that is served at an endpoint, and the page that shows a run."""
