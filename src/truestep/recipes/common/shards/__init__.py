"""Pictures in Parquet files, in WebDataset's tar shards, and in data sets on the Hub.

Each picture is given a path, as if its shard were a folder, and `PictureReader` finds its bytes by
that path. So the recipes shuffle, hold out, check and resume these pictures as they do loose files.
"""
