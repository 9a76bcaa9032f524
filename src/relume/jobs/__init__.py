"""Whole jobs: read, render, write."""
