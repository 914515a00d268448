"""The classes and functions that `arena` exports."""
