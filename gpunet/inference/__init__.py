"""Prediction, metrics and rejection."""
