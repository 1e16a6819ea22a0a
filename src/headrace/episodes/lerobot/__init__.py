"""LeRobot datasets: metadata in JSON or Parquet, steps in Parquet, and cameras in video files."""
