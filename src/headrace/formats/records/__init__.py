"""Files of records: TFRecord, ArrayRecord, and the Examples that they hold."""
