"""Tools, resources and prompts, made from plain functions."""
