"""Predicts a launch's time, power and energy from what it demands and a profile of the device."""
