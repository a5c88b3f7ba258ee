"""How samples reach the step."""
