"""Stored events, and what people do with them: verdicts, mutes, notifications and exports."""
