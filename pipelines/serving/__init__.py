"""The BentoML service, its packaging as a bento, and the supervisor behind `lookout serve`."""
