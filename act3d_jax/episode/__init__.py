"""The rules of an episode, its prompts, and its form as tokens."""
