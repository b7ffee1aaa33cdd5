"""Streamed chains: contractions, maps and reductions along one long axis, with nothing of that length stored.

| File | Does |
| --- | --- |
| `regions.py` | Finds the stages that need not be stored, and the passes that their readers then take |
| `guards.py` | Writes extents from data and branches as masks |
| `totals.py` | Finds the running totals of a pass, and which of them a running maximum rescales |
| `masks.py` | Solves the masks for the range of terms that matter |
| `live.py` | Says which terms of a pass matter, and drops the guards that this makes needless |
| `rows.py` | Finds the results that share their operands |
| `chain.py` | Puts those together as the steps that a slab of terms takes |
| `shapes.py` | Lists the tiles worth trying, and splits the long axis over workers |
| `tiler.py`, `extremes.py` | Write the tile IR, with the live range of each tile of rows |
"""
