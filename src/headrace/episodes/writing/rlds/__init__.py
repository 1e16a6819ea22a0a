"""`write_rlds`. A worker makes an episode's record, which goes into a TFRecord shard as it is."""
