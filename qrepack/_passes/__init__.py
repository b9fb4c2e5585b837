"""The passes that fit a source's entries to a model. Each takes entries and returns entries. See Note [Entries]."""
