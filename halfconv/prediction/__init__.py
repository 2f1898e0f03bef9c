"""Finds what a kernel and its conversion demand of a device, for the models to predict from."""
