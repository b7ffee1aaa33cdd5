"""The tile IR, the loop IR, and the passes and printers that targets share."""
