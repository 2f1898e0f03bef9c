"""Searches for the fastest conversion of a program that stays within a tolerance on its own data."""
