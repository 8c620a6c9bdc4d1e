"""What the formats that hold videos or images share."""
