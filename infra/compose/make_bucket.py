"""Create the bucket of $FARFLUNG_STORE unless it exists, then run the command in the arguments."""

import os
import sys
from contextlib import suppress
from urllib.parse import urlsplit

import boto3

s3 = boto3.client("s3")
with suppress(s3.exceptions.BucketAlreadyOwnedByYou):
    s3.create_bucket(Bucket=urlsplit(os.environ["FARFLUNG_STORE"]).netloc)
os.execvp(sys.argv[1], sys.argv[1:])
