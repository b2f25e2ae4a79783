"""Object stores: S3, Google Cloud Storage and a directory."""
