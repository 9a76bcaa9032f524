"""Judging a model: its scores beside two baselines, and a contact sheet."""
