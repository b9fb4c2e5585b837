"""The bridge to quanto: the only code that touches its private fields."""
