"""What a save does to the folder that it writes into. Every writer comes through `saving.py`."""
