"""Arrays in, arrays out: batches, tiles, packing and missing values, with no scheduler."""
