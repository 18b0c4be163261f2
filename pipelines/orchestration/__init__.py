"""Prefect: the flow of one run, its server and schedule, and the reports of its outcome."""
