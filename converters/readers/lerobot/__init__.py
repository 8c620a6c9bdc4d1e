"""LeRobot datasets: rows in Parquet, cameras in video files."""
