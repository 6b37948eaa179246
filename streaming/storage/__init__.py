"""Where datasets live: one small interface over folders, S3 and other stores."""
