"""Lists and reads the members of tar, zip and Parquet files without extracting them."""
