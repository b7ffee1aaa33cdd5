"""Measures programs on this host: where their time goes, and which plans are fastest."""
