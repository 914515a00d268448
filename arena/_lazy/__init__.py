"""Recipes as data, and their evaluation."""
