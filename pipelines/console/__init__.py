"""The web console for whoever is on duty. It reads and writes the event store, and runs no model."""
