"""The tables that proteomics platforms write, converted to one row per sample."""
