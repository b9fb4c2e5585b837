"""Everything that changes another library. `table.py` lists the changes."""
