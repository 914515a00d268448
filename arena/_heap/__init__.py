"""Handles and the bytes behind them. Only `native` talks to C."""
