"""Machine descriptions, fusion, plans and tiling."""
