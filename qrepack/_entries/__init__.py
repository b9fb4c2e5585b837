"""The entries that flow from a producer to a consumer, and the steps on them that need no model."""
