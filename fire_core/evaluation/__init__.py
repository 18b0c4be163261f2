"""Metrics, reports and plots for a set of detections."""
