"""Answer matching, judges and the reward."""
